"""This module sets up ZeroMQ's own handshake, which comes before zmqloader's Hello message.

Once a peer has passed that handshake, libzmq buffers any number of frames from it. So even a pool
that does not encrypt asks for a password there. A pool that encrypts uses CURVE instead. The
password and the CURVE key pairs are all derived from the key.
"""

import hmac
import socket

import zmq
from zmq.utils import z85

from zmqloader._base.errors import PoolError
from zmqloader._wire import addresses, sockets

HANDSHAKE_SECONDS = 10
_ZAP_ADDRESS = "inproc://zeromq.zap.01"
_USER = b"zmqloader"
_GREETING_SIZE = 64
_GREETING_START = b"\xff" + bytes(8) + b"\x7f\x03"  # A ZMTP 3 peer waits for these bytes.


def secure_client(dealer: sockets.Socket, secret: bytes, encrypt: bool) -> None:
    """Give a trainer's socket the credentials for ZeroMQ's handshake, before it connects."""
    dealer.handshake_ivl = 0  # Connection has a deadline of its own.
    if encrypt:
        dealer.curve_publickey, dealer.curve_secretkey = _key_pair(secret, "trainer")
        dealer.curve_serverkey = _key_pair(secret, "pool")[0]
    else:
        dealer.plain_username, dealer.plain_password = _USER, _derive(secret, "password")


class ZmqAuthenticator:
    """Makes a pool's socket admit only peers whose credentials are derived from the key.

    libzmq asks about each new peer on the socket `requests`, so call `answer` whenever that socket
    is readable.
    """

    def __init__(self, router: sockets.Socket, secret: bytes, encrypt: bool) -> None:
        router.zap_domain = _USER
        router.handshake_ivl = 1000 * HANDSHAKE_SECONDS
        if encrypt:
            router.curve_secretkey = _key_pair(secret, "pool")[1]
            router.curve_server = True
            self._expected = b"CURVE" + z85.decode(_key_pair(secret, "trainer")[0])
        else:
            router.plain_server = True
            self._expected = b"PLAIN" + _USER + _derive(secret, "password")
        self.requests = router.context.socket(zmq.REP)
        self.requests.linger = 0
        self.requests.bind(_ZAP_ADDRESS)

    def answer(self) -> str | None:
        """Admit or refuse one peer. Return its host if it was refused."""
        version, number, _domain, host, _identity, *proof = self.requests.recv_multipart()
        admitted = hmac.compare_digest(b"".join(proof), self._expected)
        status = b"200" if admitted else b"400"
        self.requests.send_multipart([version, number, status, b"", b"", b""])
        return None if admitted else host.decode(errors="replace")


def peek_mechanism(address: str) -> str:
    """Return the mechanism in a pool's ZeroMQ greeting: "PLAIN", or "CURVE" if it encrypts.

    libzmq does not say why a handshake failed, so this reads the greeting over a new TCP
    connection.
    """
    greeting = b""
    with socket.create_connection(addresses.host_and_port(address), timeout=1) as connection:
        try:
            connection.sendall(_GREETING_START)
            while len(greeting) < _GREETING_SIZE and (more := connection.recv(_GREETING_SIZE)):
                greeting += more
        except OSError:
            return ""
    return greeting[12:32].rstrip(b"\0").decode(errors="replace")


def _derive(secret: bytes, purpose: str) -> bytes:
    """Return 40 printable bytes that depend on the secret and differ for each purpose."""
    derived: bytes = z85.encode(hmac.digest(secret, f"zmqloader zmtp {purpose}".encode(), "sha256"))
    return derived


def _key_pair(secret: bytes, side: str) -> tuple[bytes, bytes]:
    """Return the public and the private CURVE key of the "trainer" or the "pool"."""
    private = _derive(secret, side)
    return zmq.curve_public(private), private


def require_curve() -> None:
    if not zmq.has("curve"):
        raise PoolError("cannot encrypt: this libzmq was built without CURVE")
