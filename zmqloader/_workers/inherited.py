"""This module deals with the handles that a job holds when its workers are forked.

A fork copies no thread, and leaves each file's position and each connection shared. So a worker
gets positions of its own (file_positions.py) and new threads for its thread pools. If there are
several workers, it also closes the pipes and connections from which it would take others' data.
"""

import gc
import io
import logging
import os
import queue
import socket
import stat
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from zmqloader._fetch.object_graph import find_objects
from zmqloader._ship.reducers.job_contents import JobContents
from zmqloader._workers.file_positions import FilePositions, guard_writes

_ON_FIRST_USE = (
    "Open it in worker_init_fn, or on first use in each worker and again if os.getpid() has "
    "changed. A look at a sample in the trainer, such as dataset[0], counts as a first use."
)
_FILES = (
    io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.BufferedRWPair,
    io.FileIO,
)  # fmt: skip
_LAYERS = frozenset(_FILES)
_LOGGERS = logging.Logger, logging.PlaceHolder
_LOCKS = type(threading.Lock()), type(threading.RLock())
# These are given by name, so that none of their modules has to be imported.
_WITH_THREADS = {
    "cv2.VideoCapture",
    "concurrent.futures.process.ProcessPoolExecutor",
    "multiprocessing.pool.Pool",
    "multiprocessing.pool.ThreadPool",
}
_PROCESS_LOCKS = {"multiprocessing.synchronize.Lock", "multiprocessing.synchronize.RLock"}
_FILE_READS = "peek", "read", "read1", "readinto", "readinto1", "readline"
_SOCKET_READS = "read", "recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg", "recvmsg_into"
_SOCKET_WRITES = "send", "sendall", "sendfile", "sendmsg", "write"
_MOST_NAMED = 3


class Inheritance:
    """A job's handles. Make this just before the template is forked, or in the template."""

    def __init__(self, job: Any, has_one_worker: bool = False) -> None:
        self._job = job
        # Loggers come first, so that one which a sample's class uses does not pass for a handle
        # in each item of a long list. A job that could not be unpickled is None.
        roots: dict[str, Any] = {
            "loggers": [logging.root, *logging.root.manager.loggerDict.values()]
        }
        roots |= {name: getattr(job, name, None) for name in ("dataset", "collate_fn")}
        found = find_objects(roots, _is_handle).values()
        self._handles = [handle for handle in found if not issubclass(type(handle), _LOGGERS)]
        self._files = [(file, raw) for file in self._handles if (raw := _raw_file(file))]
        # A log that is open as "w+" may belong to any part of the program.
        if others := FilePositions().at_their_ends() - {raw.fileno() for _, raw in self._files}:
            files = [(file, _raw_file(file)) for file in gc.get_objects() if type(file) in _LAYERS]
            self._files += [(file, raw) for file, raw in files if raw and raw.fileno() in others]
        for file, raw in self._files:
            with suppress(OSError, ValueError):
                if raw.writable():  # Otherwise each worker would write what is in the buffer.
                    file.flush()
        self._positions = FilePositions()
        # A job that has a lock for processes is trusted to use its handles one worker at a time.
        self._takes_turns = has_one_worker or any(
            _name(handle) in _PROCESS_LOCKS for handle in self._handles
        )
        self._stranded = [handle for handle in self._handles if _needs_threads(handle)]

    def name_stranded(self) -> list[str]:
        """Return the attributes that rely on a thread which the workers do not have."""
        contents = JobContents(self._job)
        return [
            f"{contents.name_of(handle)} ({type(handle).__name__})"
            for handle in self._stranded[:_MOST_NAMED]
        ]

    def adopt(self) -> str:
        """Make the handles fit for a new worker. Return text to add to each of its errors."""
        contents, closed = JobContents(self._job), []
        for file, raw in self._files:
            if raw.closed:  # Another of the files was on top of it.
                continue
            if self._positions.is_updatable(raw.fileno()):
                guard_writes(raw, partial(contents.name_of, file), self._takes_turns)
            elif not self._takes_turns and raw.readable() and _is_stream(raw.fileno()):
                closed.append(contents.name_of(file))
                file.close()  # This also discards what is in its buffer.
                raw.close()
        self._positions.make_private()
        for handle in self._handles:
            if isinstance(handle, ThreadPoolExecutor):
                _forget_threads(handle)
            elif self._takes_turns:
                continue
            elif isinstance(
                pair := _lowest_layer(handle), io.BufferedRWPair
            ):  # It hides its socket.
                refuse = partial(_refuse, partial(contents.name_of, handle))
                vars(pair).update(dict.fromkeys(_FILE_READS, refuse))
            elif (connection := _socket_of(handle)) is not None:
                with suppress(OSError):  # It is closed, or has no connection.
                    _disconnect(connection, partial(contents.name_of, handle))
        if not closed:
            return ""
        return (
            f" This worker has closed {', '.join(closed[:_MOST_NAMED])}, because workers that read "
            f"one pipe would each get only a part of its data. {_ON_FIRST_USE}"
        )


def _name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _is_handle(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (*_FILES, *_LOCKS, socket.socket, threading.Thread, ThreadPoolExecutor)):
        return True
    if issubclass(kind, _LOGGERS):
        return True
    # The search must not enter a multiprocessing queue or connection, which is made to be shared.
    is_for_processes = str(kind.__module__).startswith("multiprocessing.")
    return is_for_processes or _name(value) in _WITH_THREADS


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


def _is_stream(descriptor: int) -> bool:
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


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


def _refuse(name: Callable[[], str], *_: Any, **__: Any) -> None:
    raise ConnectionError(
        f"{name()} was connected before the workers were forked, so they would get each other's "
        f"replies. {_ON_FIRST_USE}"
    )


def _disconnect(connection: socket.socket, name: Callable[[], str]) -> None:
    """Make a connection look dropped, so that a client library makes a new one.

    Reading from it is an error. Plain writes still reach the peer, as a log's must.
    """
    if connection.type != socket.SOCK_STREAM or type(connection).__module__ == __name__:
        return
    connection.getpeername()
    kind, descriptor = type(connection), connection.fileno()
    shared = socket.socket(fileno=os.dup(descriptor))
    shared.settimeout(connection.gettimeout())
    dropped, peer = socket.socketpair()
    with dropped, peer:
        os.dup2(dropped.fileno(), descriptor, inheritable=False)
    refuse = partial(_refuse, name)
    methods: dict[str, Any] = dict.fromkeys((*_SOCKET_READS, *_SOCKET_WRITES), refuse)
    if kind is socket.socket:
        methods |= {each: getattr(shared, each, None) for each in _SOCKET_WRITES}
    members = {
        each: staticmethod(method) for each, method in methods.items() if hasattr(kind, each)
    }
    members["__module__"] = __name__  # type: ignore[assignment]
    connection.__class__ = type(kind.__name__, (kind,), {"__slots__": (), **members})
