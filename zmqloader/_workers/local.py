"""This module is the worker group of a loader's local workers, which the trainer owns itself."""

from zmqloader._fetch.job import Job
from zmqloader._ship.loading import join_parts
from zmqloader._ship.pickled_job import PickledJob
from zmqloader._wire import sockets
from zmqloader._wire.messages import Lost
from zmqloader._workers.group import JoinedJob, WorkerGroup
from zmqloader._workers.spawner import SpawnLauncher
from zmqloader._workers.template import ForkLauncher

CLIENT = b""  # the name of the group's only client


class LocalWorkers(WorkerGroup):
    """A worker group with one client and one job. Its owner must also poll `exit_fd`."""

    def __init__(
        self, context: sockets.Context, size: int, depth: int, job: Job | PickledJob
    ) -> None:
        """The workers are forked if they are given a Job, and spawned if it has been pickled."""
        super().__init__(context, size, depth)
        self._size = size
        self._joined: JoinedJob | None = None
        self._launcher: ForkLauncher | SpawnLauncher
        try:
            if isinstance(job, Job):
                self._launcher = ForkLauncher(self.setup, job)
            else:
                # This is a copy, so that a replacement gets the dataset as the first workers did.
                self._joined = JoinedJob(join_parts(job.outline, job.read_parts()))
                self._launcher = SpawnLauncher(self.setup)
        except BaseException:
            self.socket.close()
            raise
        self.exit_fd = self._launcher.fileno()

    def begin_epoch(self, is_pinned: bool, setup: bytes) -> None:
        self.begin(CLIENT, self._size, is_pinned, setup if self._joined else b"")
        self.launch_with(CLIENT, self._launcher, self._joined)

    def handle_next_exit(self) -> list[Lost]:
        """Call this when `exit_fd` is readable. It raises PoolError if the template has died."""
        return [lost for _, lost in self.handle_exit(self._launcher.next_exit())]

    def close(self) -> None:
        self.socket.close()
        self._launcher.stop()
