"""This module sends open and mapped files as paths, and checks that workers find the same ones."""

import io
import mmap
import os
import socket
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from zmqloader._base.errors import PoolError
from zmqloader._ship.reducers.job_contents import CannotTravel, JobContents
from zmqloader._ship.reducers.memory import Mapping, Span
from zmqloader._ship.shared_values import SharedValues, watch_for_writes

SMALL_FILE = 1 << 20  # A smaller map, text file or image travels as its bytes.
_BLOCK, _BLOCKS = 1 << 14, 16
_MAP_NORESERVE = 0x4000  # Without this, Linux refuses a copy-on-write map larger than its memory.


class File(NamedTuple):
    """A file that the trainer has open, and what a worker needs to find and recognise it."""

    attribute: str
    paths: tuple[str, ...]  # Its real path, and then other names under which a copy may lie.
    trainer_folder: str
    fingerprint: tuple[int, bytes]
    changed_at: int  # This is not checked. It makes a job with a rewritten file a new job.

    @classmethod
    def at(cls, path: str, attribute: str, alias: Any = None) -> "File":
        folder = os.getcwd()
        paths = [path, *([os.fsdecode(alias)] if isinstance(alias, str | os.PathLike) else [])]
        paths += [name.removeprefix(os.path.join(folder, "")) for name in paths]
        paths = [name if os.path.isabs(name) else name.replace(os.sep, "/") for name in paths]
        changed_at = os.stat(path).st_mtime_ns
        return cls(attribute, tuple(dict.fromkeys(paths)), folder, _fingerprint(path), changed_at)

    @classmethod
    def behind(cls, descriptor: int, name: Any, attribute: str) -> "File":
        """Return the file that is open as `descriptor`. `name` is what it was opened by."""
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise CannotTravel("It is not a regular file. Open it on first use, not in __init__.")
        for candidate in f"/proc/self/fd/{descriptor}", name:
            with suppress(OSError, TypeError):
                path = os.fsdecode(os.path.realpath(candidate))
                if os.path.samestat(status, os.stat(path)):
                    return cls.at(path, attribute, name)
        raise CannotTravel(
            "Its file has been deleted or replaced, so no worker can open it. Keep the file, or "
            "read its data into memory."
        )

    def find(self, remedy: str = "read its data into memory") -> str:
        """Return this host's path of the file, or raise PoolError."""
        problems = []
        for path in self.paths:
            try:
                if _fingerprint(path) == self.fingerprint:
                    return path
                problems.append(f"{path} differs from the trainer's file")
            except OSError as error:
                problems.append(f"{path} cannot be opened ({error.strerror})")
        raise PoolError(
            f"{self.attribute} reads a file that workers open again, but on {socket.gethostname()} "
            f"{', and '.join(problems)}. The trainer's working folder is {self.trainer_folder}, "
            f"and the worker's is {os.getcwd()}. Put the same file there, or {remedy}, which "
            "sends the data with the job."
        )


def _fingerprint(path: str) -> tuple[int, bytes]:
    """Return a file's size, and a hash of evenly spaced blocks, which cover all of a small file."""
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        last = max(size - _BLOCK, 0)
        for number in range(count := min(_BLOCKS, size // _BLOCK + 1)):
            file.seek(last * number // max(count - 1, 1))
            digest.update(file.read(_BLOCK))
    return size, digest.digest()


class _FileMemory(NamedTuple):
    """Is unpickled as a map of a whole file."""

    file: File
    is_writable: bool
    is_shared: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _map, tuple(self)


class MappedFiles:
    """Decides which of a job's memory maps travel as a path."""

    def __init__(self, contents: JobContents, shared: SharedValues) -> None:
        self._contents = contents
        self._shared = shared
        self._by_mapping: dict[Mapping, _FileMemory | None] = {}

    @staticmethod
    def is_file(mapping: Mapping) -> bool:
        """Return False for a deleted file, and for memory that is only named so as to be shared."""
        is_segment = mapping.path.startswith("/dev/shm/") and mapping.is_writable
        return os.path.isfile(mapping.path) and not (is_segment and mapping.is_shared)

    def memory_of(self, mapping: Mapping, span: Span, view: Any) -> _FileMemory | None:
        """Return what to pickle for the file under a view, or None if its bytes must be sent."""
        if mapping not in self._by_mapping:
            self._by_mapping[mapping] = None
            if self._holds_the_data(mapping, span):
                alias = vars(view).get("filename") if hasattr(view, "__dict__") else None
                file = File.at(mapping.path, self._contents.name_of(view), alias)
                self._by_mapping[mapping] = _FileMemory(
                    file, mapping.is_writable, mapping.is_shared
                )
                if mapping.is_writable and mapping.is_shared:
                    self._shared.watch(file.attribute, _change_time(file), file.changed_at)
        return self._by_mapping[mapping]

    def reduce_map(self, mapping: Mapping, span: Span, mapped: mmap.mmap) -> Any:
        """Return how to pickle an `mmap.mmap` as a path, or None."""
        memory = self.memory_of(mapping, span, mapped)
        offset = span.start - mapping.start + mapping.offset
        return memory and (_map, (*memory, offset, span.size, mapped.tell()))

    def _holds_the_data(self, mapping: Mapping, span: Span) -> bool:
        if mapping.end - mapping.start < SMALL_FILE or not self.is_file(mapping):
            return False
        # Torch maps every file copy-on-write, whereas a user who asks for that means to write.
        is_copy = mapping.is_writable and not mapping.is_shared
        if is_copy and (isinstance(span.owner, mmap.mmap) or mapping.was_written()):
            return False
        with suppress(OSError), open(mapping.path, "rb") as file:
            if mapping.is_writable and mapping.is_shared:
                os.fsync(file.fileno())  # Other hosts see only what has been written out.
            file.seek(span.start - mapping.start + mapping.offset)
            start = span.bytes()[:_BLOCK].tobytes()
            return bool(file.read(len(start)) == start)  # The path may have been mounted over.
        return False


def _change_time(file: File) -> Callable[[], int | None]:
    return lambda: os.stat(file.paths[0]).st_mtime_ns if os.path.exists(file.paths[0]) else None


def _map(
    file: File,
    is_writable: bool,
    is_shared: bool,
    offset: int = 0,
    size: int = 0,
    position: int = 0,
) -> mmap.mmap:
    """Map a file again. Writes stay in the worker, as this host's file may be only a copy."""
    options: dict[str, Any] = {"access": mmap.ACCESS_COPY if is_writable else mmap.ACCESS_READ}
    if is_writable and sys.platform == "linux":
        options = {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE}
    with open(file.find("copy the map into memory with np.array(x) or x.clone()"), "rb") as opened:
        mapped = mmap.mmap(opened.fileno(), size, offset=offset, **options)
    mapped.seek(position)
    if is_writable and is_shared and os.path.exists("/proc/self/pagemap"):
        pages = Mapping(*Span.of(mapped)[:2], True, False, offset, "")
        watch_for_writes(file.attribute, pages.was_written, False, len(mapped) // 32)
    return mapped


def reduce_binary_file(file: Any, contents: JobContents) -> Any:
    raw = getattr(file, "raw", file)
    if type(raw) is not io.FileIO:
        return NotImplemented
    if file.closed:
        return _closed_file, (raw.name,)
    if file.writable():
        raise CannotTravel(
            "It is open for writing. Open it read-only, or on first use and not in __init__."
        )
    found = File.behind(file.fileno(), raw.name, contents.name_of(file))
    name = raw.name if isinstance(raw.name, str | bytes | os.PathLike) else None
    return _reopen, (found, name, raw is not file, file.tell())


def bytes_if_small(
    file: Any, kind: type[io.BytesIO] = io.BytesIO, is_any_size: bool = False
) -> Any:
    """Return a BytesIO in place of a small or deleted file that is open for reading."""
    if type(getattr(file, "raw", None)) is not io.FileIO or file.closed or not file.readable():
        return file
    status = os.fstat(file.fileno())
    is_large = status.st_size >= SMALL_FILE and status.st_nlink and not is_any_size
    if not stat.S_ISREG(status.st_mode) or is_large:
        return file
    position = file.tell()
    file.seek(0)
    copy = kind(file.read())
    copy.name = file.name if isinstance(file.name, str) else ""
    file.seek(position)
    return copy


def _reopen(file: File, name: Any, is_buffered: bool, position: int) -> Any:
    raw = io.FileIO(file.find())
    raw.name = name or raw.name
    raw.seek(position)
    return io.BufferedReader(raw) if is_buffered else raw


def _closed_file(name: Any) -> Any:
    with io.FileIO(os.devnull) as file:
        file.name = name
    return file
