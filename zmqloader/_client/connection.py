"""This module holds a trainer's connection to one pool.

The connection runs the trainer's side of the handshake, notices when the pool has gone, and
connects again. It also closes its socket in any process that the trainer forks, so that the pool
notices when the trainer has gone.
"""

import enum
import os
import secrets
import socket
import weakref
from contextlib import suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from zmqloader._base import descriptors
from zmqloader._client.discovery import Target
from zmqloader._wire import addresses, messages, sockets
from zmqloader._wire.messages import PROTOCOL_VERSION, Message, ProtocolError
from zmqloader._wire.signing import (
    NONCE_SIZE,
    Session,
    is_unsigned,
    unwrap_unsigned,
    wrap_unsigned,
)
from zmqloader._wire.zmq_auth import peek_mechanism, require_curve, secure_client

# A pool that is silent for longer is given up. The time is counted in ticks and not by the clock,
# so that a trainer that has been suspended does not blame its pools.
SILENT_TICKS = 30
_REFUSED_TICKS = 10  # the wait before another try at a pool that has refused this trainer
_BYE_LINGER_MS = 200
_LONGEST_RECONNECT_MS = 1000
_DESCRIPTORS = 6  # for the socket, its monitor, the connection, and a look at the pool's greeting

# This holds each connection's file descriptor and inode, for _close_inherited. libzmq may close a
# descriptor at any time, and the inode shows whether its number has been reused since.
_descriptors: weakref.WeakKeyDictionary[object, tuple[int, int]] = weakref.WeakKeyDictionary()


class ConnectionLost(Exception):
    """The connection has ended. The error's text follows the words "the pool at ADDRESS"."""


class Refusal(ConnectionLost):
    """The two sides cannot work together as they are set up, so waiting will not help."""


class _TryAgain(ConnectionLost):
    """The connection is to be made again at once, with the encryption that the pool uses."""


class ConnectionState(enum.Enum):
    """How far a connection has got in the handshake."""

    DOWN = enum.auto()  # There is no socket until a later tick.
    AWAITING_CHALLENGE = enum.auto()
    AWAITING_WELCOME = enum.auto()
    JOINED = enum.auto()


class Connection:
    """A connection to one pool, which makes a new socket whenever it has lost the old one.

    Unless its state is DOWN, call `receive` when `socket` is readable and `read_event` when
    `events` is. Pass any ConnectionLost or ProtocolError from those two or from `tick` to `drop`.
    """

    def __init__(
        self, context: sockets.Context, target: Target, must_encrypt: bool, io_thread: int = 0
    ) -> None:
        if must_encrypt:
            require_curve()
        self.target = target
        self.io_thread = io_thread  # which of the context's I/O threads serves the connection
        self.has_joined = False  # whether any handshake has ever succeeded
        self.trouble: str | None = None  # why the last connection ended, until another is made
        self.refused = False  # whether `trouble` is a Refusal
        self._context = context
        self._must_encrypt = self._encrypt = must_encrypt
        self._failed_curve_handshakes = 0
        self._connect()

    def __str__(self) -> str:
        return f"the pool at {self.target.name}"

    def send(self, message: Message) -> None:
        self._send_frame(self._session.sign(message))

    def receive(self) -> Message | None:
        """Read one message. Return None if it was a step in the handshake before Welcome.

        If it `has_chunk`, the caller must read the raw frame from `socket`.
        """
        envelope = (
            self.socket.recv()
            if self.state is ConnectionState.JOINED
            else self._receive_in_handshake()
        )
        self._silent_ticks = 0
        message: Message | None = None
        if is_unsigned(envelope):
            self._answer_unsigned(unwrap_unsigned(envelope))
        elif self.state is ConnectionState.AWAITING_CHALLENGE:
            raise ProtocolError("it does not speak zmqloader's protocol")
        elif self.state is ConnectionState.AWAITING_WELCOME:
            message = self._join(envelope)
        else:
            message = self._session.verify(envelope)
        if not messages.has_chunk(message):
            sockets.skip_rest(self.socket)
        return message

    def read_event(self) -> None:
        """Read an event from `events`, and raise the error that explains it.

        Only events that end the connection are reported there.
        """
        if recv_monitor_message(self.events)["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise self._wrong_key()
        if self.state is ConnectionState.AWAITING_CHALLENGE:
            self._check_encryption()
        raise ConnectionLost("closed the connection")

    def tick(self) -> None:
        """Reconnect, or give up on a silent pool. Call this about once every PING_SECONDS."""
        self._silent_ticks += 1
        if self.state is ConnectionState.DOWN:
            if not self.refused or self._silent_ticks >= _REFUSED_TICKS:
                self._connect()
        elif self._silent_ticks > SILENT_TICKS:
            raise ConnectionLost("does not answer")

    def drop(self, error: ConnectionLost | ProtocolError) -> None:
        """Close the socket after `error`, and note the reason. A later tick connects again.

        ZeroMQ could reconnect the old socket by itself, but it would lose messages without saying
        so.
        """
        self._disconnect()
        if isinstance(error, _TryAgain):
            self._connect()
        else:
            self.refused = isinstance(error, Refusal)
            self.trouble = "broke the protocol: " * isinstance(error, ProtocolError) + str(error)

    def close(self) -> None:
        """Close the socket, after saying Bye if the pool has admitted this trainer."""
        if self.state is ConnectionState.JOINED:
            self.send(messages.Bye())
            self.socket.linger = _BYE_LINGER_MS
        self._disconnect()

    def diagnose(self) -> str:
        """Return a sentence that says why the pool is not serving.

        ZeroMQ hides the system's reason for a failed connection, so this tries a plain TCP one.
        """
        try:
            socket.create_connection(addresses.host_and_port(self.target.address), 1).close()
        except OSError as error:
            return f"cannot reach {self}: {error.strerror or error}"
        if self.has_joined or self.refused:
            return f"{self} {self.trouble or 'does not answer'}"
        return f"something listens at {self.target.name}, but it does not answer as a pool does"

    def _connect(self) -> None:
        """Open a new socket, and start the handshake by sending Hello."""
        descriptors.require(_DESCRIPTORS, f"connect to {self}")
        # Each I/O thread keeps the memory of its longest queue, so the threads share one limit.
        threads = int(self._context.get(zmq.IO_THREADS))
        self.socket = sockets.open_socket(self._context, zmq.DEALER, peers=threads)
        self.socket.affinity = 1 << self.io_thread
        self.socket.ipv6 = addresses.is_ipv6(self.target.address)
        self.socket.maxmsgsize = sockets.LARGEST_REPLY
        self.socket.reconnect_ivl_max = _LONGEST_RECONNECT_MS
        secure_client(self.socket, self.target.key.secret, self._encrypt)
        self.events = self.socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH,
            f"inproc://monitor-{secrets.token_hex(8)}",
        )
        self.state = ConnectionState.AWAITING_CHALLENGE
        self._silent_ticks = 0
        self._nonce = secrets.token_bytes(NONCE_SIZE)
        # A failed handshake takes the socket's only pipe away, and a send would then block.
        self.socket.sndtimeo = 0
        self.socket.connect(self.target.address)
        self._send_frame(wrap_unsigned(messages.Hello(PROTOCOL_VERSION, self._nonce)))

    def _receive_in_handshake(self) -> bytes:
        """Read an envelope, and learn from it which file descriptor the connection uses."""
        frame = self.socket.recv(copy=False)
        with suppress(zmq.ZMQError):
            _close_in_forks(self, int(frame.get(zmq.SRCFD)))
        return frame.bytes

    def _send_frame(self, frame: bytes) -> None:
        try:  # noqa: SIM105 - suppress() costs too much on this path
            self.socket.send(frame)
        except zmq.Again:
            pass  # The handshake has failed, and `events` will report that.

    def _disconnect(self) -> None:
        if self.state is not ConnectionState.DOWN:
            self.state, self._silent_ticks = ConnectionState.DOWN, 0
            self.socket.disable_monitor()
            self.events.close(linger=0)
            self.socket.close()

    def _check_encryption(self) -> None:
        """After ZeroMQ's handshake has failed, raise an error if encryption explains that.

        If the pool encrypts, the trainer tries again with encryption without being asked to. That
        is safe, because only a pool that holds the key can complete the encrypted handshake.
        """
        try:
            mechanism = peek_mechanism(self.target.address)
        except OSError:
            mechanism = ""
        failed = mechanism == "CURVE" and self._encrypt
        self._failed_curve_handshakes = self._failed_curve_handshakes + 1 if failed else 0
        if self._failed_curve_handshakes > 1:  # One failure may just be a pool's restart.
            raise self._wrong_key()
        if mechanism == "PLAIN" and self._must_encrypt:
            raise Refusal("does not encrypt. Start it with --encrypt.")
        if mechanism == "CURVE" and not zmq.has("curve"):
            raise Refusal("encrypts, and this libzmq was built without CURVE.")
        if mechanism == "CURVE" or (mechanism == "PLAIN" and self._encrypt):
            self._encrypt = mechanism == "CURVE"
            raise _TryAgain

    def _answer_unsigned(self, message: Message) -> None:
        """Answer a Challenge with Join, or raise the error that any other message means."""
        match message, self.state:
            case messages.Challenge(nonce), ConnectionState.AWAITING_CHALLENGE:
                self._session = Session(self.target.key.secret, self._nonce + nonce, "connect")
                self.state = ConnectionState.AWAITING_WELCOME
                self.send(messages.Join(f"trainer {os.getpid()} on {socket.gethostname()}"))
            case messages.Refused("key"), ConnectionState.AWAITING_WELCOME:
                raise self._wrong_key()
            case messages.Refused("version", version), ConnectionState.AWAITING_CHALLENGE:
                older = "the pool" if version < PROTOCOL_VERSION else "this trainer"
                raise Refusal(
                    f"speaks protocol version {version}, and this trainer {PROTOCOL_VERSION}. "
                    f"Upgrade zmqloader on {older}, so that both run the same release."
                )
            case _:
                raise ConnectionLost("ended the session")

    def _join(self, envelope: bytes) -> messages.Welcome:
        """Check the pool's Welcome, whose signature proves that the pool holds the key."""
        try:
            welcome = self._session.verify(envelope)
        except ProtocolError as error:
            raise Refusal(f"failed to prove that it holds the key: {error}") from None
        if not isinstance(welcome, messages.Welcome):
            raise ProtocolError(f"a {type(welcome).__name__} message came out of turn")
        self._check_address(welcome.address)
        self._check_welcome(welcome)
        self.state, self._failed_curve_handshakes = ConnectionState.JOINED, 0
        self.has_joined, self.trouble, self.refused = True, None, False
        return welcome

    def _check_address(self, own_address: str) -> None:
        """Refuse a listed pool that does not have the listed address, as a relay may be between.

        An address that the user gave is not checked, because it may be that of a tunnel. Nor is
        that of an encrypted connection, which a relay cannot read.
        """
        listed = self.target.listed_as
        if listed and not self._encrypt and own_address not in {*listed, self.target.address}:
            raise Refusal(
                f"says that its address is {own_address}, so someone may be relaying the "
                "connection in order to read it. If you trust the address that was listed, give "
                "it in pools= directly, or start the pool with --encrypt."
            )

    def _check_welcome(self, welcome: messages.Welcome) -> None:
        """Do nothing. A subclass raises an error here if it cannot use the pool."""

    def _wrong_key(self) -> Refusal:
        return Refusal(
            f"refused the key {self.target.key.origin}. Both sides need the same key: copy the "
            "pool's key file here, and name it in key_file=, --key-file or ZMQLOADER_KEY_FILE."
        )


def _close_in_forks(connection: object, descriptor: int) -> None:
    """Have every process that is forked from now on close the connection's descriptor.

    Otherwise a child would keep the connection open after this process has closed it or died.
    """
    with suppress(OSError):
        _descriptors[connection] = descriptor, os.fstat(descriptor).st_ino


def _close_inherited() -> None:
    """Close the connections' descriptors. This runs in a child process just after a fork."""
    for descriptor, inode in list(_descriptors.values()):
        with suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                os.close(descriptor)
    _descriptors.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
