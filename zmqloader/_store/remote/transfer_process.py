"""Runs the transfer process, which makes all requests to object stores for its clients.

Its standard input is the socket on which it listens. Each connection has a thread.
"""

import os
import resource
import select
import socket
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

from zmqloader._store.remote import link, uploads
from zmqloader._store.remote.bucket import Bucket
from zmqloader._store.remote.cache import Cache
from zmqloader._store.remote.downloads import Downloads
from zmqloader._store.remote.failures import describe
from zmqloader._store.remote.link import RemoteObject
from zmqloader._store.remote.urls import Url

_MOST_DESCRIPTORS = 8192


class _Client:
    """One connection. The lock keeps a heartbeat out of the middle of a reply."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.sending, self.is_waiting = connection, threading.Lock(), False

    def is_connected(self) -> bool:
        """A client that waits for a reply sends nothing, so any event means that it has gone."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        return not poll.poll(0)


class _Server:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._lock = threading.Lock()
        self._clients: set[_Client] = set()
        self._buckets: dict[tuple[str, str], Bucket] = {}
        self._downloads: dict[str, Downloads] = {}

    def run(self) -> NoReturn:
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        while True:
            try:
                client = _Client(self._listener.accept()[0])
            except OSError:  # It has no descriptor to spare just now.
                time.sleep(0.05)
                continue
            with self._lock:
                self._clients.add(client)
            threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: _Client) -> None:
        try:
            with suppress(OSError):
                while link.is_same_user(client.connection):
                    self._handle(client, *link.receive(client.connection))
        finally:
            with self._lock:
                self._clients.remove(client)
                if not self._clients:
                    self._exit()
                all_downloads = list(self._downloads.values())
            with client.sending:
                client.connection.close()
            for downloads in all_downloads:
                downloads.drop_wishes_of(client)

    def _exit(self) -> NoReturn:
        if isinstance(address := self._listener.getsockname(), str):
            with suppress(OSError):
                os.unlink(address)
        os._exit(0)

    def _handle(self, client: _Client, request: str, subject: Any, *arguments: Any) -> None:
        if request in ("hurry", "read_ahead"):
            found = _object_from(subject)
            self._downloads_of(found).want(found, range(*arguments), request == "hurry", client)
            return
        client.is_waiting = True
        try:
            reply: Any = None, self._answer(client, request, subject, *arguments)
        except link.ERRORS as error:
            kind = next(i for i, kind in enumerate(link.ERRORS) if isinstance(error, kind))
            reply = kind, str(error)
        except BaseException as error:  # A panic in the cloud client is no Exception.
            reply = 0, f"a transfer failed ({describe(error)})"
        with client.sending:
            client.is_waiting = False
            link.send(client.connection, reply)

    def _answer(self, client: _Client, request: str, subject: Any, *arguments: Any) -> Any:
        if request == "read":
            found, (number, offset, size, last) = _object_from(subject), arguments
            return self._downloads_of(found).read(found, number, offset, size, last, client)
        url = Url(*subject)
        bucket = self._bucket_of(url)
        if request in ("upload", "replace_root"):
            return getattr(uploads, request)(bucket, url, *arguments, client.is_connected)
        if request == "copy_root":
            return uploads.copy_root(bucket, url, *arguments)
        return getattr(bucket, request)(url, *arguments)

    def _bucket_of(self, url: Url) -> Bucket:
        with self._lock:
            return self._buckets.setdefault(url[:2], Bucket(url.scheme, url.bucket))

    def _downloads_of(self, found: RemoteObject) -> Downloads:
        with self._lock:
            if found.cache_folder not in self._downloads:
                # Two paths may lead to one folder, and a process cannot lock itself out.
                folder = os.path.realpath(found.cache_folder)
                if folder not in self._downloads:
                    most_requests = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
                    self._downloads[folder] = Downloads(Cache(folder), self._fetch, most_requests)
                self._downloads[found.cache_folder] = self._downloads[folder]
            return self._downloads[found.cache_folder]

    def _fetch(self, found: RemoteObject, start: int, end: int) -> memoryview:
        return self._bucket_of(found.url).read(found.url, found.size, found.version, start, end)

    def _send_heartbeats(self) -> None:
        while True:
            time.sleep(link.HEARTBEAT_SECONDS)
            with self._lock:
                clients = list(self._clients)
            for client in clients:
                if client.sending.acquire(blocking=False):
                    with suppress(OSError):
                        if client.is_waiting:
                            link.send_heartbeat(client.connection)
                    client.sending.release()


def _object_from(fields: Any) -> RemoteObject:
    return RemoteObject(Url(*fields[0]), *fields[1:])


def main() -> NoReturn:
    # Without one of its threads it might never answer. Its clients will start another.
    threading.excepthook = lambda _: os._exit(1)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    _Server(socket.socket(fileno=0)).run()
