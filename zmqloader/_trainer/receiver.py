"""Gathers each batch's chunks into its buffers."""

from dataclasses import dataclass

import torch

from zmqloader._trainer.memory import Buffer, Memory
from zmqloader._wire import sockets
from zmqloader._wire.messages import Chunk, ProtocolError, Result


@dataclass(slots=True)
class Arrival:
    description: bytes
    buffers: list[Buffer]
    views: list[memoryview]
    missing: int  # bytes


class Receiver:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._partial: dict[int, Arrival] = {}  # by ticket

    def begin(self, result: Result) -> Arrival | None:
        """Return the batch if it is complete already."""
        buffers = [self.memory.allocate(size) for size in result.sizes]
        views = [(b.numpy() if isinstance(b, torch.Tensor) else b).data for b in buffers]
        arrival = Arrival(result.description, buffers, views, sum(result.sizes))
        if not buffers:
            return arrival
        self._partial[result.ticket] = arrival
        return None

    def fill(self, chunk: Chunk, socket: sockets.Socket) -> Arrival | None:
        """Read the chunk's raw frame from `socket`. Return the batch if that completes it."""
        arrival = self._partial.get(chunk.ticket)
        if arrival is None:  # of an abandoned epoch
            sockets.skip_rest(socket)
            return None
        target = arrival.views[chunk.buffer][chunk.offset : chunk.offset + chunk.size]
        # recv_into cuts a long frame short without a word, but returns its full length.
        if (
            not sockets.has_more(socket)
            or not socket.recv_into(target) == len(target) == chunk.size
        ):
            raise ProtocolError("a chunk is not of its stated size")
        arrival.missing -= chunk.size
        return self._partial.pop(chunk.ticket) if arrival.missing == 0 else None

    def forget(self, ticket: int) -> None:
        self._partial.pop(ticket, None)

    def reset(self) -> None:
        self._partial.clear()
