"""Defines where the fields lie in a record of format 2.

The records of a chunk share one layout, so a record holds little but its payloads. First come the
payloads that have the same size throughout the chunk. Then come the sizes of the others, without
the last, and then those payloads.
"""

import functools
import struct
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from zmqloader._store import payloads
from zmqloader._store.media import Media
from zmqloader._store.parts.paged_cells import PagedRecord
from zmqloader._store.parts.part import MissingField
from zmqloader._store.payloads import Kind
from zmqloader._store.pixel_files import PixelFile
from zmqloader._store.records import Encoded

Record: TypeAlias = memoryview | PagedRecord

OWN_LAYOUT = b""  # the layout of a chunk in which each record starts with a layout of its own


def lay_out(samples: Sequence[Encoded]) -> tuple[bytes, list[list[bytes]]]:
    """Return the packed layout that suits these samples, and the pieces of each one's record."""
    form, names = samples[0].form, list(samples[0].kinds)
    if any(sample.form != form or list(sample.kinds) != names for sample in samples):
        alone = [lay_out([sample]) for sample in samples]
        return OWN_LAYOUT, [[payloads.with_header(own), *pieces] for own, (pieces,) in alone]
    columns = []
    fixed: list[list[bytes]] = []
    varying: list[list[bytes]] = []
    for number, name in enumerate(names):
        kinds = {sample.kinds[name] for sample in samples}
        column = [sample.payloads[number] for sample in samples]
        if len(kinds) > 1:
            pairs = zip(samples, column, strict=True)
            column = [payloads.with_header(sample.kinds[name], piece) for sample, piece in pairs]
        sizes = set(map(len, column))
        (fixed if len(sizes) == 1 else varying).append(column)
        columns.append([name, _only(kinds), _only(sizes)])
    sized = [[struct.pack("<I", len(piece)) for piece in column] for column in varying[:-1]]
    ordered = fixed + sized + varying
    pieces = [[column[row] for column in ordered] for row in range(len(samples))]
    return payloads.pack([form, columns]), pieces


def _only(items: set[Any]) -> Any:
    return next(iter(items)) if len(items) == 1 else None


class RecordLayout:
    """Reads the records that share a layout.

    A kind of None means that each payload starts with its own kind.
    """

    def __init__(self, packed: bytes) -> None:
        self.form, columns = payloads.unpack(packed)
        self.kinds: dict[str, Kind | None] = {name: kind for name, kind, _ in columns}
        self.fixed: dict[str, slice] = {}  # where the payloads of constant size lie
        self._varying: list[str] = []
        self._end = 0
        for name, _, size in columns:
            if size is None:
                self._varying.append(name)
            else:
                self.fixed[name] = slice(self._end, self._end + size)
                self._end += size
        self._sizes = struct.Struct(f"<{max(0, len(self._varying) - 1)}I")
        self._readers = {
            name: _read_with_own_kind if kind is None else payloads.reader_of(kind)
            for name, kind in self.kinds.items()
        }

    def read(
        self, record: Record, names: Sequence[str] | None, cropped: Collection[str]
    ) -> dict[str, Any]:
        """Return the fields' values, as `Part.read` does."""
        spans, readers = self._spans(record), self._readers
        for name in names or ():
            if name not in readers:
                raise MissingField(name, readers)
        chosen = readers if names is None else names
        if cropped and type(record) is PagedRecord:
            return {
                name: (name in cropped and _open_unread(record, spans[name], self.kinds[name]))
                or readers[name](record[spans[name]])
                for name in chosen
            }
        return {name: readers[name](record[spans[name]]) for name in chosen}

    def split(self, record: Record) -> tuple[dict[str, Kind], list[memoryview]]:
        """Return the kinds and the payloads that the record was made from."""
        spans, kinds, pieces = self._spans(record), {}, []
        for name, kind in self.kinds.items():
            piece = record[spans[name]]
            own, piece = payloads.split_header(piece) if kind is None else (kind, piece)
            kinds[name] = bytes(own)
            pieces.append(piece)
        return kinds, pieces

    def _spans(self, record: Record) -> dict[str, slice]:
        if not self._varying:
            return self.fixed
        spans, start = dict(self.fixed), self._end + self._sizes.size
        for name, size in zip(
            self._varying, self._sizes.unpack(record[self._end : start]), strict=False
        ):
            spans[name] = slice(start, start + size)
            start += size
        spans[self._varying[-1]] = slice(start, len(record))
        return spans


unpack_layout = functools.lru_cache(maxsize=1024)(RecordLayout)


def layout_of(packed: bytes, record: memoryview) -> tuple[RecordLayout, memoryview]:
    """Given a chunk's layout and one of its records, return the record's layout and its body."""
    if packed == OWN_LAYOUT:
        own, record = payloads.split_header(record)
        packed = bytes(own)
    return unpack_layout(packed), record


def _open_unread(record: PagedRecord, span: slice, kind: Kind | None) -> PixelFile | Media | None:
    def read(within: slice) -> memoryview:
        return record[span.start + within.start : span.start + within.stop]

    match kind and payloads.unpack(kind):
        case [("image" | "mask" | "native") as name, _]:
            return PixelFile.open(name, span.stop - span.start, read)
        case [("audio" | "video" | "frames") as name]:
            return payloads.open_media(name, span.stop - span.start, read)
    return None


def _read_with_own_kind(payload: memoryview) -> Any:
    kind, rest = payloads.split_header(payload)
    return payloads.reader_of(bytes(kind))(rest)
