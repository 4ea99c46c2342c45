"""This module opens ZeroMQ sockets with the options that the protocol needs, and sends on them."""

from typing import Any, TypeAlias

import numpy as np
import zmq
import zmq.utils.garbage  # Otherwise each forked worker imports it when it sends its first chunk.

from zmqloader._base import descriptors

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[Socket]"

# These are plain ints, because arithmetic on pyzmq's enums costs more than a small send.
MORE = int(zmq.SNDMORE)
POLLIN = int(zmq.POLLIN)
_RCVMORE = int(zmq.RCVMORE)

# A chunk is small enough to stay in the CPU's cache. Smaller ones would be slower, because the
# trainer has to take the GIL once for each chunk.
CHUNK_SIZE = 2 << 20
# A pool disconnects a trainer that sends a larger frame.
LARGEST_REQUEST = 32 << 20
# A trainer disconnects a pool that sends a larger frame. Large arrays go in chunks of their own.
LARGEST_REPLY = 1 << 30
# This many received messages may wait in one socket.
_BACKLOG = 16
# Up to this size, copying a frame is quicker than a zero-copy send, which has to wake a thread.
_LARGEST_COPIED = 512 << 10
# The first zero-copy send starts that thread, which aborts the process without these descriptors.
_ZERO_COPY_DESCRIPTORS = 10


def new_context() -> Context:
    """Return a ZeroMQ context, after making glibc reuse the memory of received chunks."""
    # libzmq mallocs every chunk. Once glibc has freed a block of almost 32 MiB, it keeps up to
    # twice that for reuse, instead of handing pages back and faulting them in for the next chunk.
    np.empty(31 << 20, np.uint8)
    return zmq.Context()


def open_socket(context: Context, kind: int, peers: int = 1) -> Socket:
    """Open a socket that never drops a message. `peers` is how many will send to it."""
    socket = context.socket(kind)
    socket.linger = 0
    # Sending has no limit here, because a ROUTER drops messages when it reaches one. The trainer's
    # window already bounds what is sent.
    socket.sndhwm = 0
    # This limit only pauses reading, so that chunks wait in the sender's buffer and not in a copy.
    socket.rcvhwm = max(2, _BACKLOG // peers)
    if kind == zmq.ROUTER:
        socket.router_mandatory = True
    return socket


def send_to(router: Socket, peer: bytes, envelope: bytes, chunk: Any = None) -> bool:
    """Send to one peer of a ROUTER socket. Return False if that peer has disconnected."""
    try:
        router.send(peer, MORE)
    except zmq.ZMQError as error:
        if error.errno != zmq.EHOSTUNREACH:
            raise
        return False
    send(router, envelope, chunk)
    return True


def send(socket: Socket, envelope: bytes, chunk: Any = None) -> None:
    """Send an envelope, followed by `chunk` as a raw frame if there is one.

    ZeroMQ may read `chunk` after this returns, and holds a reference to it until it is done.
    """
    if chunk is None:
        socket.send(envelope)
    else:
        socket.send(envelope, MORE)
        socket.send(chunk, copy=not isinstance(chunk, zmq.Frame) and _should_copy(len(chunk)))


def _should_copy(size: int) -> bool:
    return size <= _LARGEST_COPIED or not (
        zmq.utils.garbage.gc.is_alive() or descriptors.can_open(_ZERO_COPY_DESCRIPTORS)
    )


def has_more(socket: Socket) -> bool:
    """Return True if the message that is being read has another frame."""
    return bool(socket.get(_RCVMORE))


def skip_rest(socket: Socket) -> None:
    """Drop the unread frames of the current message."""
    while has_more(socket):
        socket.recv(copy=False)
