"""This module holds a loader's connection to one pool, which sends the job and then its tasks."""

from zmqloader._client.connection import Connection, ConnectionState, Refusal
from zmqloader._ship.pickled_job import PickledJob
from zmqloader._wire import messages
from zmqloader._wire.messages import PYTHON_VERSION, Message, ProtocolError

_PART_SIZE = 4 << 20
_MOST_WORKERS = 1 << 16


class JobConnection(Connection):
    """A connection that opens the loader's job on the pool, and again after each reconnection.

    It also keeps what the pool has said about itself: its number of workers, this loader's share of
    them, and whether it is draining.
    """

    workers = 0
    share = 0.0
    draining = False
    _job: PickledJob | None = None
    _world_size = 1
    _unanswered_opens = 0  # the Open messages that the pool has yet to answer with Opened

    @property
    def ready(self) -> bool:
        """True if the pool has the job and takes its tasks."""
        opened = self._job is not None and not self._unanswered_opens
        return self.state is ConnectionState.JOINED and opened and not self.draining

    def open(self, job: PickledJob, world_size: int) -> None:
        """Open `job` on the pool, now or as soon as the handshake is over."""
        self._job, self._world_size = job, world_size
        if self.state is ConnectionState.JOINED:
            self._unanswered_opens += 1
            self.send(messages.Open(job.digest, world_size))

    def send_if_joined(self, message: messages.Cancel | messages.Drop) -> None:
        """Send the message if the pool is connected. Otherwise the pool has no task to drop."""
        if self.state is ConnectionState.JOINED:
            self.send(message)

    def submit(self, task: messages.Task) -> None:
        """Send a task of the open job. The connection must be ready."""
        assert self._job is not None
        self.send(task._replace(job=self._job.digest))

    def answer(self, message: Message, active: bool) -> None:
        """Act on a message from the pool that is not about a task.

        `active` says whether the loop has asked for a batch lately. A Pong passes it on.
        """
        match message:
            case messages.Welcome(workers):
                self.workers, self.draining, self._unanswered_opens = workers, False, 0
                if self._job is not None:
                    self.open(self._job, self._world_size)
            case messages.Need(digest) if self._unanswered_opens:
                if self._unanswered_opens == 1 and self._job and self._job.digest == digest:
                    self._upload(self._job)
                else:  # A later Open has replaced this one, so its job is not needed.
                    self._unanswered_opens -= 1
            case messages.Opened(_, share) if self._unanswered_opens and 0 < share <= self.workers:
                self._unanswered_opens -= 1
                self.share = share
            case messages.Ping(share) if 0 <= share <= self.workers:
                self.share = share or self.share
                self.send(messages.Pong(active))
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

    def _upload(self, job: PickledJob) -> None:
        for start in range(0, len(job.data), _PART_SIZE):
            end = start + _PART_SIZE
            self.send(messages.JobPart(job.digest, job.data[start:end], end >= len(job.data)))
