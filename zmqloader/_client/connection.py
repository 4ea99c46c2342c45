"""A connection to one pool. It proves the key, and notices when the pool is gone."""

import enum
import os
import secrets
import socket
import weakref
from contextlib import suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from zmqloader._client.discovery import Target
from zmqloader._wire import addresses, messages, sockets
from zmqloader._wire.messages import PROTOCOL_VERSION, Message, ProtocolError
from zmqloader._wire.session import (
    NONCE_SIZE,
    Session,
    is_unsigned,
    unwrap_unsigned,
    wrap_unsigned,
)
from zmqloader._wire.zmq_auth import peek_mechanism, require_curve, secure_client

# Counted in ticks and not by the clock, so that a suspended trainer does not blame its pools.
SILENT_TICKS = 30
_REFUSED_TICKS = 10  # between tries at a pool that has refused us
_BYE_LINGER_MS = 200
_LONGEST_RECONNECT_MS = 1000
# For each connection, its descriptor and that socket's inode. libzmq may close it at any time.
_descriptors: weakref.WeakKeyDictionary[object, tuple[int, int]] = weakref.WeakKeyDictionary()


class ConnectionLost(Exception):
    """The connection is of no more use. The message completes "the pool at ADDRESS ..."."""


class Refusal(ConnectionLost):
    """A mistake in the set-up, which waiting will not mend."""


class _TryAgain(ConnectionLost):
    pass


class ConnectionState(enum.Enum):
    DOWN = enum.auto()  # until a later tick
    AWAITING_CHALLENGE = enum.auto()
    AWAITING_WELCOME = enum.auto()
    JOINED = enum.auto()


class Connection:
    """Unless it is DOWN, poll `socket` and `events`. Give `drop` the errors that it raises."""

    def __init__(self, context: sockets.Context, target: Target, must_encrypt: bool) -> None:
        if must_encrypt:
            require_curve()
        self.target = target
        self.has_joined = False  # ever
        self.trouble: str | None = None  # why the last connection ended, until another is made
        self.refused = False
        self._context = context
        self._must_encrypt = self._encrypt = must_encrypt
        self._failed_curve_handshakes = 0
        self._connect()

    def __str__(self) -> str:
        return f"the pool at {self.target.name}"

    def send(self, message: Message) -> None:
        self._send_frame(self._session.sign(message))

    def receive(self) -> Message | None:
        """Read one message. After a Chunk, the caller must read the raw frame from `socket`."""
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
        if not isinstance(message, messages.Chunk):
            sockets.skip_rest(self.socket)
        return message

    def read_event(self) -> None:
        """Every event that we watch for ends the connection."""
        if recv_monitor_message(self.events)["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise self._wrong_key()
        if self.state is ConnectionState.AWAITING_CHALLENGE:
            self._check_encryption()
        raise ConnectionLost("closed the connection")

    def tick(self) -> None:
        """Call about once in PING_SECONDS."""
        self._silent_ticks += 1
        if self.state is ConnectionState.DOWN:
            if not self.refused or self._silent_ticks >= _REFUSED_TICKS:
                self._connect()
        elif self._silent_ticks > SILENT_TICKS:
            raise ConnectionLost("does not answer")

    def drop(self, error: ConnectionLost | ProtocolError) -> None:
        """ZeroMQ would reconnect silently, having lost messages. Start afresh instead."""
        self._disconnect()
        if isinstance(error, _TryAgain):
            self._connect()
        else:
            self.refused = isinstance(error, Refusal)
            self.trouble = "broke the protocol: " * isinstance(error, ProtocolError) + str(error)

    def close(self) -> None:
        if self.state is ConnectionState.JOINED:
            self.send(messages.Bye())
            self.socket.linger = _BYE_LINGER_MS
        self._disconnect()

    def diagnose(self) -> str:
        """Say why the pool is not serving. ZeroMQ hides the system's reason, so ask again."""
        try:
            socket.create_connection(addresses.host_and_port(self.target.address), 1).close()
        except OSError as error:
            return f"cannot reach {self}: {error.strerror or error}"
        if self.has_joined or self.refused:
            return f"{self} {self.trouble or 'does not answer'}"
        return f"something listens at {self.target.name}, but it does not answer as a pool does"

    def _connect(self) -> None:
        self.socket = sockets.open_socket(self._context, zmq.DEALER)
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
        frame = self.socket.recv(copy=False)
        with suppress(zmq.ZMQError):
            _close_in_forks(self, int(frame.get(zmq.SRCFD)))
        return frame.bytes

    def _send_frame(self, frame: bytes) -> None:
        try:  # noqa: SIM105 - suppress() costs too much on this path
            self.socket.send(frame)
        except zmq.Again:
            pass  # `events` says why

    def _disconnect(self) -> None:
        if self.state is not ConnectionState.DOWN:
            self.state, self._silent_ticks = ConnectionState.DOWN, 0
            self.socket.disable_monitor()
            self.events.close(linger=0)
            self.socket.close()

    def _check_encryption(self) -> None:
        """We follow a pool that encrypts, as only a holder of the key can make use of that."""
        try:
            mechanism = peek_mechanism(self.target.address)
        except OSError:
            mechanism = ""
        failed = mechanism == "CURVE" and self._encrypt
        self._failed_curve_handshakes = self._failed_curve_handshakes + 1 if failed else 0
        if self._failed_curve_handshakes > 1:  # once may be a pool that has just been restarted
            raise self._wrong_key()
        if mechanism == "PLAIN" and self._must_encrypt:
            raise Refusal("does not encrypt. Start it with --encrypt.")
        if mechanism == "CURVE" and not zmq.has("curve"):
            raise Refusal("encrypts, and this libzmq was built without CURVE.")
        if mechanism == "CURVE" or (mechanism == "PLAIN" and self._encrypt):
            self._encrypt = mechanism == "CURVE"
            raise _TryAgain

    def _answer_unsigned(self, message: Message) -> None:
        match message, self.state:
            case messages.Challenge(nonce), ConnectionState.AWAITING_CHALLENGE:
                self._session = Session(self.target.key.secret, self._nonce + nonce, "connect")
                self.state = ConnectionState.AWAITING_WELCOME
                self.send(messages.Join(f"trainer {os.getpid()} on {socket.gethostname()}"))
            case messages.Refused("key"), ConnectionState.AWAITING_WELCOME:
                raise self._wrong_key()
            case messages.Refused("version", version), ConnectionState.AWAITING_CHALLENGE:
                raise Refusal(
                    f"speaks protocol version {version}, and this trainer {PROTOCOL_VERSION}. "
                    "Install the same zmqloader on both."
                )
            case _:
                raise ConnectionLost("ended the session")

    def _join(self, envelope: bytes) -> messages.Welcome:
        try:
            welcome = self._session.verify(envelope)
        except ProtocolError as error:
            raise Refusal(f"failed to prove that it holds the key: {error}") from None
        if not isinstance(welcome, messages.Welcome):
            raise ProtocolError(f"a {type(welcome).__name__} message came out of turn")
        self._check_welcome(welcome)
        self.state, self._failed_curve_handshakes = ConnectionState.JOINED, 0
        self.has_joined, self.trouble, self.refused = True, None, False
        return welcome

    def _check_welcome(self, welcome: messages.Welcome) -> None:
        """A subclass may refuse the pool here."""

    def _wrong_key(self) -> Refusal:
        return Refusal(
            f"refused the key {self.target.key.origin}. Both sides need the same key: copy the "
            "pool's key file here, and name it in key_file=, --key-file or ZMQLOADER_KEY_FILE."
        )


def _close_in_forks(connection: object, descriptor: int) -> None:
    """Close the socket in forked children, which would keep it open after we close it or die."""
    with suppress(OSError):
        _descriptors[connection] = descriptor, os.fstat(descriptor).st_ino


def _close_inherited() -> None:
    for descriptor, inode in list(_descriptors.values()):
        with suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                os.close(descriptor)
    _descriptors.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
