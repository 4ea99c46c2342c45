"""Finds or starts the transfer process, and carries requests to it.

All processes of a user that have the same cloud settings share one transfer process, whose socket
is named after those settings. The first that misses it starts it. It exits when its last
connection closes, and any request may be sent again to its successor.
"""

import errno
import os
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import msgpack

from zmqloader._base import descriptors
from zmqloader._base.errors import StoreUnavailable
from zmqloader._base.version import __version__
from zmqloader._store.byte_sources import FileChanged
from zmqloader._store.remote.blocks import identity_of
from zmqloader._store.remote.settings import TIMEOUT_VARIABLE, patience
from zmqloader._store.remote.urls import Url

# The errors that a reply can carry, the most specific first.
ERRORS = StoreUnavailable, FileChanged, FileNotFoundError, OSError
HEARTBEAT_SECONDS = 1  # While a request is in progress, an empty message comes this often.
_SETTINGS = (
    "AWS_", "GOOGLE_", "SERVICE_ACCOUNT", "AZURE_", "AZURITE_", "IDENTITY_", "MSI_", "SSL_",
    "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "HOME", TIMEOUT_VARIABLE,
)  # fmt: skip
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from zmqloader._store.remote.transfer_process import main; main()"
)
_TUNING = {
    # glibc then reuses the memory of one reply for the next, as fresh pages are slow.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "TOKIO_WORKER_THREADS": str(min(4, os.cpu_count() or 1)),  # The client would use every core.
}
_LENGTH = struct.Struct("<I")
_TRIES = 8

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_idle: dict[str, list[socket.socket]] = {}  # by address
_settings: dict[str, dict[str, str]] = {}  # by address. They are kept out of all objects.
_connecting = threading.RLock()


class RemoteObject(NamedTuple):
    """One version of an object, and the cache for its blocks."""

    url: Url
    size: int
    version: tuple[str, str | None] | None  # its ETag and version id, or None for a part
    identity: str
    cache_folder: str
    cache_limit: int


class Link:
    """Sends requests from any thread or fork. The settings are those of the environment now."""

    waited = 0.0  # the seconds for which this process's main thread has waited for answers

    def __init__(self) -> None:
        self._patience = patience()
        settings = {name: value for name, value in os.environ.items() if _is_setting(name)}
        self._address = _address_for(settings)
        _settings[self._address] = settings

    def call(self, *request: Any) -> Any:
        """Return the answer to a request, or raise one of ERRORS."""
        started = time.perf_counter()
        try:
            kind, answer = self._exchange(request, has_reply=True)
        finally:
            if threading.current_thread() is threading.main_thread():
                Link.waited += time.perf_counter() - started
        if kind is not None:
            raise ERRORS[kind](answer)
        return answer

    def tell(self, *request: Any) -> None:
        """Send a request that has no reply."""
        self._exchange(request, has_reply=False)

    def _exchange(self, request: tuple[Any, ...], has_reply: bool) -> Any:
        for attempt in range(_TRIES):
            try:
                return self._try(request, has_reply)
            except TimeoutError:
                raise StoreUnavailable(
                    "the process that transfers this host's remote stores does not answer. It may "
                    "have been stopped, along with another job."
                ) from None
            except OSError as error:
                problem = descriptors.advice() if descriptors.caused(error) else error
                time.sleep(0.02 * attempt)
        raise StoreUnavailable(
            f"cannot run the process that transfers this host's remote stores: {problem}"
        )

    def _try(self, request: tuple[Any, ...], has_reply: bool) -> Any:
        try:
            connection = _idle[self._address].pop()
        except LookupError:
            connection = self._connect()
        try:
            send(connection, request)
            reply = self._wait(connection) if has_reply else None
        except BaseException as error:
            connection.close()
            while isinstance(error, ConnectionError) and _idle.get(self._address):
                with suppress(IndexError):
                    _idle[self._address].pop().close()
            raise
        _idle.setdefault(self._address, []).append(connection)
        return reply

    def _wait(self, connection: socket.socket) -> Any:
        # Short waits are counted, so that the time for which this job was suspended is not.
        silences = 0
        while True:
            try:
                connection.recv(1, socket.MSG_PEEK)
            except TimeoutError:
                silences += 1
                if silences * (connection.gettimeout() or 0) > self._patience:
                    raise
            else:
                silences = 0
                if reply := receive(connection):
                    return reply

    def _connect(self) -> socket.socket:
        with _connecting:
            connection = _new_socket()
            try:
                try:
                    connection.connect(self._address)
                except (ConnectionRefusedError, FileNotFoundError):
                    _start_process(self._address, connection)
                if not is_same_user(connection):
                    raise PermissionError(errno.EACCES, "another user has taken its socket's name")
            except BaseException:
                connection.close()
                raise
        connection.settimeout(10 * HEARTBEAT_SECONDS)
        return connection


def send(connection: socket.socket, message: Any) -> None:
    data = msgpack.packb(message, unicode_errors="surrogateescape")
    flags = getattr(socket, "MSG_NOSIGNAL", 0)
    connection.sendall(_LENGTH.pack(len(data)) + data, flags)


def send_heartbeat(connection: socket.socket) -> None:
    """Say that the reply is still to come. This never waits for a client that has been stopped."""
    connection.send(_LENGTH.pack(1) + msgpack.packb(None), socket.MSG_DONTWAIT)


def receive(connection: socket.socket) -> Any:
    """Return the next message, with tuples for its lists, or raise ConnectionError."""
    data = _receive_bytes(connection, *_LENGTH.unpack(_receive_bytes(connection, _LENGTH.size)))
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogateescape")


def is_same_user(connection: socket.socket) -> bool:
    if sys.platform != "linux":
        return True  # The socket is a file in the user's own folder.
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("iII", peer)
    return bool(user == os.geteuid() and pid)  # A process in another container has the pid 0.


def _receive_bytes(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionResetError("it has ended")
        rest = rest[count:]
    return data


def _is_setting(variable: str) -> bool:
    return variable.upper().startswith(_SETTINGS)


def _address_for(settings: dict[str, str]) -> str:
    """Name the socket, so that only processes that see the same files and servers share it."""
    namespaces = None
    with suppress(OSError):
        namespaces = os.readlink("/proc/self/ns/mnt"), os.readlink("/proc/self/ns/pid")
    facts = os.geteuid(), os.getegid(), namespaces, sys.executable, __file__, __version__
    name = f"zmqloader-{identity_of(*facts, sorted(settings.items()))[:24]}"
    if sys.platform == "linux":
        return f"\0{name}"
    import platformdirs

    folder = platformdirs.user_runtime_dir("zmqloader")
    os.makedirs(folder, 0o700, exist_ok=True)
    return f"{folder}/{name[-16:]}"


def _start_process(address: str, connection: socket.socket) -> None:
    """Listen and connect first, so that nobody has to wait for the new process to do that."""
    if not address.startswith("\0"):
        with suppress(FileNotFoundError):
            os.unlink(address)
    others = {name: value for name, value in os.environ.items() if not _is_setting(name)}
    others.pop("PYTHONPATH", None)  # `zmqloader run` has put its hooks there.
    with _new_socket() as listener:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        connection.connect(address)
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *map(os.path.abspath, sys.path)],
            stdin=listener.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=_TUNING | others | _settings[address],
            start_new_session=True,  # Ctrl-C in this job must not end it for the others.
        )
    process.returncode = 0  # It ends after this process does, so nobody waits for it.


def _new_socket() -> socket.socket:
    new = socket.socket(socket.AF_UNIX)
    new.settimeout(None)
    _sockets.add(new)
    return new


def _close_inherited() -> None:
    _connecting._at_fork_reinit()  # type: ignore[attr-defined]
    for inherited in list(_sockets):
        inherited.close()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_connecting.acquire,
        after_in_parent=_connecting.release,
        after_in_child=_close_inherited,
    )
