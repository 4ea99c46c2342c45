"""Opens a store's LMDB for reading, once per process however many datasets use it."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import lmdb

from zmqloader._errors import StoreError
from zmqloader._store import records
from zmqloader._store.manifest import MANIFEST_KEY, Manifest

DATA_FILE = "data.mdb"


class Database:
    """A finished store that is open in this process. Get one from `open_database`."""

    def __init__(self, path: str, file_size: int) -> None:
        self.path = path
        self.file_size = file_size
        self.closed = False
        try:
            # A finished store has no writer, so it needs no lock, and no limit on readers.
            self._env = lmdb.open(path, readonly=True, lock=False, create=False)
            try:
                self.manifest = self._read_manifest()
            except BaseException:
                self._env.close()
                raise
        except lmdb.Error as error:
            raise StoreError(f"cannot open the store {path}: {error}") from None

    def _read_manifest(self) -> Manifest:
        # Checked before any page is read: a page past the end of the file gives SIGBUS.
        written = (self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"]
        if self.file_size < written:
            raise StoreError(
                f"the store {self.path} is truncated: {DATA_FILE} has {self.file_size:,} of its "
                f"{written:,} bytes. Copy or pack it again."
            )
        with self._env.begin() as transaction:
            record = transaction.get(MANIFEST_KEY)
        if record is None:
            raise StoreError(
                f"{self.path} has no manifest: packing it did not finish, or it is an LMDB that "
                "`zmqloader pack` did not write"
            )
        return Manifest.decode(record, self.path)

    def read(self, index: int, names: Sequence[str] | None) -> tuple[str, dict[str, Any]]:
        """Return a sample's source and the named fields, or all its fields for None."""
        try:
            with self._env.begin(buffers=True) as transaction:
                record = transaction.get(records.record_key(index))
                if record is None:
                    raise self._damaged(index, "is missing")
                header, blobs = records.unseal(index, record)
                stored = header["fields"]
                for name in names or ():
                    if name not in stored:
                        raise StoreError(
                            f"sample {index} ({header['source']}) of {self.path} has no field "
                            f"{name!r}; it has {', '.join(stored)}"
                        )
                return header["source"], {
                    name: records.decode_field(stored[name], blobs)
                    for name in (stored if names is None else names)
                }
        except records.DamagedRecord:
            raise self._damaged(index, "fails its checksum") from None
        except lmdb.Error as error:
            raise self._damaged(index, f"cannot be read ({error})") from None

    def _damaged(self, index: int, symptom: str) -> StoreError:
        return StoreError(f"the store {self.path} is damaged: record {index} {symptom}")

    def close(self) -> None:
        self.closed = True
        self._env.close()


# LMDB refuses a second open of one file in a process, so datasets share by device and inode.
_open: weakref.WeakValueDictionary[tuple[int, int], Database] = weakref.WeakValueDictionary()
_open_lock = threading.Lock()


def open_database(path: str) -> Database:
    try:
        status = os.stat(os.path.join(path, DATA_FILE))
    except (FileNotFoundError, NotADirectoryError):
        problem = "is not a store" if os.path.exists(path) else "does not exist"
        raise StoreError(
            f"{path} {problem}. Make a store with `zmqloader pack SOURCE STORE`."
        ) from None
    except OSError as error:
        raise StoreError(f"cannot open the store {path}: {error.strerror}") from None
    identity = (status.st_dev, status.st_ino)
    with _open_lock:
        database = _open.get(identity)
        if database is None:
            database = _open[identity] = Database(path, status.st_size)
        return database


def _close_inherited() -> None:
    global _open_lock
    _open_lock = threading.Lock()
    for database in list(_open.values()):
        database.close()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
