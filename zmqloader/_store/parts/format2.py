"""Reads a part of format 2, whose manifest has an index of its chunks.

The index gives each chunk's place in the file, so a sample is found without LMDB's tree.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zmqloader._store import content_id, payloads, records
from zmqloader._store.byte_sources import ByteSource
from zmqloader._store.parts.chunks import (
    CHECKSUM_SIZE,
    INDEX_DTYPE,
    INDEX_ROW,
    OFFSET_SIZE,
    PAGED,
    Chunk,
    check_cells,
    open_cell,
)
from zmqloader._store.parts.columns import column_in
from zmqloader._store.parts.paged_cells import PagedRecord
from zmqloader._store.parts.pages import DamagedPages
from zmqloader._store.parts.part import Outline
from zmqloader._store.parts.record_layout import (
    OWN_LAYOUT,
    Record,
    RecordLayout,
    layout_of,
    unpack_layout,
)

_CELL_FORMAT = "cell_size", "layout", "group"  # Chunks that agree in these are read together.


class Format2Part:
    """The implementation of `Part` for format 2.

    `recent` is shared by a store's parts. It holds the cells that were decompressed last, because
    their neighbours are often read next.
    """

    def __init__(
        self,
        source: ByteSource,
        header: records.Header,
        blobs: memoryview,
        recent: dict[str, tuple[int, list[Any]]],
    ) -> None:
        self._source, self._recent = source, recent
        self._layouts: list[bytes] = header["layouts"]
        # For each run of chunks: the number of its last one, and its column cell's size or 0.
        self._columns: dict[int, int] = dict(header.get("columns", ()))
        self._index = bytes(blobs[: header["chunks"] * INDEX_ROW.size])
        self._rows = np.frombuffer(self._index, INDEX_DTYPE)
        self._starts = array("q", [0, *np.cumsum(self._rows["samples"], dtype=np.int64).tolist()])
        self._has_tables = not self._rows["cell_size"].all()
        self._is_uniform = all(
            (self._rows[key] == self._rows[key][:1]).all() for key in _CELL_FORMAT
        )

    def read(
        self, position: int, names: Sequence[str] | None, cropped: Collection[str] = ()
    ) -> tuple[str, dict[str, Any]]:
        layout, record = self._record(position)
        return layout.form, layout.read(record, names, cropped)

    def read_columns(
        self, positions: NDArray[np.int64], names: Collection[str]
    ) -> tuple[Outline, list[NDArray[Any]]] | None:
        starts = np.frombuffer(self._starts, np.int64)
        numbers = starts.searchsorted(positions, "right") - 1
        first = Chunk._make(INDEX_ROW.unpack_from(self._index, numbers[0] * INDEX_ROW.size))
        if first.group or not first.cell_size or self._layouts[first.layout] == OWN_LAYOUT:
            return None
        if not self._is_uniform:
            chunks = self._rows[numbers]
            if any((chunks[key] != getattr(first, key)).any() for key in _CELL_FORMAT):
                return None
        layout = unpack_layout(self._layouts[first.layout])
        dtypes: list[Any] = [payloads.dtype_of(layout.kinds.get(name)) for name in names]
        if any(dtype is None for dtype in dtypes) or not layout.fixed.keys() >= set(names):
            return None
        rows = (positions - starts[numbers]).view(np.uint64)
        offsets = self._rows["offset"][numbers] + rows * np.uint64(first.cell_size)
        cells = np.empty((len(positions), first.cell_size), np.uint8)
        if not self._source.read_each(offsets.tolist(), cells):
            raise DamagedPages("is truncated")
        check_cells(cells, (self._rows["salt"][numbers] + rows).tolist())
        pairs, bodies = zip(names, dtypes, strict=True), cells[:, CHECKSUM_SIZE:]
        columns = [bodies[:, layout.fixed[name]].view(dtype) for name, dtype in pairs]
        return (layout.form, tuple(layout.kinds)), columns

    def columns(self, name: str, lengths: bool) -> Iterator[tuple[int, list[Any] | None]]:
        for number in filter(self._columns.get, self._columns if self._source.can_prefetch else ()):
            self._source.prefetch(*self._column_extent(number)[1:], urgent=False)
        for number, size in self._columns.items():
            column = column_in(self._column_cell(number), name, lengths) if size else None
            yield self._starts[number + 1], column

    def source(self, position: int) -> str:
        chunk, row = self._find(position)
        seed = chunk.salt + chunk.cells
        known, sources = self._recent.get("sources", (None, []))
        if known != seed:
            cell = self._read(chunk.offset + chunk.size, chunk.sources_size)
            sources = payloads.decompress(open_cell(cell, seed))
            self._recent["sources"] = seed, sources
        return str(sources[row])

    def prefetch_index(self, positions: Sequence[int]) -> None:
        if self._source.can_prefetch and self._has_tables:
            for chunk, row in map(self._find, positions):
                if not chunk.cell_size:
                    self._source.prefetch(*_table_extent(chunk, row // chunk.records_per_cell))

    def prefetch(self, positions: Sequence[int]) -> None:
        if self._source.can_prefetch:
            for chunk, row in map(self._find, positions):
                self._source.prefetch(*self._cell_extent(chunk, row // chunk.records_per_cell))

    def prefetch_range(self, start: int, stop: int) -> None:
        while start < stop and self._source.can_prefetch:
            chunk, row = self._find(start)
            rows = min(chunk.samples - row, stop - start)
            # Reading the table would mean waiting. So where it is needed, the cells are taken to
            # have one size, and a margin allows for the error.
            cells, per_cell = chunk.cells, chunk.records_per_cell
            margin = 0 if chunk.cell_size else 1 + math.isqrt(cells) // 2
            first = max(0, row // per_cell - margin) * chunk.size // cells
            end = min(cells, (row + rows - 1) // per_cell + 1 + margin) * chunk.size // cells
            if first and not chunk.cell_size:
                self._source.prefetch(chunk.offset, OFFSET_SIZE * cells, urgent=False)
            self._source.prefetch(chunk.offset + first, end - first, urgent=False)
            start += rows

    def digester(self) -> tuple[Callable[[int], None], Callable[[], str]]:
        digest = 0

        def add(position: int) -> None:
            nonlocal digest
            layout, record = self._record(position)
            own, _ = records.sample_digest(
                self.source(position), layout.form, *layout.split(record)
            )
            digest = content_id.with_sample(digest, own)
            number = bisect_right(self._starts, position) - 1
            if position == self._starts[number] and self._columns.get(number):
                self._column_cell(number)

        return add, lambda: f"{digest:x}"

    def _find(self, position: int) -> tuple[Chunk, int]:
        """Return the chunk that holds a sample, and the sample's row in it."""
        number = bisect_right(self._starts, position) - 1
        row = INDEX_ROW.unpack_from(self._index, number * INDEX_ROW.size)
        return tuple.__new__(Chunk, row), position - self._starts[number]

    def _column_extent(self, number: int) -> tuple[int, int, int]:
        """Return the seed, the offset and the size of the column cell in this chunk."""
        chunk = self._find(self._starts[number])[0]
        offset = chunk.offset + chunk.size + chunk.sources_size
        return chunk.salt + chunk.cells + 1, offset, self._columns[number]

    def _column_cell(self, number: int) -> list[Any]:
        seed, offset, size = self._column_extent(number)
        return payloads.decompress(open_cell(self._read(offset, size), seed))

    def _record(self, position: int) -> tuple[RecordLayout, Record]:
        chunk, row = self._find(position)
        if not chunk.group:
            record = open_cell(self._read(*self._cell_extent(chunk, row)), chunk.salt + row)
            return layout_of(self._layouts[chunk.layout], record)
        if chunk.group == PAGED:
            paged = PagedRecord(self._read, *self._cell_extent(chunk, row), chunk.salt + row)
            return unpack_layout(self._layouts[chunk.layout]), paged
        cell, row = divmod(row, chunk.group)
        known, group = self._recent.get("records", (None, []))
        if known != (seed := chunk.salt + cell):
            group = payloads.decompress(
                open_cell(self._read(*self._cell_extent(chunk, cell)), seed)
            )
            if chunk.group > 1:
                self._recent["records"] = seed, group
        return layout_of(self._layouts[chunk.layout], memoryview(group[row]))

    def _cell_extent(self, chunk: Chunk, cell: int) -> tuple[int, int]:
        if chunk.cell_size:
            return chunk.offset + cell * chunk.cell_size, chunk.cell_size
        entries = self._read(*_table_extent(chunk, cell))
        start = int.from_bytes(entries[:OFFSET_SIZE], "little")
        end = int.from_bytes(entries[OFFSET_SIZE:], "little") or chunk.size
        if not start < end <= chunk.size:
            raise records.DamagedRecord
        return chunk.offset + start, end - start

    def _read(self, offset: int, size: int) -> bytes:
        data = self._source.read(offset, size)
        if len(data) < size:
            raise DamagedPages("is truncated")
        return data


def _table_extent(chunk: Chunk, cell: int) -> tuple[int, int]:
    """Return the place of a cell's entry in the table, with the next entry if there is one."""
    entries = 1 if cell + 1 == chunk.cells else 2
    return chunk.offset + OFFSET_SIZE * cell, OFFSET_SIZE * entries
