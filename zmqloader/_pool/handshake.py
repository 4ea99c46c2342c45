"""The pool's side of the handshake. Only messages that prove the key get past it."""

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
from zmqloader._wire.session import (
    NONCE_SIZE,
    Session,
    is_unsigned,
    unwrap_unsigned,
    wrap_unsigned,
)

logger = logging.getLogger("zmqloader")

_MOST_HANDSHAKES = 4096
_MOST_UNPROVEN_MESSAGES = 16  # to one stranger, which may never read them


class Admitted(NamedTuple):
    session: Session
    name: str


def refusal(reason: str) -> bytes:
    return wrap_unsigned(Refused(reason, PROTOCOL_VERSION))


class Handshake:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._challenged: dict[bytes, Session] = {}
        self._message_counts: dict[bytes, int] = {}  # by stranger
        self._has_warned = False

    def handle(self, peer: bytes, envelope: bytes) -> Admitted | bytes | None:
        """Take a message from a stranger. Admit it, or return any envelope to answer with."""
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
        """Once a tick at most, so that strangers cannot fill the log."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(text)

    def tick(self) -> None:
        self._has_warned = False

    def _challenge(self, peer: bytes, hello: Hello) -> bytes:
        if hello.version != PROTOCOL_VERSION:
            self.warn(f"refused a trainer that speaks protocol version {hello.version}")
            return refusal("version")
        if len(self._challenged) >= _MOST_HANDSHAKES:
            del self._challenged[next(iter(self._challenged))]
        nonce = secrets.token_bytes(NONCE_SIZE)
        self._challenged[peer] = Session(self._secret, hello.nonce + nonce, "bind")
        return wrap_unsigned(Challenge(nonce))
