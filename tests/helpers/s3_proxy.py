"""An HTTP proxy on loopback that counts requests, and can delay and spoil them.

It keeps connections alive and splices bodies in the kernel, so a benchmark can afford it.
"""

import os
import random
import re
import socket
import struct
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

if sys.platform == "linux":  # conftest.py imports this module on Windows too.
    from fcntl import F_SETPIPE_SZ, fcntl

PIPE_BYTES = 1 << 20
REFUSALS = {
    "slow_down": ("503 Service Unavailable", "SlowDown"),
    "too_many": ("429 Too Many Requests", "TooManyRequests"),
}
BODY_FAULTS = "cut", "stall_body", "short", "damage"  # only for a successful GET with a body
FAULTS = *REFUSALS, "stall", "reset", "lose_reply", *BODY_FAULTS


class Request(NamedTuple):
    """What the proxy has noted of one request."""

    method: str
    path: str
    range: str | None
    fault: str | None
    status: int | None  # None if the client got no status
    size: int  # of the reply's body, as far as it was sent
    start: float  # by time.monotonic()
    end: float


class End:
    """One end of a connection. It never takes more from its socket than it is asked for."""

    def __init__(self, connection):
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def peek(self):
        if not (data := self.socket.recv(4096, socket.MSG_PEEK)):
            raise ConnectionResetError
        return data

    def until(self, mark):
        taken = b""
        while not taken.endswith(mark):
            ahead = self.peek()
            found = (taken + ahead).find(mark)
            taken += self.socket.recv(len(ahead) if found < 0 else found + len(mark) - len(taken))
        return taken

    def head(self):
        """The raw head of a message, the words of its first line, and its headers."""
        raw = self.until(b"\r\n\r\n")
        first, *lines = raw.decode("latin-1").rstrip().split("\r\n")
        pairs = (line.partition(":") for line in lines)
        return raw, first.split(), {name.lower(): value.strip() for name, _, value in pairs}


class Relay:
    """Carries one client's requests to the server, and the replies back."""

    def __init__(self, proxy, connection):
        self.proxy, self.client = proxy, End(connection)
        self.server = None
        self.pipe = os.pipe()
        with suppress(OSError):
            fcntl(self.pipe[1], F_SETPIPE_SZ, PIPE_BYTES)

    def run(self):
        with suppress(OSError):
            while True:
                self.exchange()
        self.client.socket.close()
        self.leave_server()
        for descriptor in self.pipe:
            os.close(descriptor)

    def leave_server(self):
        if self.server:
            self.server.socket.close()
        self.server = None

    def exchange(self):
        raw, (method, path, _), headers = self.client.head()
        start, key = time.monotonic(), (method, path, headers.get("range"))
        self.fault, self.status, self.sent = self.proxy.draw(key), None, 0
        self.proxy.begin()
        try:
            time.sleep(self.proxy.latency)
            self.answer(raw, method, headers)
        finally:
            noted = Request(*key, self.fault, self.status, self.sent, start, time.monotonic())
            self.proxy.note(noted)
        if self.fault in ("stall", "stall_body"):
            while self.client.socket.recv(1 << 16):
                pass
        if self.fault in ("reset", "lose_reply"):
            linger = struct.pack("ii", 1, 0)
            self.client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        if self.fault in ("stall", "stall_body", "reset", "lose_reply", "cut"):
            raise ConnectionResetError

    def answer(self, raw, method, headers):
        if self.fault in ("stall", "reset"):
            return
        if headers.get("expect", "").lower() == "100-continue":
            self.client.socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self.fault in REFUSALS:
            self.carry_body(self.client, None, headers)
            self.refuse(method, *REFUSALS[self.fault])
            return
        self.reach_server()
        self.server.socket.sendall(raw)
        with suppress(BrokenPipeError):  # a server may refuse an upload without reading it
            self.carry_body(self.client, self.server, headers)
        status = 100
        while status == 100:
            raw, words, headers = self.server.head()
            status = int(words[1])
        length = int(headers.get("content-length", 0))
        if self.fault in BODY_FAULTS and not (status in (200, 206) and length > 1):
            self.fault = None
        if self.fault == "lose_reply":
            return
        self.status = status
        if self.fault:
            self.spoil(raw, length)
            return
        self.client.socket.sendall(raw)
        if method != "HEAD" and status not in (204, 304):
            self.carry_body(self.server, self.client, headers)
        if headers.get("connection") == "close":
            raise ConnectionResetError

    def reach_server(self):
        """The server closes a connection that has been idle."""
        if self.server:
            with suppress(BlockingIOError):
                self.server.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                self.leave_server()
        if not self.server:
            self.server = End(socket.create_connection(("127.0.0.1", self.proxy.server_port)))

    def refuse(self, method, status, code):
        body = f"<Error><Code>{code}</Code><Message>Reduce your request rate.</Message></Error>"
        head = f"HTTP/1.1 {status}\r\nContent-Type: application/xml\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        self.status = int(status[:3])
        self.client.socket.sendall((head + body * (method != "HEAD")).encode())

    def spoil(self, raw, length):
        half = length // 2
        if self.fault == "short":
            raw = re.sub(rb"(?i)(\ncontent-length:) *\d+", rb"\1 %d" % half, raw)
        self.client.socket.sendall(raw)
        self.carry(self.server, self.client, half)
        if self.fault == "damage":
            self.client.socket.sendall(bytes([self.server.socket.recv(1)[0] ^ 0xFF]))
            self.sent += 1
            self.carry(self.server, self.client, length - half - 1)
        else:
            self.leave_server()

    def carry_body(self, source, sink, headers):
        if "chunked" not in headers.get("transfer-encoding", ""):
            self.carry(source, sink, int(headers.get("content-length", 0)))
            return
        size = None
        while size != 0:
            size = int(self.carry_line(source, sink).split(b";")[0], 16)
            self.carry(source, sink, size)
            while self.carry_line(source, sink).strip():  # the last chunk may have trailers
                pass

    def carry_line(self, source, sink):
        line = source.until(b"\r\n")
        if sink:
            sink.socket.sendall(line)
        return line

    def carry(self, source, sink, size):
        """With no sink, the bytes are dropped."""
        while size:
            held = os.splice(source.socket.fileno(), self.pipe[1], min(size, PIPE_BYTES))
            if not held:
                raise ConnectionResetError
            size -= held
            while held:
                if sink:
                    moved = os.splice(self.pipe[0], sink.socket.fileno(), held)
                else:
                    moved = len(os.read(self.pipe[0], held))
                held -= moved
                self.sent += moved if sink is self.client else 0


class Proxy:
    """Listens on a free port. `s3.py` describes `set`, `requests` and `clear`."""

    def __init__(self, server_port):
        self.server_port = server_port
        self._changed = threading.Condition()
        self._requests, self._open = [], 0
        self.set()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        threading.Thread(target=self._accept, daemon=True).start()

    def endpoint(self):
        return f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def set(self, *, latency=0.0, seed=0, match="", in_a_row=2, limit=None, **chances):
        if unknown := chances.keys() - FAULTS:
            raise TypeError(f"{sorted(unknown)} are not among {FAULTS}")
        with self._changed:
            self.latency, self._seed, self._match, self._chances = latency, seed, match, chances
            self._in_a_row, self._left = in_a_row, limit
            self._tries, self._spoilt = Counter(), Counter()

    def requests(self):
        with self._changed:
            # A client can have its whole reply a moment before that is noted.
            self._changed.wait_for(lambda: not self._open, 0.5)
            return self._requests.copy()

    def clear(self):
        self.requests()
        self._requests.clear()

    def draw(self, key):
        """The fault depends on the request and its try, and not on the order of requests."""
        method, path, _ = key
        if not self._chances or not re.search(self._match, f"{method} {path}"):
            return None
        with self._changed:
            self._tries[key] += 1
            in_bucket = path.lstrip("/").partition("/")[2]
            luck = random.Random(repr((self._seed, method, in_bucket, key[2], self._tries[key])))
            point = luck.random()
            if self._left != 0 and self._spoilt[key] != self._in_a_row:
                for fault, chance in self._chances.items():
                    point -= chance if method == "GET" or fault not in BODY_FAULTS else 0
                    if point < 0:
                        self._spoilt[key] += 1
                        self._left = self._left and self._left - 1
                        return fault
            self._spoilt[key] = 0
            return None

    def begin(self):
        with self._changed:
            self._open += 1

    def note(self, request):
        with self._changed:
            self._open -= 1
            self._requests.append(request)
            self._changed.notify_all()

    def _accept(self):
        while True:
            relay = Relay(self, self._listener.accept()[0])
            threading.Thread(target=relay.run, daemon=True).start()
