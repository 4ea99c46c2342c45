"""Gives access to the files of a store, whether they lie on a disk or in an object store."""

import filecmp
import os
import re
import secrets
import shutil
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import xxhash

from zmqloader._base.errors import StoreError, StoreUnavailable
from zmqloader._base.files import delete
from zmqloader._store.byte_sources import ByteSource, FileChanged, LocalFile

ROOT_FILE = "data.mdb"
PARTS_FOLDER = "parts"
_LOCK_FILE = ".lock"
# Windows cannot replace a file that is open, but can rename it. So the old root may get this
# name for a moment. It counts as the root for as long as there is no other.
_OLD_ROOT = ".old-root"
# What an unfinished write may leave in a store's folder.
LEFTOVER = re.compile(
    r"parts/[0-9a-f]{32}\.mdb|\.lock|\.data\.mdb|\.[0-9a-f]{8}\.(arriving|removed)"
)


class CacheSettings(NamedTuple):
    """Where the blocks of a remote store are kept, and the limit in bytes. None is the default."""

    folder: str | None = None
    limit: int | None = None


DEFAULT_CACHE = CacheSettings()


def is_url(location: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", location) is not None


def absolute(location: str | os.PathLike[str]) -> str:
    """Return a store's location in a form that does not depend on the working folder."""
    text = os.fspath(location)
    start = re.match(r"[A-Za-z][A-Za-z0-9+]+:(?=[/\\][^/])", text)
    if start and not os.path.exists(start[0]):
        raise StoreError(
            f"{text.rpartition('@')[2]} looks like a URL that lacks a slash. Write {start[0]}// "
            "in a string, because pathlib drops one."
        )
    return text.rstrip("/") if is_url(text) else os.path.abspath(text)


class Folder(Protocol):
    """The place where a store's files lie. Its methods raise OSError or StoreError.

    A name is ROOT_FILE, which may be replaced, or that of a part, which never changes. A `version`
    is what `ByteSource.version` returned for the root file.
    """

    location: str

    def open(self, name: str, size: int | None = None) -> ByteSource:
        """Open a file, or raise FileNotFoundError. Given `size`, the first read may raise it."""

    def is_empty(self) -> bool:
        """Return True if the folder is missing, or holds only names that match LEFTOVER."""

    def fetch(self, name: str, file: Path) -> None:
        """Make `file` a copy of a whole file. The copy must not be changed."""

    def add(self, name: str, file: Path) -> None:
        """Move `file` into the folder as a part. It appears whole or not at all."""

    def copy_root(self, name: str, version: Hashable) -> None:
        """Add the root file as a part, or raise FileChanged if it has another version."""

    def replace_root(self, file: Path, version: Hashable | None) -> None:
        """Make `file` the root in one step, or raise FileChanged if that has another version.

        With the version None, there must be no root yet. `file` is kept if this raises.
        """

    def remove(self, name: str) -> None:
        """Delete a part, if it exists."""


class LocalFolder:
    """The Folder for a path on this machine."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._path = Path(location)

    def open(self, name: str, size: int | None = None) -> ByteSource:
        try:
            return LocalFile(os.path.join(self.location, name))
        except FileNotFoundError:
            if name != ROOT_FILE:
                raise
        with suppress(FileNotFoundError):
            return LocalFile(os.path.join(self.location, _OLD_ROOT))
        return LocalFile(os.path.join(self.location, name))  # The new root may have come meanwhile.

    def is_empty(self) -> bool:
        if not self._path.is_dir():
            return not self._path.exists()
        names = os.listdir(self._path)
        if (self._path / PARTS_FOLDER).is_dir():
            names.remove(PARTS_FOLDER)
            names += [f"{PARTS_FOLDER}/{name}" for name in os.listdir(self._path / PARTS_FOLDER)]
        return all(map(LEFTOVER.fullmatch, names))

    def fetch(self, name: str, file: Path) -> None:
        _link_or_copy(self._find(name), file)

    def add(self, name: str, file: Path) -> None:
        try:
            self._put_part(name, file)
        except OSError:  # It may be on another disk.
            with self._arriving(file) as arrived:
                self._put_part(name, arrived)
        file.unlink(missing_ok=True)

    def copy_root(self, name: str, version: Hashable) -> None:
        with self._arriving(self._find(ROOT_FILE), secrets.token_hex(4)) as arrived:
            self._check_root(version)
            self._put_part(name, arrived)

    def replace_root(self, file: Path, version: Hashable | None) -> None:
        from filelock import FileLock

        with self._arriving(file) as arrived, FileLock(self._path / _LOCK_FILE):
            try:
                self._check_root(version)
                self._put_root(arrived)
            finally:
                with suppress(OSError):  # A process that waits for the lock makes a new file.
                    (self._path / _LOCK_FILE).unlink()
        file.unlink()

    def remove(self, name: str) -> None:
        delete(self._path / name, self._path)
        with suppress(OSError):
            (self._path / PARTS_FOLDER).rmdir()

    def _put_part(self, name: str, arrived: Path) -> None:
        part = self._path / name
        part.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.replace(arrived, part)
        except PermissionError:
            if not part.exists():
                raise
            if not filecmp.cmp(arrived, part, shallow=False):  # A reader has a damaged copy open.
                delete(part, self._path)
                os.replace(arrived, part)

    def _put_root(self, arrived: Path) -> None:
        root, old = self._path / ROOT_FILE, self._path / _OLD_ROOT
        try:
            os.replace(arrived, root)
        except PermissionError:
            if not root.exists():
                raise
            delete(old, self._path)
            try:
                os.replace(root, old)
            except PermissionError as error:
                raise StoreUnavailable(
                    f"cannot replace {root} ({error.strerror}). If another program has it open, "
                    "close that program and try again."
                ) from None
            os.replace(arrived, root)
        with suppress(OSError):
            delete(old, self._path)

    def _find(self, name: str) -> Path:
        path, old = self._path / name, self._path / _OLD_ROOT
        return old if name == ROOT_FILE and not path.exists() and old.exists() else path

    def _check_root(self, version: Hashable | None) -> None:
        try:
            found = self.open(ROOT_FILE).version()
        except FileNotFoundError:
            found = None
        if found != version:
            raise FileChanged

    @contextmanager
    def _arriving(self, file: Path, tag: str | None = None) -> Iterator[Path]:
        """Give a file a hidden name in this folder, which takes a copy if it is on another disk.

        The default name follows from the file's, so a rerun replaces what a killed pack has left.
        """
        self._path.mkdir(parents=True, exist_ok=True)
        hidden = self._path / f".{tag or xxhash.xxh32_hexdigest(os.fsencode(file))}.arriving"
        try:
            hidden.unlink(missing_ok=True)
            _link_or_copy(file, hidden)
            yield hidden
        finally:
            hidden.unlink(missing_ok=True)


def _link_or_copy(file: Path, copy: Path) -> None:
    try:
        os.link(file.resolve(), copy)
    except OSError:
        shutil.copyfile(file, copy)
        with open(copy, "r+b") as written:
            os.fsync(written.fileno())
