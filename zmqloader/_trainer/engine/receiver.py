"""Gathers each batch's chunks into its buffers."""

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
    buffers: list[Buffer]
    unfilled: list[memoryview]  # of each buffer
    missing: int  # bytes
    result: Result
    timing: BatchTiming = _UNKNOWN  # until it is complete


class Receiver:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._partial: dict[int, IncomingBatch] = {}  # by ticket

    def begin(self, result: Result) -> IncomingBatch | None:
        """Return the batch if it is complete already."""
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
        if incoming is None:  # of an abandoned epoch
            sockets.skip_rest(socket)
            return None
        if not 0 <= chunk.buffer < len(incoming.buffers):
            raise ProtocolError("a chunk is for a buffer that its batch lacks")
        unfilled = incoming.unfilled[chunk.buffer]
        if chunk.offset != len(incoming.buffers[chunk.buffer]) - len(unfilled) or chunk.size < 1:
            raise ProtocolError("a chunk is out of place")
        target, incoming.unfilled[chunk.buffer] = unfilled[: chunk.size], unfilled[chunk.size :]
        # recv_into cuts a long frame short without a word, but returns its full length.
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
