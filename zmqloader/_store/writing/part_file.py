"""Writes the LMDB files of a store."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lmdb

from zmqloader._store import content_id
from zmqloader._store.byte_sources import LocalFile
from zmqloader._store.manifest import MANIFEST_KEY, PartEntry, Slice
from zmqloader._store.parts.chunks import INDEX_ROW, Chunk, column_cell, encode_chunk
from zmqloader._store.parts.columns import ColumnCollector
from zmqloader._store.parts.opening import POINTER, POINTER_MARK, POINTER_OFFSET, describe_part
from zmqloader._store.parts.pages import PAGE_HEADER_SIZE, Pages
from zmqloader._store.records import Encoded
from zmqloader._store.writing.summary import Summary

_FIRST_MAP_SIZE = 64 << 20


class LmdbFile:
    """An LMDB file that is being written. With `durable`, each commit survives a power cut."""

    def __init__(self, path: Path, durable: bool = False) -> None:
        """Make the file or open it again. Raise DamagedPages if LMDB would crash on it."""
        self._path = path
        if path.exists():
            Pages(LocalFile(str(path)))
        self._env = lmdb.open(
            str(path),
            map_size=_FIRST_MAP_SIZE,
            subdir=False,
            lock=False,
            sync=durable,
            mode=0o666,
            lib_version=0,
        )
        self._page_size: int = self._env.stat()["psize"]
        # A value of this size gets pages of its own, which no later commit moves.
        self.least_value_size = self._page_size - PAGE_HEADER_SIZE

    def commit(self, items: Sequence[tuple[bytes, bytes]]) -> None:
        """Write keys and values in one transaction, enlarging LMDB's map until they fit."""
        while True:
            try:
                with self._env.begin(write=True) as transaction:
                    transaction.cursor().putmulti(items)
                break
            except lmdb.MapFullError:
                self._env.set_mapsize(2 * self._env.info()["map_size"])
        if self._path.stat().st_size < self._size():  # LMDB may skip last pages that are free.
            os.truncate(self._path, self._size())

    def offsets(self, keys: Sequence[bytes]) -> list[int]:
        """Return where the values of these keys lie in the file."""
        pages = Pages(LocalFile(str(self._path)))
        return [pages.locate(int.from_bytes(key[:8], "big"))[0] for key in keys]

    def finish(self, manifest: bytes) -> None:
        """Write the manifest and the pointer to it, and wait until all is on the disk."""
        self.commit([(MANIFEST_KEY, manifest)])
        (offset,) = self.offsets([MANIFEST_KEY])
        size = self._size()
        self.close()
        with open(self._path, "r+b") as file:
            file.truncate(size)  # On Windows, the file has the size of the map.
            file.seek(POINTER_OFFSET)
            file.write(POINTER.pack(POINTER_MARK, offset, len(manifest)))
            file.flush()
            os.fsync(file.fileno())

    def close(self) -> None:
        self._env.close()

    def _size(self) -> int:
        size: int = (self._env.info()["last_pgno"] + 1) * self._page_size
        return size


class PartFile:
    """A part that is being written, or that a stopped pack had begun."""

    def __init__(self, path: Path, classes: Sequence[str], durable: bool) -> None:
        self._path = path
        self.summary = Summary(classes)  # of the samples that have been committed
        self.size = 0  # in bytes, of the chunks that have been committed
        self.pending_size = 0
        self._digest = 0
        self._chunks: list[Chunk] = []
        self._layouts: dict[bytes, int] = {}
        self._committed_layouts = 0
        self._pending: list[tuple[Chunk, bytes]] = []
        self._pending_summary = Summary(classes)
        self._pending_columns = ColumnCollector()
        self._columns: list[tuple[int, int]] = []  # each commit's last chunk and its cell's size
        self._file = LmdbFile(path, durable)

    def add_chunk(self, samples: Sequence[Encoded], compress: bool) -> None:
        for sample in samples:
            self._digest = content_id.with_sample(self._digest, sample.digest)
        chunk, data = encode_chunk(samples, self._digest, compress, self._layouts)
        self._pending.append((chunk, data))
        self._pending_columns.add(samples)
        self._pending_summary.add_samples(samples)
        self.pending_size += len(data)

    def commit(self) -> list[Any]:
        """Write the pending chunks. Return a checkpoint, which says what they have added."""
        values, cell = [data for _, data in self._pending], b""
        if content := self._pending_columns.content():
            values[-1] += (cell := column_cell(self._pending[-1][0], content))
        least, numbered = self._file.least_value_size, enumerate(values, len(self._chunks))
        self._file.commit([(_key(number), data.ljust(least, b"\0")) for number, data in numbered])
        checkpoint = [
            [chunk for chunk, _ in self._pending],
            list(self._layouts)[self._committed_layouts :],
            f"{self._digest:x}",
            self._pending_summary.to_values(),
            len(cell),
        ]
        self._pending, self.pending_size, self._pending_columns = [], 0, ColumnCollector()
        self._pending_summary = Summary(self.summary.classes)
        self.restore(checkpoint)
        return checkpoint

    def restore(self, checkpoint: Sequence[Any]) -> None:
        """Count the chunks of the next checkpoint, which the file holds already."""
        rows, layouts, digest, totals, cell_size = checkpoint
        chunks = list(map(Chunk._make, rows))
        self._chunks += chunks
        self._columns += [(len(self._chunks) - 1, cell_size)] if chunks else []
        self.size += sum(chunk.size for chunk in chunks)
        for layout in layouts:
            self._layouts.setdefault(layout, len(self._layouts))
        self._committed_layouts = len(self._layouts)
        self._digest = int(digest, 16)
        self.summary.add_values(totals)

    def finish(self, slice: Slice | None) -> PartEntry:
        """Make the committed chunks a complete part, which is also a store by itself."""
        offsets = self._file.offsets(list(map(_key, range(len(self._chunks)))))
        rows = zip(offsets, self._chunks, strict=True)
        index = b"".join(INDEX_ROW.pack(offset, *chunk[1:]) for offset, chunk in rows)
        digest = f"{self._digest:x}"
        own = PartEntry("", 2, 0, self.summary.count, digest, 0, 0)
        manifest = self.summary.manifest(content_id.content_id(self.summary.classes, [own]))
        more = {
            "layouts": list(self._layouts),
            "chunks": len(self._chunks),
            "columns": self._columns,
            "digest": digest,
            "slice": slice,
        }
        self._file.finish(manifest.encode(more, index, self._file.least_value_size))
        return describe_part(LocalFile(str(self._path)), str(self._path))

    def close(self) -> None:
        self._file.close()


def _key(chunk_number: int) -> bytes:
    return chunk_number.to_bytes(8, "big")
