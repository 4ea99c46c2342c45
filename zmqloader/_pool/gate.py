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


class Admitted(NamedTuple):
    session: Session
    name: str


def refusal(reason: str) -> bytes:
    return wrap_unsigned(Refused(reason, PROTOCOL_VERSION))


class Gate:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._challenged: dict[bytes, Session] = {}

    def handle(self, peer: bytes, envelope: bytes) -> Admitted | bytes:
        """Take a message from a stranger. Admit it, or return the envelope to answer with."""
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
                logger.warning("refused a trainer that holds another key")
                return refusal("key")
        return refusal("session")

    def _challenge(self, peer: bytes, hello: Hello) -> bytes:
        if hello.version != PROTOCOL_VERSION:
            logger.warning("refused a trainer that speaks protocol version %d", hello.version)
            return refusal("version")
        if len(self._challenged) >= _MOST_HANDSHAKES:
            del self._challenged[next(iter(self._challenged))]
        nonce = secrets.token_bytes(NONCE_SIZE)
        self._challenged[peer] = Session(self._secret, hello.nonce + nonce, "bind")
        return wrap_unsigned(Challenge(nonce))
