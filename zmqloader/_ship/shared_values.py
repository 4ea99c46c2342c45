"""This module brings the values that a job keeps in shared memory to workers that cannot see it."""


class SharedValues:
    """The shared values of one job, in the trainer."""

    def read(self) -> bytes:
        """Return their contents. The trainer calls this at each `iter()`."""
        return b""

    def warn_if_changed(self) -> None:
        """Warn if one has changed since `read`. The trainer calls this before each batch."""


def write_shared_values(contents: bytes) -> None:
    """In a worker, give the job's copies the contents from `SharedValues.read`, for a new epoch."""


def warn_if_written() -> None:
    """In a worker, warn if the dataset has changed a copy. The worker calls this after each task."""
