"""ZeroMQ sockets with the options that the protocol relies on."""

from typing import Any, TypeAlias

import zmq

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[Socket]"

# Plain ints: arithmetic on pyzmq's enums costs more than a small send.
MORE = int(zmq.SNDMORE)
POLLIN = int(zmq.POLLIN)
_RCVMORE = int(zmq.RCVMORE)

CHUNK_SIZE = (
    4 << 20
)  # each costs the trainer a turn at the GIL, and malloc must be able to reuse it
LARGEST_REQUEST = 32 << 20  # a pool disconnects a peer that sends a larger frame
_BACKLOG = 12  # messages that may wait in one socket
_KERNEL_BUFFER = 1 << 20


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


def open_local_socket(context: Context, kind: int, peers: int = 1) -> Socket:
    """A socket between a worker and the process that owns it."""
    socket = open_socket(context, kind, peers)
    socket.sndbuf = _KERNEL_BUFFER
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
    """ZeroMQ reads `chunk` after this returns, and holds a reference to it until it is done."""
    if chunk is None:
        socket.send(envelope)
    else:
        socket.send(envelope, MORE)
        socket.send(chunk, copy=False)


def has_more(socket: Socket) -> bool:
    return bool(socket.get(_RCVMORE))


def skip_rest(socket: Socket) -> None:
    """Drop the unread frames of the current message."""
    while has_more(socket):
        socket.recv(copy=False)
