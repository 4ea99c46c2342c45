"""This module collects what a worker prints, warns of and logs, so that it reaches the trainer."""


class OutputCapture:
    """Collects the output of a worker that was not forked from the trainer."""

    def __init__(self, worker_id: int, in_pool: bool) -> None:
        """Start collecting. A worker calls this once, before its first task runs the user's code."""

    def take(self) -> bytes:
        """Return the data of an Output message, or b"" if there is none. Any thread may call it."""
        return b""
