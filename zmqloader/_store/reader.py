"""Reads the manifest and the records of a store that is a folder on this machine."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._store import records, values
from zmqloader._store.byte_sources import LocalFile
from zmqloader._store.manifest import MANIFEST_KEY, Manifest
from zmqloader._store.pages import DamagedPages, Pages

DATA_FILE = "data.mdb"
_MOST_BLOCKS_REMEMBERED = 2048


class StoreReader:
    """The implementation of `Store` for one LMDB file. It also gives access to raw records.

    It takes no file lock and maps no memory, so any number of threads and processes may read at
    once. It reports every problem with the file as a StoreError that names the store.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        # The first index of each prefetched block, with the most recently used block last.
        self._prefetched_blocks: dict[int, bool] = {}
        try:
            self._file = LocalFile(os.path.join(path, DATA_FILE))
            self._pages = Pages(self._file)
            self._version = self._file.version()
            self.manifest = self._read_manifest()
        except (FileNotFoundError, NotADirectoryError):
            problem = "is not a store" if os.path.exists(path) else "does not exist"
            raise StoreError(
                f"{path} {problem}. Make a store with `zmqloader pack SOURCE STORE`."
            ) from None
        except OSError as error:
            raise StoreError(f"cannot open the store {path}: {error.strerror}") from None
        except DamagedPages as error:
            raise StoreError(f"the store {path} {error}. Copy or pack it again.") from None

    @property
    def file_size(self) -> int:
        return self._pages.size

    def read(
        self, index: int, names: Sequence[str] | None
    ) -> tuple[records.Header, dict[str, Any]]:
        """Return a sample's header and the named fields, or all its fields if `names` is None."""
        header, blobs = self.decode_record(index, self.record(index))
        stored = header["fields"]
        for name in names or ():
            if name not in stored:
                raise StoreError(
                    f"sample {index} ({header['source']}) of {self.path} has no field "
                    f"{name!r}; it has {', '.join(stored)}"
                )
        chosen = stored if names is None else names
        return header, {name: values.decode(stored[name], blobs) for name in chosen}

    def read_ahead(self, indices: Sequence[int], block_size: int = 1) -> None:
        """Start to fetch these records, and the whole blocks of records that they lie in."""
        with suppress(DamagedPages, OSError):  # `read` will report it for the right record.
            if block_size > 1:
                self._read_blocks_ahead(
                    {index - index % block_size for index in indices}, block_size
                )
            self._pages.read_ahead(indices)

    def record(self, index: int) -> bytes:
        """Return a record's bytes, whose checksum `decode_record` has yet to check.

        If the file has changed since it was opened, it must still have the same content id.
        """
        try:
            record = self._pages.get(index)
            if (version := self._file.version()) != self._version:
                if self._read_manifest().content_id != self.manifest.content_id:
                    raise DamagedPages("has been overwritten with other data")
                self._version = version
                record = self._pages.get(index)
        except DamagedPages as error:
            raise self._damage_error(index, f"cannot be read, as the file {error}") from None
        except OSError as error:
            raise StoreError(f"cannot read record {index} of {self.path}: {error}") from None
        if record is None:
            raise self._damage_error(index, "is missing")
        return record

    def decode_record(self, index: int, record: bytes) -> tuple[records.Header, memoryview]:
        """Check a record's checksum, and return its header and its blobs."""
        try:
            return records.decode_record(index, memoryview(record))
        except records.DamagedRecord:
            raise self._damage_error(index, "fails its checksum") from None

    def _read_blocks_ahead(self, starts: set[int], block_size: int) -> None:
        """Prefetch the blocks that start at these indices, unless that was done recently."""
        for start in sorted(starts):
            if self._prefetched_blocks.pop(start, None) is None:
                self._pages.read_range_ahead(
                    start, min(start + block_size, self.manifest.count) - 1
                )
            self._prefetched_blocks[start] = True
        while len(self._prefetched_blocks) > _MOST_BLOCKS_REMEMBERED:
            self._prefetched_blocks.pop(next(iter(self._prefetched_blocks)), None)

    def _read_manifest(self) -> Manifest:
        self._pages.load()
        record = self._pages.get(int.from_bytes(MANIFEST_KEY[:8], "big"))
        if record is None:
            raise StoreError(
                f"{self.path} has no manifest: packing it did not finish, it is damaged, or it is "
                "an LMDB that `zmqloader pack` did not write"
            )
        return Manifest.decode(record, self.path)

    def _damage_error(self, index: int, symptom: str) -> StoreError:
        return StoreError(f"the store {self.path} is damaged: record {index} {symptom}")
