"""Defines the chunk, which is one LMDB value of format 2 and holds about 1 MB of samples.

A chunk is a row of cells, each with a checksum. A cell is one record, or a compressed group of
records. If the cells differ in size, a table of their offsets comes first. One more cell, at the
end, holds the samples' sources.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from zmqloader._store import payloads
from zmqloader._store.parts.paged_cells import checksums_of
from zmqloader._store.parts.record_layout import OWN_LAYOUT, lay_out
from zmqloader._store.records import DamagedRecord, Encoded

CHUNK_BYTES = 1 << 20  # A chunk ends with the sample that reaches this, so offsets fit in 3 bytes.
CHUNK_SAMPLES = 4096
OFFSET_SIZE = 3
CHECKSUM_SIZE = 4
PAGED = 0xFFFF
_SMALLEST_PAGED = 64 << 10  # bytes of pixels, sound or video
_GROUP_BYTES = 16 << 10
_LEAST_SAVING = 0.05

INDEX_ROW = struct.Struct("<QQIIIIHH")


class Chunk(NamedTuple):
    """One row of a part's index. It says where a chunk is, and how to read it."""

    offset: int  # in the file
    salt: int  # The checksums depend on it, so that another chunk's cells fail them.
    size: int  # of the table and the records' cells
    sources_size: int
    cell_size: int  # or 0 if the cells differ in size
    layout: int  # its number in the part's list of layouts
    samples: int
    group: int  # the number of records in a compressed cell, or PAGED, or 0 for plain cells

    @property
    def records_per_cell(self) -> int:
        return self.group if 0 < self.group < PAGED else 1

    @property
    def cells(self) -> int:
        """The number of cells that hold records."""
        return -(-self.samples // self.records_per_cell)


INDEX_DTYPE = np.dtype(list(zip(Chunk._fields, INDEX_ROW.format[1:], strict=True)))


def encode_chunk(
    samples: Sequence[Encoded], digest: int, compress: bool, layouts: dict[bytes, int]
) -> tuple[Chunk, bytes]:
    """Return a chunk's row, which lacks the offset, and its bytes. Add its layout to `layouts`.

    `digest` is that of the part's samples so far, with these.
    """
    layout, bodies = lay_out(samples)
    group = 0
    if compress:
        group, bodies = _compressed(bodies)
    if not group and layout != OWN_LAYOUT and any(map(_is_read_in_part, samples)):
        group = PAGED
    salt = xxhash.xxh3_64_intdigest(payloads.pack([f"{digest:x}", group, layout])) >> 1
    make_cell = _paged_cell if group == PAGED else _cell
    cells = [make_cell(body, salt + number) for number, body in enumerate(bodies)]
    sizes = [sum(map(len, cell)) for cell in cells]
    cell_size = sizes[0] if len(set(sizes)) == 1 else 0
    starts = [] if cell_size else accumulate(sizes[:-1], initial=OFFSET_SIZE * len(sizes))
    pieces = [start.to_bytes(OFFSET_SIZE, "little") for start in starts]
    size = OFFSET_SIZE * len(pieces) + sum(sizes)
    sources = payloads.compress([sample.source for sample in samples])
    pieces += chain(*cells, _cell([sources], salt + len(cells)))
    number = layouts.setdefault(layout, len(layouts))
    sources_size = CHECKSUM_SIZE + len(sources)
    row = Chunk(0, salt, size, sources_size, cell_size, number, len(samples), group)
    return row, b"".join(pieces)


def _is_read_in_part(sample: Encoded) -> bool:
    fields = sample.fields.values() if sample.size > _SMALLEST_PAGED else ()
    large = (field for field in fields if field.bytes > _SMALLEST_PAGED)
    return any(field.is_decoded or field.kind in ("audio", "video") for field in large)


def column_cell(chunk: Chunk, content: list[Any]) -> bytes:
    """Return the cell that may follow a chunk's sources. See columns.py."""
    return b"".join(_cell([payloads.compress(content)], chunk.salt + chunk.cells + 1))


def _cell(body: list[bytes], seed: int) -> list[bytes]:
    checksum = xxhash.xxh3_64(seed=seed)
    for piece in body:
        checksum.update(piece)
    return [checksum.digest()[:CHECKSUM_SIZE], *body]


def _paged_cell(body: list[bytes], seed: int) -> list[bytes]:
    record = b"".join(body)
    return [checksums_of(record, seed), record]


def open_cell(cell: bytes, seed: int) -> memoryview:
    """Return what a cell holds, or raise DamagedRecord. `seed` is the salt plus its number."""
    body = memoryview(cell)[CHECKSUM_SIZE:]
    if cell[:CHECKSUM_SIZE] != xxhash.xxh3_64_digest(body, seed)[:CHECKSUM_SIZE]:
        raise DamagedRecord
    return body


def check_cells(cells: NDArray[np.uint8], seeds: Sequence[int]) -> None:
    """Raise DamagedRecord unless each row is an intact cell."""
    hashes = b"".join(map(xxhash.xxh3_64_digest, cells[:, CHECKSUM_SIZE:], seeds))
    if np.frombuffer(hashes, np.uint32)[::2].tobytes() != cells[:, :CHECKSUM_SIZE].tobytes():
        raise DamagedRecord


def _compressed(records: list[list[bytes]]) -> tuple[int, list[list[bytes]]]:
    """Return a group's size and the compressed groups, or 0 and the records if little is saved."""
    joined = [b"".join(pieces) for pieces in records]
    size = sum(map(len, joined))
    group = max(1, min(len(joined), _GROUP_BYTES * len(joined) // max(1, size)))
    starts = range(0, len(joined), group)
    groups = [payloads.compress(joined[start : start + group]) for start in starts]
    if sum(map(len, groups)) > (1 - _LEAST_SAVING) * size:
        return 0, records
    return group, [[cell] for cell in groups]
