"""Keeps forked processes from taking each other's data out of a pipe or a connection.

Each read and write is noted in the stream's record. Processes may take turns in any way, as long as
each reads its replies before the next one writes. Once their uses have mixed, every read is an
error, because the stream may hold a reply that was meant for another. Writes are never refused, as
the stream may be a log.
"""

import codecs
import gc
import io
import os
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from zmqloader._base.errors import ZmqLoaderError
from zmqloader._workers.forked.claims import ProcessLocks, Record

# A record has one of these steps, the process that took it, and that process's parent.
_UNUSED, _WROTE, _READING, _HAS_READ, _HAS_DESCRIPTOR, _MIXED = range(6)
_LOCKED_SECONDS = 0.3  # A buffer that does not answer for this long was locked during the fork.
_FILE_READS = "peek", "read", "read1", "readall", "readinto", "readinto1", "readline"
_SOCKET_READS = "read", "recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg", "recvmsg_into"
_SOCKET_WRITES = "send", "sendall", "sendfile", "sendmsg", "write"
_SOCKET_OTHERS = "dup", "getpeername", "getsockname", "getsockopt", "setsockopt"


class SharedStream:
    """One process's use of a pipe, of a subprocess's pipes, or of a connection."""

    def __init__(
        self, record: Record, source: Any, name: Callable[[], str], locks: ProcessLocks
    ) -> None:
        """`source` is the raw file or the socket that is read."""
        self._record, self._source, self.name, self._locks = record, source, name, locks
        self._descriptor = source.fileno()
        self._awaits_reply = False

    def write(self, write: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._record.edit() as record:
            state, user, _ = record
            is_others = state != _UNUSED and user != os.getpid()
            is_mixed = state == _MIXED or (is_others and not self._may_write_after(state, user))
            record[:] = _MIXED if is_mixed else _WROTE, os.getpid(), os.getppid()
        self._awaits_reply = True
        return write(*arguments, **options)

    def read(self, read: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._note_read(_READING)
        try:
            return read(*arguments, **options)
        finally:
            self._note_read(_HAS_READ)

    def give_descriptor(self, fileno: Callable[[], int]) -> int:
        """No guard sees the reads from a descriptor, so they may last as long as the process."""
        descriptor = fileno()
        self._note_read(_HAS_DESCRIPTOR)
        return descriptor

    def _note_read(self, step: int) -> None:
        with self._record.edit() as record:
            state, user, parent = record
            if state == _MIXED or (state != _UNUSED and user != os.getpid()):
                # The workers of an earlier epoch had another parent, and have ended.
                is_over = state in (_HAS_READ, _HAS_DESCRIPTOR) and parent != os.getppid()
                is_over = is_over and not _is_running(user)
                is_overtaken = state == _MIXED or step == _HAS_READ or self._awaits_reply
                if is_overtaken or not (is_over or self._locks.is_any_held()):
                    step = _MIXED
            record[:] = step, os.getpid(), os.getppid()
        self._awaits_reply = False
        if step == _MIXED:
            kind = ConnectionError if isinstance(self._source, socket.socket) else ZmqLoaderError
            raise kind(
                f"{self.name()} was opened before the workers were forked, and two of them have "
                "used it without taking turns, so each could get the other's data. Open it in "
                "worker_init_fn, or on first use in each worker and again if os.getpid() has "
                "changed. A look at a sample in the trainer, such as dataset[0], counts as a first "
                "use."
            )

    def _may_write_after(self, step: int, user: int) -> bool:
        """Return True if another process, whose last step this was, has had all its replies."""
        has_data = self._has_data()
        if step == _READING or (step == _WROTE and has_data):  # Any lock is for something else.
            return False
        is_done = step == _HAS_READ or (step == _HAS_DESCRIPTOR and not _is_running(user))
        return (is_done and not has_data) or self._locks.is_any_held()

    def _has_data(self) -> bool:
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        return any(events == select.POLLIN for _, events in poller.poll(0))


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def guard_file(file: Any, stream: SharedStream) -> None:
    """Note the uses of a raw file or a decompressor. A buffer looks its methods up each time."""
    vars(file)["write"] = partial(stream.write, file.write)
    if isinstance(file, io.FileIO) and file.readable():
        vars(file)["fileno"] = partial(stream.give_descriptor, file.fileno)
    for method in _FILE_READS:
        if hasattr(file, method):
            vars(file)[method] = partial(stream.read, getattr(file, method))


def guard_socket(connection: socket.socket, stream: SharedStream) -> None:
    """Note the uses of a connection. Until the first, it looks dropped to `select` and `poll`.

    So a client library that checks its idle connections makes a new one.
    """
    kind, descriptor = type(connection), connection.fileno()
    hidden = [os.dup(descriptor)]
    dropped, peer = socket.socketpair()
    with dropped, peer:
        os.dup2(dropped.fileno(), descriptor, inheritable=False)

    def guarded(use: Any, method: Any) -> Any:
        def call(self: socket.socket, *arguments: Any, **options: Any) -> Any:
            if hidden and self.fileno() == descriptor:
                os.dup2(real := hidden.pop(), descriptor, inheritable=False)
                os.close(real)
                self.settimeout(self.gettimeout())
            return use(method, self, *arguments, **options)

        return call

    uses = {
        _SOCKET_READS: stream.read,
        _SOCKET_WRITES: stream.write,
        _SOCKET_OTHERS: lambda method, *arguments: method(*arguments),
    }
    members = {
        name: guarded(use, getattr(kind, name))
        for names, use in uses.items()
        for name in names
        if hasattr(kind, name)
    }
    members |= {"__slots__": (), "__module__": __name__}
    connection.__class__ = type(kind.__name__, (kind,), members)


def unread(file: Any, raw: Any) -> None:
    """Move what a buffered file has read ahead back to its raw file.

    Otherwise each process could take that data from its copy of the buffer, unseen by any guard.
    """
    readinto, readall, buffer = raw.readinto, raw.readall, getattr(file, "buffer", file)
    vars(raw).update(readinto=_stop_reading)
    if _is_locked(buffer):  # Nothing can read it in this process.
        vars(raw).update(readinto=readinto)
        return
    ahead = bytearray(_read_text_ahead(file) if isinstance(file, io.TextIOWrapper) else b"")
    with suppress(_NothingAhead):
        while True:
            ahead += buffer.read1()

    def replay_into(target: Any) -> Any:
        if not ahead:
            return readinto(target)
        view = memoryview(target).cast("B")
        count = min(len(view), len(ahead))
        view[:count], ahead[:count] = ahead[:count], b""
        return count

    def replay_all() -> Any:
        data, ahead[:] = bytes(ahead), b""
        return data + (readall() or b"") if data else readall()

    vars(raw).update(readinto=replay_into, readall=replay_all)


def unread_text(file: io.TextIOWrapper) -> None:
    """Do the same for a text file that lies on a decompressor."""
    below: Any = file.buffer
    read1, read = below.read1, below.read
    vars(below).update(read1=_stop_reading)
    ahead = io.BytesIO(_read_text_ahead(file))

    def replay(size: int = -1) -> Any:
        return ahead.read() + read() if size < 0 else ahead.read(size) or read(size)

    vars(below).update(read1=lambda size=-1: ahead.read(size) or read1(size), read=replay)


class _NothingAhead(Exception):
    """A file has come to the end of its buffer."""


def _stop_reading(*_: Any) -> None:
    raise _NothingAhead


def _is_locked(buffer: io.BufferedReader) -> bool:
    """Return True if another thread was reading during the fork, as one that drains a pipe is."""

    def peek() -> None:
        with suppress(_NothingAhead):
            buffer.peek()

    (thread := threading.Thread(target=peek, daemon=True)).start()
    thread.join(_LOCKED_SECONDS)
    return thread.is_alive()


def _read_text_ahead(file: io.TextIOWrapper) -> bytes:
    """Empty a text file's buffers and its decoder. Return bytes that decode to the same text."""
    text = []
    with suppress(_NothingAhead):
        while True:
            text.append(file.read(1))
    decoders = io.IncrementalNewlineDecoder, codecs.IncrementalDecoder
    decoder = next(one for one in gc.get_referents(file) if isinstance(one, decoders))
    partial_character, flags = decoder.getstate()
    # This decoder keeps a carriage return in its lowest flag, until it knows what follows.
    has_return = isinstance(decoder, io.IncrementalNewlineDecoder) and bool(flags & 1)
    decoder.setstate((b"", flags - has_return))
    encoder = codecs.getincrementalencoder(file.encoding)(file.errors or "strict")
    encoder.encode("")  # This discards a byte order mark.
    return encoder.encode("".join(text) + "\r" * has_return) + partial_character
