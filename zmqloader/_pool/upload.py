"""This module fetches the parts that a pool lacks from a trainer, and checks them."""

from collections import deque
from collections.abc import Iterator

from zmqloader._pool.job_processes import Piece
from zmqloader._ship.parts import DIGEST_SIZE, PIECE_SIZE, Part, new_hash
from zmqloader._wire.messages import JobPart, Need

# This many pieces may be on their way from the trainer to the program process. It bounds the memory
# that an upload takes in the trainer and in the server.
_WINDOW = 4


class PartChanged(Exception):
    """The bytes that a trainer has sent are not those from which it made the part's key."""


class Upload:
    """The transfer of some parts from the trainer `peer`, piece by piece."""

    def __init__(self, peer: bytes, parts: list[Part]) -> None:
        self.peer = peer
        self.size = sum(part.size for part in parts)
        self.silent_ticks = 0  # for how long a piece has been awaited
        self._unasked = deque(
            (part, offset) for part in parts for offset in range(0, part.size, PIECE_SIZE)
        )
        self._asked: deque[tuple[Part, int]] = deque()
        self._hash = new_hash()

    @property
    def is_over(self) -> bool:
        return not (self._unasked or self._asked)

    def tick(self) -> None:
        self.silent_ticks += bool(self._asked)

    def requests(self, unstored: int) -> Iterator[Need]:
        """Yield the messages to send now. `unstored` pieces have yet to reach their place."""
        while self._unasked and len(self._asked) + unstored < _WINDOW:
            part, offset = self._unasked.popleft()
            self._asked.append((part, offset))
            yield Need(part.key, offset, min(PIECE_SIZE, part.size - offset))

    def accept(self, message: JobPart) -> Piece | None:
        """Return the piece to store, or None if the message answers an earlier upload."""
        if not self._asked or (self._asked[0][0].key, self._asked[0][1]) != message[:2]:
            return None
        part, offset = self._asked.popleft()
        self.silent_ticks = 0
        self._hash.update(message.data)
        if len(message.data) != min(PIECE_SIZE, part.size - offset):
            raise PartChanged
        if offset + len(message.data) == part.size:
            if self._hash.digest() != part.key[:DIGEST_SIZE]:
                raise PartChanged
            self._hash.reset()
        return Piece(part, offset, message.data)
