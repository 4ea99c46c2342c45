"""This module deals with the handles that a job holds when its workers are forked.

A fork copies no thread, and leaves each file's position and each connection shared. So a worker
gets positions of its own (file_positions.py), new threads for its thread pools, and guards on the
pipes and connections from which it could take others' data (shared_streams.py).
"""

import gc
import io
import logging
import multiprocessing.util
import os
import queue
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from zmqloader._fetch.object_graph import Search
from zmqloader._fetch.owned.watchlist import CACHED_FUNCTION
from zmqloader._ship.reducers.job_contents import JobContents
from zmqloader._workers.forked.claims import ProcessLocks, Record, record_of
from zmqloader._workers.forked.file_positions import FilePositions, guard_writes
from zmqloader._workers.forked.shared_streams import (
    SharedStream,
    guard_file,
    guard_socket,
    unread,
    unread_text,
)

_FILES = (
    io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.BufferedRWPair,
    io.FileIO,
)  # fmt: skip
_LAYER_IDS = frozenset(map(id, _FILES))  # A user's class may have no hash.
_LOGGERS = logging.Logger, logging.PlaceHolder
_LOCKS = type(threading.Lock()), type(threading.RLock())
# These are given by name, so that none of their modules has to be imported.
_WITH_THREADS = {
    "cv2.VideoCapture",
    "concurrent.futures.process.ProcessPoolExecutor",
    "multiprocessing.pool.Pool",
    "multiprocessing.pool.ThreadPool",
}
_MOST_CACHED = 1024  # Of a larger cache, only about this many keys and results are searched.
_MOST_NAMED = 3


class Inheritance:
    """A job's handles. Make this just before the template is forked, or in the template."""

    def __init__(self, job: Any) -> None:
        self._job = job
        # Loggers come first, so that one which a sample's class uses does not pass for a handle
        # in each item of a long list. A job that could not be unpickled is None.
        roots: dict[str, Any] = {
            "loggers": [logging.root, *logging.root.manager.loggerDict.values()]
        }
        roots |= {name: getattr(job, name, None) for name in ("dataset", "collate_fn")}
        (search := _HandleSearch()).visit("", roots, 0)
        self._handles = [one for one in search.found.values() if not isinstance(one, _LOGGERS)]
        self._decompressors = search.decompressors
        # Through these, the loop can change what the workers make in the middle of an epoch.
        self.is_steerable = search.has_shared_tensor or any(map(_is_for_processes, self._handles))
        # A pair hides its reader and its socket.
        if any(isinstance(_lowest_layer(one), io.BufferedRWPair) for one in self._handles):
            readers = [one for one in gc.get_objects() if type(one) is io.BufferedReader]
            self._handles += [one for one in readers if _socket_of(one) and one.raw.writable()]
        self._files = [(file, raw) for file in self._handles if (raw := _raw_file(file))]
        # A log that is open as "w+" may belong to any part of the program.
        if others := FilePositions().at_their_ends() - {raw.fileno() for _, raw in self._files}:
            files = [(file, _raw_file(file)) for file in gc.get_objects() if _is_layer(file)]
            self._files += [(file, raw) for file, raw in files if raw and raw.fileno() in others]
        for file, raw in self._files:
            with suppress(OSError, ValueError):
                if raw.writable():  # Otherwise each worker would write what is in the buffer.
                    file.flush()
        self._records: dict[Any, Record] = {}  # by raw file or socket
        self._sources: dict[Any, Any] = {}  # where the replies to each stream's writes are read
        self._temporary = set(search.temporary_files)
        self._note_shared(search)
        self._positions = FilePositions()
        self._stranded = [handle for handle in self._handles if _needs_threads(handle)]

    def name_stranded(self) -> list[str]:
        """Return the attributes that rely on a thread which the workers do not have."""
        contents = JobContents(self._job)
        return [
            f"{contents.name_of(handle)} ({type(handle).__name__})"
            for handle in self._stranded[:_MOST_NAMED]
        ]

    def adopt(self) -> None:
        """Make the handles fit for a new worker."""
        contents = JobContents(self._job)
        locks = ProcessLocks([one for one in self._handles if _is_for_processes(one)])
        for file, raw in self._files:
            if not raw.closed and self._positions.is_updatable(raw.fileno()):
                name = partial(contents.name_of, file)
                guard_writes(raw, name, locks, self._records.get(raw), raw in self._temporary)
        self._positions.make_private()
        self._guard_streams(contents, locks)
        for handle in self._handles:
            if isinstance(handle, ThreadPoolExecutor):
                _forget_threads(handle)
        multiprocessing.util.Finalize(None, self._flush, exitpriority=0)

    def _note_shared(self, search: "_HandleSearch") -> None:
        """Give a record to each connection, readable pipe and possible scratch file."""
        for file, raw in self._files:
            status = os.fstat(raw.fileno())
            if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                if raw.readable():
                    self._sources[raw] = raw
            elif raw.writable() and raw.readable():
                if not status.st_nlink:
                    self._temporary.add(raw)
                if raw in self._temporary or not isinstance(file, io.TextIOWrapper):
                    self._records[raw] = record_of(raw)
        for process in search.processes:
            requests, replies = _raw_file(process.stdin), _raw_file(process.stdout)
            if requests and replies:
                self._sources[requests] = replies
        for connection in filter(None, map(_socket_of, self._handles)):
            with suppress(OSError):  # It is closed, or has no connection.
                connection.getpeername()
                if connection.type == socket.SOCK_STREAM:
                    self._sources[connection] = connection
        self._records |= {source: record_of(source) for source in self._sources.values()}

    def _guard_streams(self, contents: JobContents, locks: ProcessLocks) -> None:
        streams: dict[Any, SharedStream] = {}
        for handle in self._handles:
            raw = _lowest_layer(handle)
            if (source := self._sources.get(_socket_of(handle) or _raw_file(handle))) is None:
                continue
            if source not in streams or source is raw:
                name = partial(contents.name_of, handle)
                stream = SharedStream(self._records[source], source, name, locks)
                streams.setdefault(source, stream).name = name
            below = handle.buffer if isinstance(handle, io.TextIOWrapper) else handle
            if type(below) is io.BufferedReader and below.raw is raw:
                unread(handle, raw)
                if isinstance(raw, socket.SocketIO):
                    guard_file(raw, streams[source])
            elif below is not handle and not _is_layer(below) and handle.readable():
                unread_text(handle)
        for layer in self._decompressors:  # Each has a buffer of its own.
            if (raw := _raw_file(layer)) in streams:
                guard_file(layer, streams[raw])
        for handle, source in self._sources.items():
            if isinstance(handle, socket.socket):
                guard_socket(handle, streams[source])
            else:
                guard_file(handle, streams[source])

    def _flush(self) -> None:
        """Write what the worker has left in the buffers of its logs, but not of a compressor."""
        for file, raw in self._files:
            with suppress(OSError, RuntimeError, ValueError):
                if raw.writable() and _is_layer(getattr(file, "buffer", file)):
                    file.flush()


class _HandleSearch(Search):
    """Finds handles, also those in a `threading.local` or among the results of an `lru_cache`."""

    def __init__(self) -> None:
        super().__init__(_is_handle)
        self.has_shared_tensor = False
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        self.processes: list[Any] = []
        self.decompressors: list[Any] = []
        self.temporary_files: list[Any] = []  # the raw files of those that have names

    def add(self, path: str, value: Any) -> None:
        self.found[str(len(self.found))] = value  # Two keys of a dict may give the same path.
        if type(value) is io.TextIOWrapper and not _is_layer(value.buffer):
            self.decompressors.append(value.buffer)

    def entered(self, path: str, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, threading.local):
            self.visit(path, threading.local.__getattribute__(value, "__dict__"), depth)
        elif kind is self._tensor:
            with suppress(RuntimeError):  # It has no storage.
                self.has_shared_tensor |= value.is_shared()
        elif kind is CACHED_FUNCTION:
            # A bounded cache refers to each key and result, and any other to a dict of them.
            for held in gc.get_referents(value)[:_MOST_CACHED]:
                results = islice(held.values(), _MOST_CACHED) if type(held) is dict else ()
                for one in *results, held:
                    self.visit(path, one, depth + 1)
        elif issubclass(kind, subprocess.Popen):
            self.processes.append(value)
        elif kind is tempfile._TemporaryFileWrapper:
            self.temporary_files.append(_raw_file(value.file))
        elif io.BufferedIOBase in kind.__mro__:
            self.decompressors.append(value)


def _name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _is_handle(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (*_FILES, *_LOCKS, socket.socket, threading.Thread, ThreadPoolExecutor)):
        return True
    if issubclass(kind, _LOGGERS):
        return True
    # The search must not enter a multiprocessing queue or connection, which is made to be shared.
    return _is_for_processes(value) or _name(value) in _WITH_THREADS


def _is_for_processes(value: Any) -> bool:
    return str(type(value).__module__).startswith("multiprocessing.")


def _is_layer(value: Any) -> bool:
    return id(type(value)) in _LAYER_IDS


def _lowest_layer(file: Any) -> Any:
    """Return what a file object reads from in the end, also through a decompressor."""
    with suppress(ValueError):  # It has been detached.
        for layer in "buffer", "fileobj", "_fp", "raw":
            file = getattr(file, layer, file) if isinstance(file, io.IOBase) else file
    return file


def _raw_file(file: Any) -> io.FileIO | None:
    raw = _lowest_layer(file)
    return raw if isinstance(raw, io.FileIO) and not raw.closed else None


def _socket_of(handle: Any) -> socket.socket | None:
    """Return a socket itself, or the one under a file that its `makefile` has made."""
    if isinstance(raw := _lowest_layer(handle), socket.SocketIO):
        handle = vars(raw).get("_sock")
    return handle if isinstance(handle, socket.socket) else None


def _needs_threads(handle: Any) -> bool:
    if isinstance(handle, threading.Thread):
        return handle.is_alive() and handle is not threading.current_thread()
    if type(handle) in _LOCKS:
        lock: Any = handle
        if not lock.acquire(blocking=False):
            return True
        lock.release()
    return _name(handle) in _WITH_THREADS


def _forget_threads(executor: Any) -> None:
    """Make an executor start threads anew. Otherwise it would wait for those of the parent."""
    executor._threads, executor._work_queue = set(), queue.SimpleQueue()
    executor._idle_semaphore, executor._shutdown_lock = threading.Semaphore(0), threading.Lock()
