"""This module holds a loader's connection to one pool, which sends the job and then its tasks."""

from typing import NamedTuple

from zmqloader._client.connection import Connection, ConnectionState, Refusal
from zmqloader._ship.parts import PIECE_SIZE
from zmqloader._ship.pickled_job import PickledJob
from zmqloader._ship.process_settings import fixed_hash_seed
from zmqloader._ship.run_identity import process_identity
from zmqloader._wire import messages
from zmqloader._wire.messages import PYTHON_VERSION, Message, ProtocolError

_MOST_WORKERS = 1 << 16


class JobOffer(NamedTuple):
    """What a loader tells its pools at the start of an epoch. See `messages.Open`."""

    job: PickledJob
    setup: bytes
    pinned_workers: int
    world_size: int


class JobConnection(Connection):
    """A connection that opens the loader's job on the pool, and again after each reconnection.

    It also keeps what the pool has said about itself: its number of workers, this loader's share of
    them, and whether it is draining.
    """

    workers = 0
    share = 0.0
    idle = 0  # how many of its workers had no task at its last ping
    draining = False
    pieces_sent = 0
    has_ending_workers = False
    declined = ""  # why the pool does not run this epoch's job
    _offer: JobOffer | None = None  # It outlasts the epoch, as the pool may still ask for parts.
    _is_in_epoch = False
    _opened: messages.Opened | None = None  # the pool's last answer in this epoch
    _open_number = 0

    @property
    def is_serving(self) -> bool:
        """True if the pool takes this loader's tasks, though it may still be fetching the job."""
        return self.state is ConnectionState.JOINED and not (self.draining or self.declined)

    @property
    def has_job(self) -> bool:
        return self.is_serving and self._opened is not None

    @property
    def ready(self) -> bool:
        """True if the pool has loaded the job, so that a task would not have to wait for that."""
        return self.is_serving and self._opened is not None and self._opened.is_loaded

    def open(self, offer: JobOffer) -> None:
        """Start an epoch on the pool, now or as soon as the handshake is over."""
        self._offer, self._is_in_epoch, self._opened, self.declined = offer, True, None, ""
        self._open_number += 1
        process = process_identity().encode()
        outline = offer.job.outline.pack()
        self.send_if_joined(
            messages.Open(self._open_number, outline, *offer[1:], process, fixed_hash_seed())
        )

    def end_epoch(self, keeps_workers: bool) -> None:
        self.has_ending_workers = self.ready and not keeps_workers
        self._is_in_epoch, self._opened = False, None
        self.send_if_joined(messages.Cancel(keeps_workers))

    def send_if_joined(self, message: Message) -> None:
        if self.state is ConnectionState.JOINED:
            self.send(message)

    def answer(self, message: Message, pong: messages.Pong) -> None:
        """Act on a message from the pool that is not about a task.

        `pong` is the answer to a Ping.
        """
        match message:
            case messages.Welcome(workers, _, draining):
                self.workers, self.draining = workers, draining
                if self._offer is not None and self._is_in_epoch and not draining:
                    self.open(self._offer)
            case messages.Need(part, offset, size) if offset >= 0 and 0 < size <= PIECE_SIZE:
                if self._offer is not None and part in self._offer.job:
                    data = self._offer.job.read(part, offset, size)
                    self.pieces_sent += 1
                    self.send(messages.JobPart(part, offset, data))
            case messages.Opened(number, _, share) if 0 < share <= self.workers:
                if self._is_in_epoch and number == self._open_number:
                    self._opened, self.share = message, share
            case messages.Declined(number, reason):
                self.declined = reason if number == self._open_number else self.declined
            case messages.Ping(share, idle) if 0 <= share <= self.workers:
                self.share, self.idle = share or self.share, idle
                self.send(pong)
            case messages.Ended():
                self.has_ending_workers = False
            case messages.Draining():
                self.draining = True
            case _:
                raise ProtocolError(f"a {type(message).__name__} message came out of turn")

    def _check_welcome(self, welcome: messages.Welcome) -> None:
        if not 0 < welcome.workers <= _MOST_WORKERS:
            raise ProtocolError(f"a pool cannot have {welcome.workers} workers")
        if welcome.python != PYTHON_VERSION:
            raise Refusal(
                f"runs Python {welcome.python}, and this trainer {PYTHON_VERSION}. Pickled code "
                f"needs the same version on both: start the pool with Python {PYTHON_VERSION}."
            )
