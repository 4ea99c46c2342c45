"""This module signs messages, and checks the signatures of those that arrive.

A message travels in an envelope: one byte that says whether it is signed, the signature if it is,
and the packed message.

Each direction of a connection has its own signing key, which is derived from the shared secret and
from nonces that are new for every connection. A signature also covers the number of messages that
were sent before it. A message therefore cannot be replayed, reordered, sent back to its sender, or
moved to another connection.
"""

import hashlib
import hmac
from typing import Literal

from zmqloader._wire import messages
from zmqloader._wire.messages import Message, ProtocolError, Unsigned

NONCE_SIZE = 32
_UNSIGNED = b"\x00"
_SIGNED = b"\x01"
_BODY_START = 1 + 32
_LONGEST_UNSIGNED = 256


class BadSignature(ProtocolError):
    """A message was altered, came out of order, or was signed with another key."""


class Session:
    """One end of a connection, which signs what it sends and verifies what it receives.

    Both ends need the same `secret` and `nonces`. `side` says whether this end's socket connects or
    binds. Envelopes must be sent in the order in which they were signed.
    """

    def __init__(self, secret: bytes, nonces: bytes, side: Literal["connect", "bind"]) -> None:
        peer = "bind" if side == "connect" else "connect"
        self._outgoing = _Direction(secret, side, nonces)
        self._incoming = _Direction(secret, peer, nonces)

    def sign(self, message: Message) -> bytes:
        """Return the envelope to send for `message`."""
        body = messages.pack(message)
        signature = self._outgoing.signature(body)
        self._outgoing.count += 1
        return b"".join((_SIGNED, signature, body))

    def verify(self, envelope: bytes) -> Message:
        """Return the message in `envelope`. Nothing is unpacked unless the signature is right."""
        body = memoryview(envelope)[_BODY_START:]
        if not hmac.compare_digest(
            envelope[:_BODY_START], _SIGNED + self._incoming.signature(body)
        ):
            raise BadSignature("a message has a wrong signature")
        self._incoming.count += 1
        return messages.unpack(body)


class _Direction:
    """The signing key and the count of messages for one direction of a connection."""

    def __init__(self, secret: bytes, sender: str, nonces: bytes) -> None:
        self._key = hmac.digest(secret, f"zmqloader {sender} ".encode() + nonces, hashlib.sha256)
        self.count = 0

    def signature(self, body: bytes | memoryview) -> bytes:
        return hmac.digest(self._key, self.count.to_bytes(8, "big") + body, "sha256")


def is_unsigned(envelope: bytes) -> bool:
    return envelope[:1] == _UNSIGNED


def wrap_unsigned(message: Unsigned) -> bytes:
    """Return the envelope for a handshake message, which is sent without a session."""
    return _UNSIGNED + messages.pack(message)


def unwrap_unsigned(envelope: bytes) -> Unsigned:
    """Return the message in an unsigned envelope, if it is one that may travel unsigned."""
    if len(envelope) > _LONGEST_UNSIGNED:
        raise ProtocolError("an unsigned message is too long")
    message = messages.unpack(envelope[1:])
    if not isinstance(message, Unsigned):
        raise ProtocolError(f"a {type(message).__name__} message came without a signature")
    return message
