"""This module opens and lists the input's files, which may lie inside an archive.

A path may lead through an archive as if that were a folder, as in download.zip/cat/1.jpg. So a
layout needs no code for archives, as long as it touches files only through these functions.
"""

import errno
import io
import os
import stat
import threading
from contextlib import suppress
from typing import IO, TypeAlias

from zmqloader._pack.files.archives import (
    LMDB_FILE,
    MEMBER_ERRORS,
    Archive,
    LmdbArchive,
    TarArchive,
    ZipArchive,
    is_archive,
)
from zmqloader._pack.source import BadFile, refuse_if_large

AnyPath: TypeAlias = str | os.PathLike[str]

_MOST_OPEN = 64
_NOT_THERE = FileNotFoundError, NotADirectoryError
_archives: dict[str, tuple[object, Archive]] = {}  # by path, each with its file's size and time
_lock = threading.Lock()


def open_file(path: AnyPath) -> IO[bytes]:
    """Open an ordinary file or a member of an archive, or raise OSError."""
    try:
        _ordinary_size(path)
    except _NOT_THERE:
        if inside := _locate(path):
            return inside[0].open(inside[1])
        raise
    return open(path, "rb")


def open_text(path: AnyPath, encoding: str, newline: str | None = None) -> IO[str]:
    return io.TextIOWrapper(open_file(path), encoding, newline=newline)


def file_size(path: AnyPath) -> int:
    try:
        return _ordinary_size(path)
    except _NOT_THERE:
        if inside := _locate(path):
            return inside[0].size(inside[1])
        raise


def read_file(path: AnyPath) -> bytes:
    """Return the file's bytes, or raise `BadFile` if it is unreadable or too large."""
    try:
        refuse_if_large(file_size(path))
        with open_file(path) as file:
            return file.read()
    except (OSError, ValueError, *MEMBER_ERRORS) as error:
        raise BadFile(getattr(error, "strerror", None) or str(error)) from None


def read_start(path: AnyPath, size: int) -> bytes:
    """Return the first bytes of a file, or none if it cannot be read."""
    with suppress(OSError, ValueError, *MEMBER_ERRORS), open_file(path) as file:
        return file.read(size)
    return b""


def is_file(path: AnyPath) -> bool:
    with suppress(OSError, ValueError):
        return file_size(path) >= 0
    return False


def is_folder(path: AnyPath) -> bool:
    """Return True for a folder, for an archive, and for a folder in an archive."""
    with suppress(OSError, ValueError):
        if os.path.isdir(path):
            return True
        if inside := _locate(path):
            return inside[1] in inside[0].folders
    return False


def list_folder(path: AnyPath, open_lmdb: bool = False) -> tuple[list[str], list[str]]:
    """Return the names of the files and of the folders in a folder or an archive, in any order."""
    if os.path.isdir(path):
        files: list[str] = []
        folders: list[str] = []
        with os.scandir(path) as listing:
            for entry in listing:
                is_dir = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                (folders if is_dir else files).append(entry.name)
        if not (open_lmdb and LMDB_FILE in files):
            return files, folders
        archive = _archive_at(os.path.join(path, LMDB_FILE))
        others = set(files) - {LMDB_FILE, "lock.mdb"}
        return [*others.union(archive.files[""])], [*archive.folders[""].union(folders)]
    inside = _locate(path)
    if inside is None or inside[1] not in inside[0].folders:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    return [*inside[0].files[inside[1]]], [*inside[0].folders[inside[1]]]


def file_on_disk(path: str) -> str:
    """Return the archive that holds this path, or else the path."""
    found = None if os.path.lexists(path) else _archive_above(path)
    return found[0] if found else path


def _ordinary_size(path: AnyPath) -> int:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # Reading a pipe would never end.
        raise OSError(errno.EINVAL, "not an ordinary file")
    return status.st_size


def _locate(path: AnyPath) -> tuple[Archive, str] | None:
    found = _archive_above(os.fspath(path))
    return (_archive_at(found[0]), found[1]) if found else None


def _archive_above(path: str) -> tuple[str, str] | None:
    """Return the file of the archive that a path leads into, and the rest of the path."""
    above, parts = os.path.abspath(path), list[str]()
    while not os.path.exists(above) and above != os.path.dirname(above):
        above, part = os.path.split(above)
        parts.insert(0, part)
    file = above if is_archive(above) and os.path.isfile(above) else os.path.join(above, LMDB_FILE)
    return (file, "/".join(parts)) if os.path.isfile(file) else None


def _archive_at(file: str) -> Archive:
    file, status = os.path.realpath(file) if file.endswith(LMDB_FILE) else file, os.stat(file)
    version = status.st_size, status.st_mtime_ns, status.st_ino
    with _lock:
        if _archives.get(file, (None,))[0] != version:
            _archives.pop(file, None)  # LMDB refuses to open a file twice.
            if len(_archives) >= _MOST_OPEN:
                del _archives[next(iter(_archives))]
            is_zip, is_lmdb = file.lower().endswith(".zip"), not is_archive(file)
            kind = ZipArchive if is_zip else LmdbArchive if is_lmdb else TarArchive
            _archives[file] = version, kind(file)
        return _archives[file][1]
