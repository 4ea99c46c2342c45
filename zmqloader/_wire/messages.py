"""Every message of the protocol, and its msgpack form: [code, *fields]."""

import sys
from typing import Any, NamedTuple, get_args, get_origin

import msgpack

from zmqloader._base.errors import PoolError

PROTOCOL_VERSION = 2
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
PING_SECONDS = 1.0
_LONGEST_LIST = 1 << 20


class ProtocolError(PoolError):
    """A peer sent something that must not be acted on."""


# The handshake. Only the first three travel unsigned, and they keep their form in every version.


class Hello(NamedTuple):
    version: int
    nonce: bytes


class Challenge(NamedTuple):
    nonce: bytes


class Refused(NamedTuple):
    reason: str  # "version", "key" or "session"
    version: int


class Join(NamedTuple):
    name: str


class Welcome(NamedTuple):
    workers: int
    python: str


class Ping(NamedTuple):
    share: float  # how many of the pool's workers the trainer may count on


class Pong(NamedTuple):
    active: bool  # whether its loop has asked for a batch lately


class Draining(NamedTuple):
    """The pool is about to stop. It finishes the tasks that it has."""


class Ask(NamedTuple):
    store: str  # the path or content id of a store, for its manifest; or "" for the pool's status


class Answer(NamedTuple):
    data: bytes


class Bye(NamedTuple):
    pass


# Getting a job, which is a pickled dataset known by its digest, to the workers.


class Open(NamedTuple):
    job: bytes
    ranks: int  # in the trainer's job


class Need(NamedTuple):
    job: bytes


class JobPart(NamedTuple):
    job: bytes
    data: bytes
    last: bool


class Opened(NamedTuple):
    job: bytes
    share: float


class Ready(NamedTuple):
    pass


class Load(NamedTuple):
    """Followed by the job in a raw frame, which all the workers' messages share."""

    job: bytes


class Unload(NamedTuple):
    job: bytes


class Forget(NamedTuple):
    """A trainer has gone, so modules that no job uses must not be taken for a later run's."""


# Making a batch. A ticket names one attempt at one batch, on one connection.


class Task(NamedTuple):
    ticket: int
    attempt: int
    job: bytes
    base_seed: int
    epoch: int
    rank: int
    number: int
    indices: bytes
    hang_timeout: float
    received: float = 0.0  # set by the crew, by its own clock


class Drop(NamedTuple):
    ticket: int


class Cancel(NamedTuple):
    release: bool  # the job too, unless it is opened again at once


class Busy(NamedTuple):
    """A task is taking its time."""

    ticket: int
    moved: bool  # on to another sample, since the last such message
    step: str
    stack: str


class Report(NamedTuple):
    """How the making of a batch went. Times are in seconds."""

    worker: int
    samples: int
    loading: float
    collating: float
    slowest: float  # sample, or 0 if they were not timed one by one
    slowest_at: int  # its position in the batch, or -1 if it is not in a batch
    replaced: list[list[str]]  # each sample that failed: its name, and the error
    stream: bytes  # an iterable dataset's state after this batch, or b"-" if it was not taken
    ran_out: bool  # the iterable dataset, during this batch


class Result(NamedTuple):
    ticket: int
    description: bytes
    sizes: list[int]  # of the buffers that follow in chunks
    report: list[Any]  # a Report's fields
    held: float = 0.0  # seconds from the crew's receiving the task to its passing this on


class Chunk(NamedTuple):
    """Followed, in the same ZeroMQ message, by a frame of raw bytes."""

    ticket: int
    buffer: int
    offset: int
    size: int
    last: bool


class Failed(NamedTuple):
    ticket: int
    report: str
    pickles: list[bytes]


class Lost(NamedTuple):
    ticket: int
    cause: str
    crashed: bool  # or hung: the task may be to blame, where otherwise it was killed from outside


class Exhausted(NamedTuple):
    """The worker's copy of an iterable dataset has run out."""

    ticket: int


Unsigned = Hello | Challenge | Refused
Reply = Result | Chunk | Failed | Lost | Exhausted | Busy
# A message's code is its position here, so new kinds go at the end.
Message = (
    Unsigned | Join | Welcome | Ping | Bye | Open | Need | JobPart | Opened | Ready | Load | Unload
    | Task | Cancel | Reply | Drop | Pong | Draining | Ask | Answer | Forget
)  # fmt: skip

KINDS = get_args(Message)
_CODES = {kind: code for code, kind in enumerate(KINDS)}
_FIELD_TYPES: dict[type, list[Any]] = {
    kind: [get_origin(t) or t for t in kind.__annotations__.values()] for kind in (*KINDS, Report)
}


def pack(message: Message) -> bytes:
    packed: bytes = msgpack.packb((_CODES[type(message)], *message), unicode_errors="surrogatepass")
    return packed


def unpack(body: bytes | memoryview) -> Message:
    try:
        code, *fields = msgpack.unpackb(
            body,
            unicode_errors="surrogatepass",
            max_array_len=min(len(body), _LONGEST_LIST),
            max_map_len=0,
        )
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolError("a message is not a msgpack array") from None
    if type(code) is not int or not 0 <= code < len(KINDS):
        raise ProtocolError("a message is of an unknown kind")
    if list(map(type, fields)) != _FIELD_TYPES[KINDS[code]]:
        raise ProtocolError(f"a {KINDS[code].__name__} message has the wrong fields")
    message: Message = KINDS[code]._make(fields)
    return message


def read_report(result: Result) -> Report:
    if list(map(type, result.report)) != _FIELD_TYPES[Report]:
        raise ProtocolError("a batch's report has the wrong fields")
    return Report._make(result.report)
