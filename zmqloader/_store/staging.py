"""The hidden folder in which a store is written, and which gets its name only when complete."""

import os
import re
import secrets
import shutil
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._store.reader import DATA_FILE

_SURELY_LOCKED_SECONDS = 2


class Staging:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._overwrite = path, overwrite
        check_destination(path, overwrite)
        stem = f".{path.name[:50]}."
        self.folder = path.with_name(f"{stem}{secrets.token_hex(4)}.partial")
        self.folder.mkdir(parents=True)
        self.discard = weakref.finalize(self, _remove, self.folder, _lock(self.folder), os.getpid())
        for name in os.listdir(path.parent):
            if re.fullmatch(re.escape(stem) + r"[0-9a-f]{8}\.partial", name):
                _remove_if_abandoned(path.parent / name, self.folder)

    def publish(self) -> None:
        check_destination(self._path, self._overwrite)
        if self._path.exists():
            shutil.move(self.folder / DATA_FILE, self._path / f".{DATA_FILE}")  # it may be a mount
            os.replace(self._path / f".{DATA_FILE}", self._path / DATA_FILE)
        else:
            self.folder.rename(self._path)
        self.discard()


def check_destination(path: Path, overwrite: bool) -> None:
    if (path / DATA_FILE).exists():
        if not overwrite:
            raise StoreError(
                f"{path} already exists. Pass --overwrite, or overwrite=True, to replace it."
            )
    elif path.exists() and (not path.is_dir() or set(os.listdir(path)) - {f".{DATA_FILE}"}):
        raise StoreError(f"{path} already exists and is not a store. Choose another path.")


def _lock(folder: Path) -> int | None:
    """None if another process holds the lock, or there are no locks here."""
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
    """By a pack that was killed."""
    with suppress(OSError):
        settled = folder != ours and time.time() - folder.stat().st_mtime > _SURELY_LOCKED_SECONDS
        if settled and (lock := _lock(folder)) is not None:
            _remove(folder, lock, os.getpid())


def _remove(folder: Path, lock: int | None, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork, such as a DataLoader's worker
        shutil.rmtree(folder, ignore_errors=True)
    if lock is not None:
        os.close(lock)
