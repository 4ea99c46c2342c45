"""Reads a part of format 1, which has one self-contained record for each sample."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zmqloader._store import payloads, records, values
from zmqloader._store.byte_sources import ByteSource, FileChanged
from zmqloader._store.parts.pages import Pages
from zmqloader._store.parts.part import MissingField, MissingRecord


class Format1Part:
    """The implementation of `Part` for format 1."""

    def __init__(self, source: ByteSource, pages: Pages, header: records.Header) -> None:
        self._source, self._pages, self._classes = source, pages, header["classes"]
        self._version = source.version()

    def read(
        self, position: int, names: Sequence[str] | None, cropped: object = ()
    ) -> tuple[str, dict[str, Any]]:
        header, blobs = records.decode_record(position, self._record(position))
        stored = header["fields"]
        for name in names or ():
            if name not in stored:
                raise MissingField(name, stored)
        chosen = stored if names is None else names
        fields = {name: values.decode(stored[name], blobs) for name in chosen}
        return header.get("form", "dict"), fields

    def read_columns(self, positions: object, names: object) -> None:
        return None

    def columns(self, name: str, lengths: bool) -> Iterator[tuple[int, None]]:
        return iter(())

    def source(self, position: int) -> str:
        return str(records.decode_record(position, self._record(position))[0]["source"])

    def prefetch_index(self, positions: Sequence[int]) -> None:
        self._pages.read_leaves_ahead(positions)

    def prefetch(self, positions: Sequence[int]) -> None:
        self._pages.read_ahead(positions)

    def prefetch_range(self, start: int, stop: int) -> None:
        self._pages.read_range_ahead(start, stop - 1)

    def digester(self) -> tuple[Callable[[int], None], Callable[[], str]]:
        digest = hashlib.sha256(payloads.pack(self._classes))

        def add(position: int) -> None:
            record = self._record(position)
            records.decode_record(position, record)
            digest.update(record)

        return add, digest.hexdigest

    def _record(self, position: int) -> memoryview:
        record = self._pages.get(position)
        # Another store's record would pass its checksum, so the file must still be the same.
        if self._source.version() != self._version:
            raise FileChanged
        if record is None:
            raise MissingRecord
        return memoryview(record)
