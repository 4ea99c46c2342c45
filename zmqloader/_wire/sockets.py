"""This module opens ZeroMQ sockets with the options that the protocol needs, and sends on them."""

import socket as plain_socket
from contextlib import suppress
from functools import cache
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

# A chunk is small enough to stay in the CPU's cache. Smaller ones are slower, because each is a
# message that the worker, the pool and the trainer have to handle in Python.
CHUNK_SIZE = 4 << 20
# A pool disconnects a trainer that sends a larger frame.
LARGEST_REQUEST = 32 << 20
# A trainer disconnects a pool that sends a larger frame. Large arrays go in chunks of their own.
LARGEST_REPLY = 1 << 30
# This many received messages may wait in one socket.
_BACKLOG = 12
# Up to this size, copying a frame is quicker than a zero-copy send, which has to wake a thread.
_LARGEST_COPIED = 512 << 10
# The first zero-copy send starts that thread, which aborts the process without these descriptors.
_ZERO_COPY_DESCRIPTORS = 10
# libzmq aborts the process if it lacks these for a context, and for each of its I/O threads.
_CONTEXT_DESCRIPTORS, _THREAD_DESCRIPTORS = 6, 3
_MOST_IO_THREADS = 16
# With the usual 208 KiB, both ends would be woken a dozen times for each chunk. Linux doubles this,
# after limiting it to net.core.wmem_max. More would not stay in the CPU's cache.
_UNIX_SEND_BUFFER = 1 << 20


def new_context(io_threads: int = 1) -> Context:
    """Return a ZeroMQ context whose threads have started.

    An I/O thread does all the reading, writing and encrypting for its connections. A new connection
    goes to the thread that has the fewest, unless its socket's `affinity` names one.
    """
    io_threads = max(1, min(io_threads, _MOST_IO_THREADS))
    descriptors.require(
        _CONTEXT_DESCRIPTORS + _THREAD_DESCRIPTORS * io_threads, "start ZeroMQ's threads"
    )
    reuse_freed_chunks()
    context: Context = zmq.Context(io_threads)
    context.socket(zmq.PAIR).close()  # The first socket starts the threads.
    return context


@cache
def reuse_freed_chunks() -> None:
    """Have glibc reuse the memory of chunks, in this process and in those forked from it."""
    # libzmq mallocs every chunk. Once glibc has freed a block of almost 32 MiB, it keeps up to
    # twice that for reuse, instead of handing pages back and faulting them in for the next chunk.
    np.empty(31 << 20, np.uint8)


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


def enlarge_send_buffer(received: zmq.Frame) -> None:
    """Enlarge the kernel's buffer for the ipc connection on which a frame was received.

    libzmq applies its own option for that only to TCP, whose buffers grow by themselves.
    """
    with suppress(OSError, zmq.ZMQError):  # The connection may have closed since.
        descriptor = int(received.get(zmq.SRCFD))
        with plain_socket.fromfd(
            descriptor, plain_socket.AF_UNIX, plain_socket.SOCK_STREAM
        ) as copy:
            copy.setsockopt(plain_socket.SOL_SOCKET, plain_socket.SO_SNDBUF, _UNIX_SEND_BUFFER)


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
