"""This module is the worker group of a loader's local workers, which the trainer owns itself."""

import math

from zmqloader._base import descriptors
from zmqloader._fetch.job import Job
from zmqloader._fetch.owned.search import prepare_search
from zmqloader._ship.loading import join_parts
from zmqloader._ship.pickled_job import PickledJob
from zmqloader._wire import sockets
from zmqloader._wire.messages import Lost
from zmqloader._workers.forked.deadlocks import fork_advice
from zmqloader._workers.forked.inherited import Inheritance
from zmqloader._workers.group import JoinedJob, WorkerGroup
from zmqloader._workers.processes import Ending
from zmqloader._workers.spawner import SpawnLauncher
from zmqloader._workers.template import ForkLauncher

CLIENT = b""  # the name of the group's only client
# The descriptors that a group needs besides those for each worker. A forked worker starts with all
# of the trainer's, so this includes the worker's own.
_SPARE_DESCRIPTORS = 16
_DESCRIPTORS_TO_START = 6  # for a moment, to spawn a worker and to accept its connection


class LocalWorkers(WorkerGroup):
    """A worker group with one client and one job. Its owner must also poll `exit_fd`."""

    def __init__(
        self, context: sockets.Context, size: int, depth: int, job: Job | PickledJob, most: int
    ) -> None:
        """The workers are forked if they are given a Job, and spawned if it has been pickled.

        `most` is the largest that `size` may become. Workers are told that there are so many.
        """
        self._descriptors_each = each = 2 if isinstance(job, Job) else 4
        workers = "a worker" if size == 1 else f"{size} workers"
        descriptors.require(_SPARE_DESCRIPTORS + each * size, f"start {workers}")
        super().__init__(context, size, depth)
        self._inheritance: Inheritance | None = None
        self.size, self._most = size, most
        self._joined: JoinedJob | None = None
        self._launcher: ForkLauncher | SpawnLauncher
        try:
            if isinstance(job, Job):
                prepare_search(job)
                self._inheritance = Inheritance(job)
                self._launcher = ForkLauncher(self.setup, job, self._inheritance)
            else:
                # This is a copy, so that a replacement gets the dataset as the first workers did.
                self._joined = JoinedJob(join_parts(job.outline, job.read_parts()))
                self._launcher = SpawnLauncher(self.setup)
        except BaseException:
            self.socket.close()
            raise
        self.exit_fd = self._launcher.fileno()

    @property
    def is_connecting(self) -> bool:
        """True while a worker that has been started has yet to connect."""
        return not all(worker.connected for worker in self.dispatcher.workers.values())

    @property
    def is_starting(self) -> bool:
        """True while a worker is on its first task."""
        workers = self.dispatcher.workers_of(CLIENT)
        return any(w.held_tasks and not self._processes[w.name].has_answered for w in workers)

    @property
    def is_steerable(self) -> bool:
        """True if the workers share an object with the loop, such as a `multiprocessing.Value`."""
        return self._inheritance is not None and self._inheritance.is_steerable

    @property
    def pids(self) -> list[int]:
        """Those of the workers that have connected, oldest first."""
        workers = self.dispatcher.workers_of(CLIENT)
        return [self._processes[worker.name].pid for worker in workers if worker.connected]

    def room_in_descriptors(self) -> float:
        """Return how many more workers there are descriptors for, with as many left to the loop."""
        for more in 3 * self.size, 2:
            if descriptors.can_open(2 * (_SPARE_DESCRIPTORS + self._descriptors_each * more)):
                return math.inf if more > 2 else more
        return 0

    def resize(self, size: int, warms_up: bool) -> None:
        """Change the number of workers. One that is to go first finishes the tasks that it holds.

        With `warms_up`, a new worker first repeats a batch, so that nobody waits for its start.
        """
        self.size = size
        self.dispatcher.resize(CLIENT, size)
        self._stop_surplus()
        if warms_up:
            present = {worker.id for worker in self.dispatcher.workers_of(CLIENT)}
            for worker_id in sorted(set(range(size)) - present):
                self._replace(CLIENT, worker_id)
        self._dispatch()

    def tick(self) -> None:
        super().tick()
        if CLIENT in self:
            self._stop_surplus()

    def advise_on_wait(self) -> str:
        """Return the advice for a long wait, if a fork is a likely cause of it."""
        if self._inheritance is None:
            return ""
        is_likely = self.is_starting or self._inheritance.name_stranded()
        return self._advise_on_hang() if is_likely else ""

    def begin_epoch(self, is_pinned: bool, setup: bytes) -> None:
        self.begin(CLIENT, self._most, is_pinned, setup if self._joined else b"")
        self.launch_with(CLIENT, self._launcher, self._joined)
        self.dispatcher.resize(CLIENT, self.size)

    def handle_next_exit(self) -> list[Lost]:
        """Call this when `exit_fd` is readable. It raises PoolError if the template has died."""
        return [lost for _, lost in self.handle_exit(self._launcher.next_exit())]

    def close(self) -> None:
        self.socket.close()
        self._launcher.stop()

    def _stop_surplus(self) -> None:
        for name in self.dispatcher.retire_surplus(CLIENT, self._clock.now()):
            self._launcher.end(name, Ending.STOP)

    def _advise_on_hang(self) -> str:
        return fork_advice(self._inheritance.name_stranded() if self._inheritance else ())

    def _start(self, name: bytes) -> None:
        # libzmq aborts the process if it has no descriptor for the worker's connection.
        waiting = sum(not worker.connected for worker in self.dispatcher.workers.values())
        descriptors.require(_DESCRIPTORS_TO_START + waiting, "start a worker")
        super()._start(name)
