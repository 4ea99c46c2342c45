"""This module forks workers from a template: a process that holds their job and does nothing else.

So every worker, replacements too, starts from the same copy of the dataset. The template of local
workers is forked from the trainer, and a pool's template has unpickled its job.

A forked worker shares more with the template than it should. `serve_workers` undoes that for
multiprocessing's state, and has inherited.py do so for the job's handles.
"""

import multiprocessing.process
import multiprocessing.util
import signal
from functools import partial
from typing import NamedTuple

from zmqloader._fetch.job import Job
from zmqloader._ship.loading import LoadedJob
from zmqloader._workers.crash_log import CrashLog
from zmqloader._workers.forked.inherited import Inheritance
from zmqloader._workers.forking import Parent, ParentHandle
from zmqloader._workers.worker import Worker, WorkerSetup


class StartWorker(NamedTuple):
    """A request to a template."""

    name: bytes
    worker_id: int


class ForkLauncher(ParentHandle):
    """The Launcher for workers that are forked from the trainer, as it is when this is made."""

    def __init__(self, setup: WorkerSetup, job: Job, inheritance: Inheritance) -> None:
        super().__init__(
            lambda channel: serve_workers(Parent(channel), setup, LoadedJob(job), inheritance),
            "the template process (pid {pid}), which workers are forked from,",
        )

    def start(self, name: bytes, worker_id: int) -> None:
        self.request(StartWorker(name, worker_id))


def serve_workers(
    parent: Parent, setup: WorkerSetup, job: LoadedJob, inheritance: Inheritance
) -> None:
    """Run a template's main loop."""

    def become_worker(request: StartWorker, crash_log: CrashLog) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        inheritance.adopt()
        multiprocessing.process._children.clear()  # type: ignore[attr-defined]
        # Without this, a Manager proxy in the dataset would share one connection with the trainer.
        multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
        Worker(setup, request.worker_id, request.name, crash_log, job).run()

    def start_worker(request: StartWorker) -> None:
        in_pool = setup.stores is not None
        parent.fork(request.name, partial(become_worker, request), pipes_output=in_pool)

    parent.serve(start_worker)
