"""This module defines every message of the protocol, and packs and unpacks them.

A packed message is the msgpack array [code, *fields]. docs/wire-protocol.md is the specification.

A worker's owner is the process that holds its worker group: a pool, or the trainer for local
workers. A pool relays tasks and replies between trainers and its workers.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, get_origin

import msgpack

from zmqloader._base.errors import PoolError

PROTOCOL_VERSION = 4
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
PING_SECONDS = 1.0  # the time between ticks, at which each side does its regular work
ANY_WORKER = -1  # the `worker` of a task that is not pinned to one
LARGEST_BUNDLE = 32  # see _schedule/bundles.py
_LONGEST_LIST = 1 << 20
_MOST_JOINED = 4 << 20  # bytes of pickles in one Tasks message


class ProtocolError(PoolError):
    """A peer sent something that must not be acted on."""


# These messages start, keep and end a session. Only the first three travel unsigned. Those keep
# their form in every version, so that a mismatch of versions can always be reported.


class Hello(NamedTuple):
    """A trainer sends this to a pool to start the handshake, with its half of the nonces."""

    version: int
    nonce: bytes


class Challenge(NamedTuple):
    """A pool answers Hello with its half of the nonces, so that both sides can start to sign."""

    nonce: bytes


class Refused(NamedTuple):
    """A pool sends this to a trainer to say why it has no session with it."""

    reason: str  # "version", "key" or "session"
    version: int  # the pool's PROTOCOL_VERSION


class Join(NamedTuple):
    """A trainer answers Challenge with this. Its signature proves that the trainer has the key."""

    name: str  # for the pool's log and status


class Welcome(NamedTuple):
    """A pool answers Join with this. Its signature proves that the pool has the key."""

    workers: int
    python: str  # the pool's PYTHON_VERSION
    draining: bool = False
    address: str = ""  # the one that the pool announces, or would announce with --announce


class Ping(NamedTuple):
    """A pool sends this to each trainer once a second, so that each knows the other is there."""

    share: float  # how many of the pool's workers the trainer may count on
    idle: int = 0  # how many of them have no task from any trainer


class Pong(NamedTuple):
    """A trainer answers Ping with this, so that the pool can adjust the shares."""

    active: bool  # whether its loop has asked for a batch lately
    weight: float = 1.0  # above 1 if it keeps to a few pools, and the other ranks to others


class Draining(NamedTuple):
    """A pool tells each trainer to send no more tasks, because it stops once it has finished."""


class Ask(NamedTuple):
    """A trainer or a command asks a pool for its status, or for the manifest of a store."""

    store: str  # the end of a store's path or its content id, or "" for the pool's status


class Answer(NamedTuple):
    """A pool answers Ask with this."""

    data: bytes  # a msgpack map


class Bye(NamedTuple):
    """A trainer tells a pool that it is leaving, so that the pool can release its job at once."""


# These messages get a job to the workers.


class Open(NamedTuple):
    """A trainer tells a pool which job the epoch's tasks are for, and gives up its previous job."""

    number: int  # counts this connection's Open messages, so that an answer can name one
    outline: bytes  # the job's packed Outline
    setup: bytes  # a pickled TrainerSetup
    workers: int  # how many workers the trainer pins its tasks to, or 0 if it pins none
    ranks: int  # the world size of the trainer's run
    process: bytes  # is random, and is the same for all the loaders of one process
    hash_seed: str  # the trainer's PYTHONHASHSEED, or "" if it has none


class Need(NamedTuple):
    """A pool asks a trainer for a piece of one of its job's parts."""

    part: bytes  # the part's key
    offset: int
    size: int


class JobPart(NamedTuple):
    """A trainer answers Need with this, unless it has opened another job since."""

    part: bytes
    offset: int
    data: bytes


class Opened(NamedTuple):
    """A pool tells a trainer that it has all of the job's parts, and again once it is loaded."""

    number: int  # of the Open
    is_loaded: bool  # whether workers can start at once. Until then, tasks only queue.
    share: float  # as in Ping


class Declined(NamedTuple):
    """A pool tells a trainer that it cannot run the job, and that it has dropped its tasks."""

    number: int  # of the Open
    reason: str  # It follows the words "the pool at ADDRESS".


class Ready(NamedTuple):
    """A worker sends this to its owner first, to say that it has started and can be sent to."""

    pid: int


class Load(NamedTuple):
    """An owner sends a spawned worker its job, which a forked worker inherits instead.

    The job follows in a raw frame, so that the messages to all the workers share one copy.
    """

    job: bytes  # the SHA-256 of that frame


class Begin(NamedTuple):
    """An owner sends this to a worker before the worker's first task of each epoch."""

    workers: int  # what `get_worker_info().num_workers` is to be
    setup: bytes  # as in Open. It is empty for a worker that was forked from the trainer.


class Output(NamedTuple):
    """A worker sends the trainer what it has printed, warned of and logged."""

    data: bytes


# These messages make a batch. A ticket is the number of one attempt, on one connection.


class Task(NamedTuple):
    """A trainer asks a pool or a local worker for one batch. A pool passes it on to a worker."""

    ticket: int
    attempt: int  # above 0 if an earlier attempt's worker died or is slow
    base_seed: int
    epoch: int
    rank: int
    number: int  # of the batch in the epoch. This and the three fields above make the batch's seed.
    indices: bytes  # a pickle of the indices and their repeat numbers
    hang_timeout: float
    worker: int = (
        ANY_WORKER  # If this is an id, the task is pinned, and only that worker can do it.
    )
    # The first pinned task of a new worker has a pickled StreamPosition here. Any other pinned task
    # is lost if its worker is not there, because a new worker would make another batch.
    start: bytes = b""
    received: float = 0.0  # when the owner received the task, by the owner's clock
    bundle: int = 1  # this many times the usual number of tasks may wait at a worker


class Tasks(NamedTuple):
    """Several tasks for one pool or worker, which share a signature and a wake-up."""

    tasks: list[Any]  # the fields of each


class Ahead(NamedTuple):
    """A trainer tells a host which samples it will be asked for later. One worker fetches them."""

    runs: list[int]  # of the dataset's indices: a start, a stop, a start, a stop and so on


class Drop(NamedTuple):
    """A trainer tells a pool to drop one task, usually because another attempt has won."""

    ticket: int


class Cancel(NamedTuple):
    """A trainer tells a pool to drop all its tasks, because the epoch has ended."""

    keeps_workers: bool  # whether the trainer's workers are persistent


class Ended(NamedTuple):
    """A pool answers a Cancel that keeps no workers with this, once they have all exited."""


class Starting(NamedTuple):
    """During its first task, a worker tells its owner whether its step counts as starting."""

    ticket: int
    is_starting: bool


class Blocked(NamedTuple):
    """A worker tells its owner that its task has long been waiting, and is using no CPU."""

    ticket: int


class Busy(NamedTuple):
    """A worker tells the trainer how a slow task is going, so that a wait can be explained.

    The owner also reads it, to tell a slow task from a hang.
    """

    ticket: int
    moved: bool  # whether it has gone on to another sample since its last Busy
    step: str  # what it is doing, in words
    stack: str
    store: str = ""  # the URL of the store that it is waiting for, if any


class Report(NamedTuple):
    """A worker's measurements of one batch. This is not a message, but a part of Result."""

    worker: int  # its id
    samples: int
    loading: float  # seconds
    collating: float  # seconds
    slowest: float  # the slowest sample's seconds, or 0 if the samples were not timed one by one
    slowest_at: int  # that sample's position in the batch, or -1 if it is not in a batch
    replaced: list[list[str]]  # the name and the error of each sample that was replaced
    stream: bytes  # an iterable dataset's packed StreamNews, or b"" for a map-style dataset
    ran_out: bool  # whether the iterable dataset ran out during this batch
    fetching: float = 0.0  # the seconds of `loading` that were spent waiting for a store's server
    cache_limit: int = 0  # of the worker's cache, or 0 if it has read no store on a server
    sample_bytes: float = 0.0  # the mean size of a sample in the last such store that it read


class Result(NamedTuple):
    """A worker sends the trainer a finished batch. Its large arrays follow in chunks.

    The first chunk is a raw frame of the same ZeroMQ message, and each other has a Chunk message.
    """

    ticket: int
    description: bytes  # the batch's structure and small arrays, from _codec/encoder.py
    sizes: list[int]  # of the buffers that follow in chunks
    report: list[Any]  # a Report's fields
    first: int = 0  # the size of the first chunk, or 0 if there is none
    held: float = 0.0  # the seconds for which the owner had the task. The owner fills this in.


class Chunk(NamedTuple):
    """A worker sends the trainer one piece of a large array, after the batch's Result.

    The bytes follow in a raw frame of the same ZeroMQ message.
    """

    ticket: int
    buffer: int  # a position in Result.sizes
    offset: int
    size: int
    last: bool  # whether this completes the whole batch


class Failed(NamedTuple):
    """A worker tells the trainer that making the batch raised an exception, which the loop gets."""

    ticket: int
    report: str  # what the worker was doing, and the traceback
    pickles: list[bytes]  # copies of the exception, the most faithful first


class Lost(NamedTuple):
    """An owner tells the trainer that a task's worker has died, so the trainer can try again."""

    ticket: int
    cause: str
    crashed: (
        bool  # True if it crashed or hung, so the task may be to blame. False if it was killed.
    )


class Exhausted(NamedTuple):
    """A worker tells the trainer that its copy of an iterable dataset has no more batches."""

    ticket: int
    next_origin: bytes = b""  # what the copy's next epoch starts from, if that can be told


Unsigned = Hello | Challenge | Refused
# A Reply is about one task, and goes back to the trainer that sent that task.
Reply = Result | Chunk | Failed | Lost | Exhausted | Busy
Message = (
    Unsigned | Join | Welcome | Ping | Pong | Draining | Ask | Answer | Bye
    | Open | Need | JobPart | Opened | Declined | Ready | Load | Begin | Output
    | Task | Tasks | Ahead | Drop | Cancel | Ended | Starting | Blocked | Reply
)  # fmt: skip

# A new message takes the next number, and a row in docs/wire-protocol.md. A code is never changed
# or reused: if a message is removed, its line stays here as a comment.
KINDS_BY_CODE: dict[int, type[Message]] = {
    0: Hello,
    1: Challenge,
    2: Refused,
    3: Join,
    4: Welcome,
    5: Ping,
    6: Bye,
    7: Open,
    8: Need,
    9: JobPart,
    10: Opened,
    11: Ready,
    12: Load,
    # 13 was Unload.
    14: Task,
    15: Cancel,
    16: Result,
    17: Chunk,
    18: Failed,
    19: Lost,
    20: Exhausted,
    21: Busy,
    22: Drop,
    23: Pong,
    24: Draining,
    25: Ask,
    26: Answer,
    # 27 was Forget.
    28: Declined,
    29: Begin,
    30: Output,
    31: Starting,
    32: Blocked,
    33: Ended,
    34: Ahead,
    35: Tasks,
}
_CODES = {kind: code for code, kind in KINDS_BY_CODE.items()}
_FIELD_TYPES: dict[type, list[Any]] = {
    kind: [get_origin(t) or t for t in kind.__annotations__.values()] for kind in (*_CODES, Report)
}


def pack(message: Message) -> bytes:
    """Return the body of a message: its code and its fields, as a msgpack array."""
    packed: bytes = msgpack.packb((_CODES[type(message)], *message), unicode_errors="surrogatepass")
    return packed


def unpack(body: bytes | memoryview) -> Message:
    """Return the message in `body`. Raise ProtocolError unless its code and fields are valid."""
    try:
        code, *fields = msgpack.unpackb(
            body,
            unicode_errors="surrogatepass",
            max_array_len=min(len(body), _LONGEST_LIST),
            max_map_len=0,
        )
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolError("a message is not a msgpack array") from None
    if type(code) is not int or (kind := KINDS_BY_CODE.get(code)) is None:
        raise ProtocolError("a message is of an unknown kind")
    if list(map(type, fields)) != _FIELD_TYPES[kind]:
        raise ProtocolError(f"a {kind.__name__} message has the wrong fields")
    return kind._make(fields)


def has_chunk(message: Message | None) -> bool:
    """Return True if a raw frame with a part of a batch follows the message."""
    return type(message) is Chunk or (type(message) is Result and message.first != 0)


def join_tasks(tasks: list[Task]) -> Iterator[Task | Tasks]:
    """Yield the messages to send for these tasks, in their order."""
    if (
        len(tasks) > 1
        and sum(len(task.indices) + len(task.start) for task in tasks) <= _MOST_JOINED
    ):
        yield Tasks(tasks)
    else:
        yield from tasks


def read_tasks(message: Tasks) -> list[Task]:
    """Return the tasks in a message, after checking the types of their fields."""
    types = _FIELD_TYPES[Task]
    if any(type(task) is not list or list(map(type, task)) != types for task in message.tasks):
        raise ProtocolError("a Tasks message has the wrong fields")
    return list(map(Task._make, message.tasks))


def read_report(result: Result) -> Report:
    """Return the Report in a Result, after checking the types of its fields."""
    if list(map(type, result.report)) != _FIELD_TYPES[Report]:
        raise ProtocolError("a batch's report has the wrong fields")
    return Report._make(result.report)
