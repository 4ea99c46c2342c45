"""What a pool's server needs from the processes that hold and run its jobs."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from zmqloader._pool.job_processes import DropParts, Loaded, Piece, StartTemplate, Stored
from zmqloader._wire import sockets
from zmqloader._workers.group import JoinedJob
from zmqloader._workers.launcher import Launcher
from zmqloader._workers.processes import Exit
from zmqloader._workers.worker import WorkerSetup

Event: TypeAlias = tuple[bytes, Stored | Loaded | Exit]  # with the name of the process that sent it


class JobRunner(Protocol):
    """Starts and ends the processes of jobs. See forked_jobs.py and spawned_jobs.py."""

    events: list[Event]  # what they have reported and Jobs has yet to handle

    def open(self, context: sockets.Context, setup: WorkerSetup) -> dict[Any, Callable[[], None]]:
        """Return what the server must poll, each with the function to call when it is readable."""

    def start_program(self, program: bytes, hash_seed: str) -> None: ...

    def request(self, program: bytes, request: Piece | DropParts) -> None: ...

    def start_template(
        self, program: bytes, request: StartTemplate
    ) -> tuple[Launcher, JoinedJob | None]:
        """Load a job. Once Loaded has been reported, the result can start the job's workers."""

    def end_template(self, program: bytes, template: bytes) -> None: ...

    def end_program(self, program: bytes) -> None: ...

    def close(self) -> None: ...
