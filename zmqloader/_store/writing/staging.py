"""Manages the hidden folder in which the files of a store are written before it is published."""

import os
import re
import secrets
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import lmdb
import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from zmqloader._base.errors import StoreError
from zmqloader._store.folders import is_url
from zmqloader._store.writing.journal import JOURNAL_FILE

_LOCK_FILE = "lock"
_LONGEST_NAME = 50  # characters, which may take four bytes each
_SECONDS_TO_LOCK = 2  # A newer folder may be in use although it is not locked yet.
_SECONDS_TO_WAIT = 5  # for the processes of a pack that has just been killed


class Staging:
    """A locked folder beside the store, or among the temporary files if the store has a URL.

    The same `key` gives the same folder, with whatever an earlier pack has left in it. Without a
    key, the folder is removed when this object is collected or the process exits.
    """

    def __init__(self, location: str, key: bytes | None = None) -> None:
        if is_url(location):
            parent = Path(tempfile.gettempdir())
            self._prefix = f".zmqloader-{xxhash.xxh64_hexdigest(os.fsencode(location))}."
        else:
            parent, name = Path(location).parent, Path(location).name
            if len(name) > _LONGEST_NAME:
                name = name[: _LONGEST_NAME - 8] + xxhash.xxh32_hexdigest(os.fsencode(name))
            self._prefix = f".{name}."
        tag = secrets.token_hex(4) if key is None else xxhash.xxh32_hexdigest(key)
        self.folder = parent / f"{self._prefix}{tag}.partial"
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / _LOCK_FILE, thread_local=False)
        try:
            lock.acquire(_SECONDS_TO_WAIT)
        except Timeout:
            raise StoreError(
                f"another process is packing the same samples to {location}, in {self.folder}"
            ) from None
        # Windows cannot delete a file that LMDB has open, so these are called first.
        self.closers: list[Callable[[], None]] = []
        arguments = self.folder, lock, os.getpid(), key is not None, self.closers
        self._end = weakref.finalize(self, _end, *arguments)
        self.remove_abandoned(keep_resumable=True)

    def clear(self) -> None:
        """Remove all that an earlier pack has left."""
        _clear(self.folder)

    def close(self) -> None:
        """Unlock the folder. It is kept if it has a checkpoint."""
        self._end()

    def discard(self) -> None:
        if self._end.alive:
            with suppress(OSError):
                (self.folder / JOURNAL_FILE).unlink()
        self._end()

    def remove_abandoned(self, keep_resumable: bool) -> None:
        """Remove the folders that killed packs to the same store have left behind."""
        pattern = re.compile(re.escape(self._prefix) + r"[0-9a-f]{8}\.partial")
        for name in filter(pattern.fullmatch, os.listdir(self.folder.parent)):
            if (folder := self.folder.with_name(name)) != self.folder:
                with suppress(OSError):  # A Timeout is one too.
                    if time.time() - folder.stat().st_mtime > _SECONDS_TO_LOCK:
                        lock = FileLock(folder / _LOCK_FILE)
                        lock.acquire(blocking=False)
                        _end(folder, lock, os.getpid(), keep_resumable)


@contextmanager
def explaining_errors(location: str) -> Iterator[None]:
    """Report an error of the disk or of LMDB as a StoreError."""
    try:
        yield
    except (OSError, lmdb.Error) as error:
        reason, folder = str(error), os.path.dirname(location)
        if is_url(location):
            folder = tempfile.gettempdir()
        with suppress(OSError):  # LMDB reports a short write as an I/O error.
            if shutil.disk_usage(folder).free < 1 << 20:
                reason = "the disk is full"
                if is_url(location):
                    reason += f" at {folder}, where each part is written first. Set $TMPDIR."
        raise StoreError(f"cannot write the store {location}: {reason}") from None


def _clear(folder: Path) -> None:
    # The journal goes first, because it vouches for the other files.
    (folder / JOURNAL_FILE).unlink(missing_ok=True)
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != _LOCK_FILE:
            path.unlink()


def _end(
    folder: Path,
    lock: BaseFileLock,
    owner_pid: int,
    keep_resumable: bool,
    closers: Sequence[Callable[[], None]] = (),
) -> None:
    if os.getpid() != owner_pid:  # A fork, such as a DataLoader's worker, must leave it alone.
        return
    for close in closers:
        close()
    if keep_resumable and (folder / JOURNAL_FILE).exists():
        lock.release()
        return
    with suppress(OSError):
        _clear(folder)
        (folder / _LOCK_FILE).unlink()
    lock.release()
    with suppress(OSError):
        if sys.platform == "win32":  # There the file cannot be deleted while anyone has the lock.
            (folder / _LOCK_FILE).unlink(missing_ok=True)
        folder.rmdir()
