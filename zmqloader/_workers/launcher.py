"""What a worker group needs from the object that starts and ends its processes."""

from typing import Protocol

from zmqloader._workers.processes import Ending, Exit


class Launcher(Protocol):
    """A launcher starts and ends worker processes, and reports each one that exits.

    It never replaces a worker by itself: WorkerGroup decides that. ForkLauncher (template.py) and
    SpawnLauncher (spawner.py) are the two kinds. Each starts the first workers when it is created.
    """

    def start(self, name: bytes, worker_id: int) -> None:
        """Start a worker. `name` is new for each process, while a replacement keeps the id."""

    def end(self, name: bytes, how: Ending) -> None:
        """End a worker without waiting for it. `next_exit` reports the exit like any other."""

    def fileno(self) -> int:
        """Return a descriptor that is readable when `next_exit` has something to report."""

    def next_exit(self) -> Exit:
        """Report one worker that has exited. Call this when `fileno()` is readable.

        It raises PoolError if the launcher has lost the means to start workers.
        """

    def stop(self) -> None:
        """End all the workers and wait for them. Each has GRACE_SECONDS to finish its batch."""
