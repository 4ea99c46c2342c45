"""This module runs a pool's jobs where it cannot fork, as on Windows and macOS.

There is no program process and no template. The server holds the parts itself, and each worker is a
new interpreter that is sent its own copy of the job.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from zmqloader._pool.job_processes import DropParts, Loaded, Piece, StartTemplate, Stored
from zmqloader._pool.job_runner import Event
from zmqloader._ship.loading import join_parts
from zmqloader._wire import sockets
from zmqloader._workers.group import JoinedJob
from zmqloader._workers.launcher import Launcher
from zmqloader._workers.spawner import SpawnLauncher
from zmqloader._workers.worker import WorkerSetup


class _JobLauncher:
    """One job's use of the pool's SpawnLauncher. The group tells jobs apart by their launchers."""

    def __init__(self, launcher: SpawnLauncher, hash_seed: str) -> None:
        self.start, self.end = partial(launcher.start, hash_seed=hash_seed), launcher.end


class SpawnedJobs:
    """The JobRunner for systems that cannot fork."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._parts: dict[bytes, dict[bytes, bytearray]] = {}  # by program, and then by key
        self._hash_seeds: dict[bytes, str] = {}  # by program

    def open(self, context: sockets.Context, setup: WorkerSetup) -> dict[Any, Callable[[], None]]:
        self._launcher = launcher = SpawnLauncher(setup)
        return {launcher.fileno(): lambda: self.events.append((b"", launcher.next_exit()))}

    def start_program(self, program: bytes, hash_seed: str) -> None:
        self._parts[program], self._hash_seeds[program] = {}, hash_seed

    def request(self, program: bytes, request: Piece | DropParts) -> None:
        parts = self._parts[program]
        if isinstance(request, DropParts):
            for key in request.keys:
                del parts[key]
            return
        if not request.offset:
            parts[request.part.key] = bytearray()
        parts[request.part.key] += request.data
        self.events.append((program, Stored()))

    def start_template(self, program: bytes, request: StartTemplate) -> tuple[Launcher, JoinedJob]:
        self.events.append((request.name, Loaded(has_failed=False)))
        job = JoinedJob(join_parts(request.outline, self._parts[program]))
        return _JobLauncher(self._launcher, self._hash_seeds[program]), job

    def end_template(self, program: bytes, template: bytes) -> None:
        """Do nothing, because a job has no process besides its workers."""

    def end_program(self, program: bytes) -> None:
        del self._parts[program], self._hash_seeds[program]

    def close(self) -> None:
        if hasattr(self, "_launcher"):
            self._launcher.stop()
