"""This module forks workers from a template: a process that holds their job and does nothing else.

So every worker, replacements too, starts from the same copy of the dataset. The template of local
workers is forked from the trainer, and a pool's template has unpickled its job.

A forked worker shares more with the template than it should. `serve_workers` undoes that for
multiprocessing's state, and for the positions in open files.
"""

import multiprocessing.process
import multiprocessing.util
import os
import signal
import stat
import sys
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from zmqloader._fetch.job import Job
from zmqloader._ship.loading import LoadedJob
from zmqloader._workers.crash_log import CrashLog
from zmqloader._workers.forking import Parent, ParentHandle
from zmqloader._workers.worker import Worker, WorkerSetup


class StartWorker(NamedTuple):
    """A request to a template."""

    name: bytes
    worker_id: int


class ForkLauncher(ParentHandle):
    """The Launcher for workers that are forked from the trainer, as it is when this is made."""

    def __init__(self, setup: WorkerSetup, job: Job) -> None:
        positions = readable_file_positions()
        super().__init__(
            lambda channel: serve_workers(Parent(channel), setup, LoadedJob(job), positions),
            "the template process (pid {pid}), which workers are forked from,",
        )

    def start(self, name: bytes, worker_id: int) -> None:
        self.request(StartWorker(name, worker_id))


def serve_workers(
    parent: Parent, setup: WorkerSetup, job: LoadedJob, file_positions: dict[int, int]
) -> None:
    """Run a template's main loop."""

    def become_worker(request: StartWorker, crash_log: CrashLog) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        reopen_privately(file_positions)
        multiprocessing.process._children.clear()  # type: ignore[attr-defined]
        # Without this, a Manager proxy in the dataset would share one connection with the trainer.
        multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
        Worker(setup, request.worker_id, request.name, crash_log, job).run()

    def start_worker(request: StartWorker) -> None:
        in_pool = setup.stores is not None
        parent.fork(request.name, partial(become_worker, request), pipes_output=in_pool)

    parent.serve(start_worker)


def readable_file_positions() -> dict[int, int]:
    """Return the position in each file that is open read-only, by descriptor, on Linux.

    Call this before the template is forked, as the trainer may go on reading afterwards.
    """
    positions: dict[int, int] = {}
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # no /proc
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with suppress(OSError):
                    mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
                    if mode == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
                        positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def reopen_privately(positions: dict[int, int]) -> None:
    """Give a forked worker its own position in each file that the trainer has open for reading.

    Otherwise the trainer and all the workers would share one position, and a dataset that opened a
    file in `__init__` would read the wrong bytes.
    """
    for descriptor, position in positions.items():
        with suppress(OSError):  # the file has since been closed, or is no longer readable
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                continue
            # Through /proc this works even if the file has been renamed or deleted.
            private = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            try:
                os.lseek(private, position, os.SEEK_SET)
                os.dup2(private, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(private)
