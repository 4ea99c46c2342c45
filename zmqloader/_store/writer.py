"""Writes a new store.

The store is written in a hidden folder beside its path, and gets its real name only when it is
complete. So a pack that fails or is killed leaves no half-written store at that path.
"""

import os
import re
import secrets
import shutil
import sys
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import lmdb

from zmqloader._base.errors import StoreError
from zmqloader._store import records
from zmqloader._store.fields import Field
from zmqloader._store.manifest import MANIFEST_KEY, Manifest, start_content_id
from zmqloader._store.reader import DATA_FILE

MOST_FIELDS = 4096
_MOST_LABELS = 1 << 16
_FIRST_MAP_SIZE = 64 << 20
_TRANSACTION_BYTES = 16 << 20
_RECORD_OVERHEAD = 200  # the bytes that Python needs for a pending record, besides its own
_SECONDS_TO_LOCK = 2  # A newer staging folder may be in use although it is not locked yet.


class Writer:
    """Appends samples to a new store, and builds its manifest.

    End with `finish`, which puts the store at its path, or with `abort`, which discards it. Nothing
    at the path changes before `finish`.
    """

    def __init__(self, path: Path, classes: Sequence[str] = (), overwrite: bool = False) -> None:
        self.count = 0
        self.closed = False
        self._path = path.resolve()
        self._classes = list(classes)
        self._content_hash = start_content_id(self._classes)
        self._fields: dict[str, Field] = {}
        self._labels: Counter[int] | None = Counter()  # None once there are too many to count
        self._pending: list[tuple[bytes, bytes]] = []
        self._pending_bytes = 0
        try:
            self._staging = _StagingFolder(self._path, overwrite)
            self._env = lmdb.open(
                str(self._staging.folder),
                map_size=_FIRST_MAP_SIZE,
                lock=False,
                sync=False,
                mode=0o666,
                lib_version=0,
            )
        except (OSError, lmdb.Error) as error:
            raise StoreError(f"cannot write the store {self._path}: {error}") from None

    @property
    def scratch(self) -> Path:
        """A folder for unnamed temporary files, on the same disk as the store."""
        return self._staging.folder

    def append(self, sample: records.Encoded) -> None:
        if len(self._fields) + len(sample.fields.keys() - self._fields.keys()) > MOST_FIELDS:
            raise StoreError(
                f"with {sample.header['source']} the samples have over {MOST_FIELDS:,} different "
                "field names, which is the limit"
            )
        record = records.encode_record(self.count, sample.header, sample.blobs)
        try:
            self._pending.append((records.record_key(self.count), record))
            self._pending_bytes += len(record) + _RECORD_OVERHEAD
            self._content_hash.update(record)
            self._summarize(sample)
            self.count += 1
        except BaseException:  # After an interrupt, the manifest might not match the records.
            self.abort()
            raise
        if self._pending_bytes >= _TRANSACTION_BYTES:
            with self._aborting_on_error():
                self._flush()

    def finish(self) -> Manifest:
        """Write the manifest, and move the complete store to its path."""
        with self._aborting_on_error():
            if self.count == 0:
                raise StoreError("there are no samples to pack")
            labels, content_id = (
                sorted((self._labels or {}).items()),
                self._content_hash.hexdigest(),
            )
            manifest = Manifest(self.count, self._fields, self._classes, content_id, labels)
            # The records must be on disk before the manifest, which marks them as complete.
            self._flush()
            self._env.sync(True)
            self._pending.append((MANIFEST_KEY, manifest.encode()))
            self._flush()
            self._env.sync(True)
            self._env.close()
            self._staging.publish()
        self.closed = True
        return manifest

    def abort(self) -> None:
        self.closed = True
        self._env.close()
        self._staging.discard()

    def _summarize(self, sample: records.Encoded) -> None:
        """Add the sample's fields and labels to the totals for the manifest."""
        for name, field in sample.fields.items():
            if name in self._fields:
                self._fields[name].merge(field)
            else:
                self._fields[name] = field
        if self._labels is not None:
            for label in sample.labels:
                self._labels[label] += 1
            if len(self._labels) > max(_MOST_LABELS, len(self._classes)):
                self._labels = None

    @contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        """Abort if the block raises, and report an error of the disk or of LMDB as a StoreError."""
        try:
            yield
        except (OSError, lmdb.Error) as error:
            reason = str(error)
            with suppress(OSError):  # LMDB reports a short write as an I/O error.
                if shutil.disk_usage(self._path.parent).free < 1 << 20:
                    reason = "the disk is full"
            self.abort()
            raise StoreError(f"cannot write the store {self._path}: {reason}") from None
        except BaseException:
            self.abort()
            raise

    def _flush(self) -> None:
        """Write the pending records in one transaction, enlarging LMDB's map until they fit."""
        while self._pending:
            try:
                with self._env.begin(write=True) as transaction:
                    _, added = transaction.cursor().putmulti(self._pending, append=True)
                    assert added == len(self._pending), "a key is out of order"
                self._pending, self._pending_bytes = [], 0
            except lmdb.MapFullError:
                self._env.set_mapsize(2 * self._env.info()["map_size"])


class _StagingFolder:
    """The hidden folder in which a store is written.

    Its process holds a lock on it. That lets a later pack to the same path recognize and remove the
    folders that killed packs have left. `discard()` removes this folder, and is also called when
    the object is collected or the process exits.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._overwrite = path, overwrite
        check_destination(path, overwrite)
        prefix = f".{path.name[:50]}."
        self.folder = path.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
        self.folder.mkdir(parents=True)
        self.discard = weakref.finalize(
            self, _remove, self.folder, _try_lock(self.folder), os.getpid()
        )
        for name in os.listdir(path.parent):
            if re.fullmatch(re.escape(prefix) + r"[0-9a-f]{8}\.partial", name):
                _remove_if_abandoned(path.parent / name, self.folder)

    def publish(self) -> None:
        """Move the finished store to its path, replacing any old store there in one step."""
        check_destination(self._path, self._overwrite)
        if self._path.exists():
            # The folder may be a mount point, so it is kept. Moving the file into it may then be a
            # slow copy, which is why the file has a hidden name until it has arrived.
            shutil.move(self.folder / DATA_FILE, self._path / f".{DATA_FILE}")
            os.replace(self._path / f".{DATA_FILE}", self._path / DATA_FILE)
        else:
            self.folder.rename(self._path)
        self.discard()


def check_destination(path: Path, overwrite: bool) -> None:
    """Raise StoreError unless the path is unused, an empty folder, or a store to overwrite."""
    if (path / DATA_FILE).exists():
        if not overwrite:
            raise StoreError(
                f"{path} already exists. Pass --overwrite, or overwrite=True, to replace it."
            )
    elif path.exists() and (not path.is_dir() or set(os.listdir(path)) - {f".{DATA_FILE}"}):
        raise StoreError(f"{path} already exists and is not a store. Choose another path.")


def _try_lock(folder: Path) -> int | None:
    """Lock a folder, and return the file descriptor that holds the lock.

    Return None if another process holds the lock, or if this system or file system has no locks.
    """
    if sys.platform == "win32":
        return None
    import fcntl

    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(handle)
        else:
            return handle
    return None


def _remove_if_abandoned(folder: Path, ours: Path) -> None:
    """Remove a staging folder that a killed pack has left behind."""
    with suppress(OSError):
        is_old = folder != ours and time.time() - folder.stat().st_mtime > _SECONDS_TO_LOCK
        if is_old and (lock := _try_lock(folder)) is not None:
            _remove(folder, lock, os.getpid())


def _remove(folder: Path, lock: int | None, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A fork, such as a DataLoader's worker, must not remove it.
        shutil.rmtree(folder, ignore_errors=True)
    if lock is not None:
        os.close(lock)
