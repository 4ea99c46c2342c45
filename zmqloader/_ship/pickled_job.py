"""A job as the bytes that are sent to a pool or a spawned worker."""

import hashlib
from typing import Any, NamedTuple

from zmqloader._base.errors import PoolError
from zmqloader._codec import pickling
from zmqloader._ship.user_code import gather_user_code


class PickledJob(NamedTuple):
    digest: bytes
    data: bytes

    @classmethod
    def of(cls, job: Any, for_pools: bool) -> "PickledJob":
        try:
            pickled = pickling.dumps_with_code(job)
        except Exception as error:
            raise PoolError(
                f"the dataset, collate_fn or worker_init_fn cannot be pickled for a pool or a "
                f"spawned worker: {error}. Open files, locks and connections on first use, "
                "not in __init__."
            ) from error
        # Two pickles, as a worker needs the first before it can import what the second names.
        data = pickling.dumps(gather_user_code() if for_pools else None) + pickled
        return cls(hashlib.sha256(data).digest(), data)
