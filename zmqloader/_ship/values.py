"""This module pickles the values in a job for which the usual pickle would be wrong or wasteful."""

from typing import Any

from zmqloader._base.errors import PoolError
from zmqloader._ship.shared_values import SharedValues


class ValueReducer:
    """Says how to pickle the arrays, open files and shared values of one job."""

    def __init__(self) -> None:
        self.shared = SharedValues()

    def reduce(self, value: Any) -> Any:
        """Return what `__reduce__` would, or NotImplemented to leave the value to pickle."""
        return NotImplemented


def explain_unpicklable(job: Any, error: Exception, culprit: Any) -> PoolError:
    """Return the error for a job that cannot be pickled. `culprit` was the last value tried."""
    return PoolError(
        f"the dataset, collate_fn or worker_init_fn cannot be pickled for a pool or a "
        f"spawned worker: {error}. Open files, locks and connections on first use, "
        "not in __init__."
    )
