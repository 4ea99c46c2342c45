"""Reads the chunks of each batch from a socket straight into that batch's buffers."""

from dataclasses import dataclass

import torch

from zmqloader._base.errors import ZmqLoaderError
from zmqloader._trainer.batch import BatchTiming
from zmqloader._trainer.engine.memory import Buffer, Memory
from zmqloader._wire import sockets
from zmqloader._wire.messages import Chunk, ProtocolError, Result

LARGEST_BATCH = 64 << 30
_UNKNOWN = BatchTiming()


@dataclass(slots=True)
class IncomingBatch:
    """The buffers of a batch that is being received, or that has been but is not yet decoded."""

    buffers: list[Buffer]
    unfilled: list[memoryview]  # the part of each buffer that is still to be received
    missing: int  # how many bytes are still to be received
    result: Result
    timing: BatchTiming = _UNKNOWN  # set once the batch is complete


class Receiver:
    """Keeps the batches that have partly arrived, and checks each chunk against its batch."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._partial: dict[int, IncomingBatch] = {}  # by ticket

    def begin(self, result: Result) -> IncomingBatch | None:
        """Allocate the buffers that `result` announces. Return the batch if it needs none."""
        if result.sizes:
            _check_sizes(result.sizes)
        try:
            buffers = [self.memory.allocate(size) for size in result.sizes]
        except (MemoryError, OSError) as error:
            raise ZmqLoaderError(
                f"there is no memory for a batch of {sum(result.sizes):,} bytes: {error}"
            ) from None
        views = [(b.numpy() if isinstance(b, torch.Tensor) else b).data for b in buffers]
        incoming = IncomingBatch(buffers, views, sum(result.sizes), result)
        if not buffers:
            return incoming
        self._partial[result.ticket] = incoming
        return None

    def fill(self, chunk: Chunk, socket: sockets.Socket) -> IncomingBatch | None:
        """Read the chunk's raw frame from `socket`. Return the batch if that completes it."""
        incoming = self._partial.get(chunk.ticket)
        if incoming is None:  # the attempt was withdrawn, or its epoch was abandoned
            sockets.skip_rest(socket)
            return None
        if not 0 <= chunk.buffer < len(incoming.buffers):
            raise ProtocolError("a chunk is for a buffer that its batch lacks")
        unfilled = incoming.unfilled[chunk.buffer]
        if chunk.offset != len(incoming.buffers[chunk.buffer]) - len(unfilled) or chunk.size < 1:
            raise ProtocolError("a chunk is out of place")
        target, incoming.unfilled[chunk.buffer] = unfilled[: chunk.size], unfilled[chunk.size :]
        # A frame that is too long is silently cut short, but recv_into returns its full length.
        if (
            not sockets.has_more(socket)
            or not socket.recv_into(target) == len(target) == chunk.size
        ):
            raise ProtocolError("a chunk is not of its stated size")
        incoming.missing -= chunk.size
        return self._partial.pop(chunk.ticket) if incoming.missing == 0 else None

    def forget(self, ticket: int) -> None:
        self._partial.pop(ticket, None)

    def reset(self) -> None:
        self._partial.clear()


def _check_sizes(sizes: list[int]) -> None:
    if any(type(size) is not int or size < 1 for size in sizes):
        raise ProtocolError("a batch's sizes are not positive integers")
    if sum(sizes) > LARGEST_BATCH:
        raise ProtocolError(f"a batch is over the limit of {LARGEST_BATCH >> 30} GiB")
