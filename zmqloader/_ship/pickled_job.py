"""This module turns a job into the bytes that are sent to a pool or a spawned worker."""

import hashlib
import io
from typing import Any, NamedTuple

from zmqloader._base.errors import PoolError
from zmqloader._codec import pickling
from zmqloader._ship.job_pickler import dump_job
from zmqloader._ship.user_code import gather_user_code


class PickledJob(NamedTuple):
    """A job as bytes, with the SHA-256 digest by which pools and workers know it."""

    digest: bytes
    data: bytes

    @classmethod
    def of(cls, job: Any, for_pools: bool) -> "PickledJob":
        """Pickle a job. For pools, the source of the user's own modules is included.

        A spawned worker needs no source, because it can import the same files as the trainer.
        """
        try:
            dump_job(job, output := io.BytesIO(), lambda _: True)
        except Exception as error:
            raise PoolError(
                f"the dataset, collate_fn or worker_init_fn cannot be pickled for a pool or a "
                f"spawned worker: {error}. Open files, locks and connections on first use, "
                "not in __init__."
            ) from error
        # There are two pickles, because a worker needs the modules before it can load the job.
        data = pickling.dumps(gather_user_code() if for_pools else None) + output.getvalue()
        return cls(hashlib.sha256(data).digest(), data)
