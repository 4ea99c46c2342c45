"""A trainer's link to one pool: gives it the job, and then its tasks."""

from zmqloader._client.connection import Connection, ConnectionState, Refusal
from zmqloader._ship.pickled_job import PickledJob
from zmqloader._wire import messages
from zmqloader._wire.messages import PYTHON_VERSION, Message, ProtocolError

_PART_SIZE = 4 << 20
_MOST_WORKERS = 1 << 16


class JobConnection(Connection):
    workers = 0
    share = 0.0
    draining = False
    _job: PickledJob | None = None
    _world_size = 1
    _unanswered_opens = 0  # Open messages

    @property
    def ready(self) -> bool:
        """Whether the pool has the job and takes its tasks."""
        opened = self._job is not None and not self._unanswered_opens
        return self.state is ConnectionState.JOINED and opened and not self.draining

    def open(self, job: PickledJob, world_size: int) -> None:
        self._job, self._world_size = job, world_size
        if self.state is ConnectionState.JOINED:
            self._unanswered_opens += 1
            self.send(messages.Open(job.digest, world_size))

    def tell(self, message: messages.Cancel | messages.Drop) -> None:
        if self.state is ConnectionState.JOINED:
            self.send(message)

    def submit(self, task: messages.Task) -> None:
        assert self._job is not None
        self.send(task._replace(job=self._job.digest))

    def answer(self, message: Message, active: bool) -> None:
        """Any message that is not about a task."""
        match message:
            case messages.Welcome(workers):
                self.workers, self.draining, self._unanswered_opens = workers, False, 0
                if self._job is not None:
                    self.open(self._job, self._world_size)
            case messages.Need(digest) if self._unanswered_opens:
                if self._unanswered_opens == 1 and self._job and self._job.digest == digest:
                    self._upload(self._job)
                else:  # a later Open has overtaken this one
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
