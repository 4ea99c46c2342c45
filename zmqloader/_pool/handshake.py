"""This module is the pool's side of the handshake, in which a peer proves that it holds the key.

The peer sends Hello, the pool answers with Challenge, and the peer sends a signed Join. Until then
the pool acts on no other message from it.
"""

import logging
import secrets
from typing import NamedTuple

from zmqloader._wire.messages import (
    PROTOCOL_VERSION,
    Challenge,
    Hello,
    Join,
    ProtocolError,
    Refused,
)
from zmqloader._wire.signing import (
    NONCE_SIZE,
    Session,
    is_unsigned,
    unwrap_unsigned,
    wrap_unsigned,
)

logger = logging.getLogger("zmqloader")

_MOST_HANDSHAKES = 4096
# One peer gets only this many answers, which would pile up in memory if it never read them.
_MOST_UNPROVEN_MESSAGES = 16


class Admitted(NamedTuple):
    """A trainer that has proved that it holds the key, with the name that it gave."""

    session: Session
    name: str


def refusal(reason: str) -> bytes:
    """Return the envelope of a Refused message."""
    return wrap_unsigned(Refused(reason, PROTOCOL_VERSION))


class Handshake:
    """Runs the handshakes with all the peers that are not admitted yet, in bounded memory."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._challenged: dict[bytes, Session] = {}  # the peers whose Join is awaited
        self._message_counts: dict[bytes, int] = {}  # by peer, least recently heard first
        self._has_warned = False

    def handle(self, peer: bytes, envelope: bytes) -> Admitted | bytes | None:
        """Take one envelope from a peer that is not admitted yet.

        Return Admitted if it completes the handshake. Otherwise return the envelope to answer with,
        or None if the peer has sent too many and is ignored.
        """
        count = self._message_counts[peer] = self._message_counts.pop(peer, 0) + 1
        if len(self._message_counts) > _MOST_HANDSHAKES:
            del self._message_counts[next(iter(self._message_counts))]
        if count > _MOST_UNPROVEN_MESSAGES:
            return None
        session = self._challenged.pop(peer, None)
        try:
            if is_unsigned(envelope):
                message = unwrap_unsigned(envelope)
                if isinstance(message, Hello):
                    return self._challenge(peer, message)
            elif session and isinstance(join := session.verify(envelope), Join):
                return Admitted(session, join.name)
        except ProtocolError:
            if session:
                self.warn("refused a trainer that holds another key")
                return refusal("key")
        return refusal("session")

    def warn(self, text: str) -> None:
        """Log at most one warning in each tick, so that refused peers cannot fill the log."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(text)

    def tick(self) -> None:
        self._has_warned = False

    def _challenge(self, peer: bytes, hello: Hello) -> bytes:
        """Return the answer to a Hello: a Challenge, or a refusal if the versions differ."""
        if hello.version != PROTOCOL_VERSION:
            older = "the trainer" if hello.version < PROTOCOL_VERSION else "this pool"
            self.warn(
                f"refused a trainer that speaks protocol version {hello.version}, because this "
                f"pool speaks {PROTOCOL_VERSION}. Upgrade zmqloader on {older}."
            )
            return refusal("version")
        if len(self._challenged) >= _MOST_HANDSHAKES:
            del self._challenged[next(iter(self._challenged))]
        nonce = secrets.token_bytes(NONCE_SIZE)
        self._challenged[peer] = Session(self._secret, hello.nonce + nonce, "bind")
        return wrap_unsigned(Challenge(nonce))
