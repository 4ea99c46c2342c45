"""What a worker group needs from the object that starts and ends a job's workers."""

from typing import Protocol

from zmqloader._workers.processes import Ending


class Launcher(Protocol):
    """A launcher starts and ends worker processes. It never replaces one: WorkerGroup does that.

    Whoever made the launcher learns of each worker's exit, and passes that on to the group. There
    are three kinds: for workers that are forked from the trainer (template.py), that are forked
    from a job's template in a pool (_pool/forked_jobs.py), and that are spawned (spawner.py).
    """

    def start(self, name: bytes, worker_id: int) -> None:
        """Start a worker. `name` is new for each process, while a replacement keeps the id."""

    def end(self, name: bytes, how: Ending) -> None:
        """End a worker without waiting for it. Its exit is reported like any other."""
