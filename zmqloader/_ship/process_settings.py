"""This module brings the settings of the trainer's process to workers that were not forked from it.

They may differ from rank to rank, so they are applied in each worker, and not in a job's template.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class ProcessSettings:
    """The settings of a trainer's process. Unpickling them must not import the user's modules."""

    @classmethod
    def capture(cls) -> "ProcessSettings":
        return cls()

    @contextmanager
    def while_loading(self) -> Iterator[None]:
        """Apply what imports and unpickling depend on, and undo that when the block ends."""
        yield

    def apply(self) -> None:
        """Apply the settings for good. A worker calls this once, after its job has been loaded."""
