"""This module reads the members of a zip file, a tar file or an LMDB, without extracting them."""

import errno
import io
import lzma
import os
import re
import threading
import weakref
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO, Any

import lmdb

from zmqloader._base.slice_file import SliceFile
from zmqloader._pack.files.tar import is_tar, open_shard
from zmqloader._pack.source import BadFile

LMDB_FILE = "data.mdb"
# Reading a damaged, encrypted or oddly compressed member raises one of these.
MEMBER_ERRORS = zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError

_NAME_IS_UTF8 = 0x800  # a flag of a zip file's member


def is_archive(name: str) -> bool:
    return name.lower().endswith(".zip") or is_tar(name)


class Archive:
    """An Archive is a file that is read as a folder. Any thread may open its members."""

    def __init__(self, members: Iterable[tuple[str, Any]]) -> None:
        """Take each member's name with what finds it. A folder's name ends in a slash."""
        self.files: dict[str, dict[str, Any]] = defaultdict(dict)  # by folder, and then by name
        self.folders: dict[str, set[str]] = {"": set()}
        for name, member in members:
            *parts, file = re.split(r"[/\\]", name)
            folder = ""
            for part in (part for part in parts if part not in ("", ".", "..")):
                self.folders[folder].add(part)
                self.folders.setdefault(folder := f"{folder}/{part}".lstrip("/"), set())
            if file:
                self.files[folder][file] = member

    def member(self, name: str) -> Any:
        folder, _, file = name.rpartition("/")
        if file not in self.files.get(folder, ()):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return self.files[folder][file]

    def size(self, name: str) -> int:
        raise NotImplementedError

    def open(self, name: str) -> IO[bytes]:
        raise NotImplementedError


class ZipArchive(Archive):
    def __init__(self, path: str) -> None:
        try:
            self._zip = zipfile.ZipFile(path)
        except (*MEMBER_ERRORS, ValueError) as error:
            raise OSError(errno.EINVAL, f"it is cut short or no zip file ({error})") from None
        super().__init__((_zip_name(member), member) for member in self._zip.infolist())

    def size(self, name: str) -> int:
        return int(self.member(name).file_size)

    def open(self, name: str) -> IO[bytes]:
        try:
            return self._zip.open(self.member(name))
        except (*MEMBER_ERRORS, RuntimeError) as error:
            reason = "it is encrypted" if "encrypted" in str(error) else str(error)
            raise OSError(errno.EINVAL, reason) from None


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Return the name as unzip would. Most tools write UTF-8 without setting its flag."""
    if member.flag_bits & _NAME_IS_UTF8:
        return member.filename
    return member.filename.encode("cp437").decode(errors="surrogateescape")


class TarArchive(Archive):
    """A compressed tar file allows no seeks, so it is first unpacked into a temporary file."""

    def __init__(self, path: str) -> None:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        try:
            self._shard = stack.enter_context(open_shard(lambda: open(path, "rb"), None))  # noqa: SIM115
        except BadFile as error:
            raise OSError(errno.EINVAL, str(error)) from None
        self._lock = threading.Lock()
        folders = ((f"{name}/", None) for name in self._shard.folders)
        super().__init__([*folders, *zip(self._shard.names, self._shard.places, strict=True)])

    def size(self, name: str) -> int:
        return self._place(name)[1]

    def open(self, name: str) -> IO[bytes]:
        offset, size = self._place(name)

        def read(span: slice) -> bytes:
            with self._lock:
                return self._shard.read_at(offset + span.start, span.stop - span.start)

        return io.BufferedReader(SliceFile(size, read))

    def _place(self, name: str) -> tuple[int, int]:
        if (place := self.member(name)) is None:
            raise OSError(errno.EINVAL, "it is a symbolic link, or sparse. Extract the archive.")
        return place[0], place[1]


class LmdbArchive(Archive):
    """Each key of another program's LMDB is a file's name."""

    def __init__(self, path: str) -> None:
        try:
            self._env = lmdb.open(path, subdir=False, readonly=True, lock=False, readahead=False)
            needed = (self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"]
            if os.path.getsize(path) < needed:  # LMDB would crash.
                raise lmdb.Error("it is cut short")
            with self._env.begin() as transaction:
                keys = transaction.cursor().iternext(values=False)
                super().__init__((_lmdb_name(key), key) for key in keys)
        except lmdb.Error as error:
            raise OSError(errno.EINVAL, f"not a readable LMDB ({error})") from None

    def size(self, name: str) -> int:
        with self._env.begin(buffers=True) as transaction:
            return len(transaction.get(self.member(name)) or b"")

    def open(self, name: str) -> IO[bytes]:
        with self._env.begin() as transaction:
            return io.BytesIO(transaction.get(self.member(name)) or b"")


def _lmdb_name(key: bytes) -> str:
    """Return a key as text if it reads as a relative path, and otherwise in hexadecimal."""
    is_path = re.fullmatch(rb"/?\w[ -.0-\[\]-~]*(/\w[ -.0-\[\]-~]*)*", key) is not None
    return key.decode() if is_path else key.hex()
