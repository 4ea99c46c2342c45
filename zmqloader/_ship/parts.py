"""This module describes a pickled job as a list of parts, each of which is known by its content.

A pool asks only for the parts that it lacks. So a large array is sent once, however many ranks and
epochs use it, and whatever else in the dataset changes.
"""

from typing import NamedTuple

import msgpack
import xxhash

from zmqloader._wire.messages import ProtocolError

DIGEST_SIZE = 16
PIECE_SIZE = 4 << 20  # A part is sent in pieces of at most this size.
new_hash = xxhash.xxh3_128


class Part(NamedTuple):
    """A run of a job's bytes."""

    # The digest of its bytes, and then a count of the job's earlier parts with the same bytes. Two
    # arrays that happen to be equal must not become one array in a worker.
    key: bytes
    size: int


class Outline(NamedTuple):
    """All the parts of one job. Two jobs are the same if their outlines are equal."""

    program: Part  # a pickled Program
    places: Part  # for each array in turn: its part's position in `arrays`, its offset and its size
    pickle: tuple[Part, ...]  # the job's pickle, without its arrays
    arrays: tuple[Part, ...]  # each holds one large array, or several small ones

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.program, self.places, *self.pickle, *self.arrays

    def pack(self) -> bytes:
        packed: bytes = msgpack.packb(self)
        return packed

    @classmethod
    def unpack(cls, data: bytes) -> "Outline":
        """Undo `pack`, or raise ProtocolError."""
        try:
            program, places, *lists = msgpack.unpackb(data)
            outline = cls(
                Part(*program), Part(*places), *(tuple(map(Part._make, x)) for x in lists)
            )
        except (ValueError, TypeError, msgpack.UnpackException):
            raise ProtocolError("a job's outline is malformed") from None
        if not all(type(key) is bytes and type(n) is int and n > 0 for key, n in outline.parts):
            raise ProtocolError("a job's outline has a malformed part")
        return outline
