"""ZeroMQ sockets with the options that the protocol relies on."""

from typing import Any, TypeAlias

import numpy as np
import zmq
import zmq.utils.garbage  # or each forked worker would import it for its first chunk

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[Socket]"

# Plain ints: arithmetic on pyzmq's enums costs more than a small send.
MORE = int(zmq.SNDMORE)
POLLIN = int(zmq.POLLIN)
_RCVMORE = int(zmq.RCVMORE)

CHUNK_SIZE = 2 << 20  # small enough to stay in cache; each costs the trainer a turn at the GIL
LARGEST_REQUEST = 32 << 20  # a pool disconnects a peer that sends a larger frame
LARGEST_REPLY = 1 << 30  # and a trainer such a pool. Large arrays do not count: they go in chunks
_BACKLOG = 16  # messages that may wait in one socket
_LARGEST_COPIED = 512 << 10  # copying less is quicker than the thread that zero-copy has to wake


def new_context() -> Context:
    # libzmq mallocs every chunk. Once glibc has freed a block of almost 32 MiB, it keeps up to
    # twice that for reuse, instead of handing pages back and faulting them in for the next chunk.
    np.empty(31 << 20, np.uint8)
    return zmq.Context()


def open_socket(context: Context, kind: int, peers: int = 1) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    # Credit bounds what is sent. At a high-water mark a ROUTER would drop messages instead.
    socket.sndhwm = 0
    # This mark only pauses reading, so that chunks wait in the sender's buffer and not in a copy.
    socket.rcvhwm = max(2, _BACKLOG // peers)
    if kind == zmq.ROUTER:
        socket.router_mandatory = True
    return socket


def send_to(router: Socket, peer: bytes, envelope: bytes, chunk: Any = None) -> bool:
    """Return False if the peer has disconnected."""
    try:
        router.send(peer, MORE)
    except zmq.ZMQError as error:
        if error.errno != zmq.EHOSTUNREACH:
            raise
        return False
    send(router, envelope, chunk)
    return True


def send(socket: Socket, envelope: bytes, chunk: Any = None) -> None:
    """ZeroMQ may read `chunk` after this returns, and holds a reference to it until it is done."""
    if chunk is None:
        socket.send(envelope)
    else:
        socket.send(envelope, MORE)
        socket.send(chunk, copy=len(chunk) <= _LARGEST_COPIED and not isinstance(chunk, zmq.Frame))


def has_more(socket: Socket) -> bool:
    return bool(socket.get(_RCVMORE))


def skip_rest(socket: Socket) -> None:
    """Drop the unread frames of the current message."""
    while has_more(socket):
        socket.recv(copy=False)
