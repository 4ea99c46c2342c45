"""The part of a worker that runs the user's code: loads jobs, and makes their batches."""

import os
import pickle
import socket
from collections.abc import Mapping

from zmqloader._pool.collate import Collator
from zmqloader._pool.job import Job, StepFailed
from zmqloader._pool.libraries import prepare_libraries, publish_worker_info
from zmqloader._pool.seeding import BatchSeed, loaded_libraries, run_seeded, seed_generators
from zmqloader._wire.buffers import BufferPool
from zmqloader._wire.encoder import Payload, encode_batch
from zmqloader._wire.failures import describe_failure
from zmqloader._wire.messages import Failed, Result, Task

_UNPICKLING = (
    "unpickling the dataset (a pool must be able to import the same modules as the trainer)"
)


class BatchMaker:
    def __init__(self, worker_id: int, num_workers: int, jobs: Mapping[bytes, Job]) -> None:
        self.buffers = BufferPool()
        self._id = worker_id
        self._num_workers = num_workers
        self._jobs: dict[bytes, Job | bytes | StepFailed] = dict(jobs)
        self._initialised: set[bytes] = set()
        self._collate = Collator()
        self._libraries = (False, False)
        self._published: tuple[bytes, int] | None = None

    def load(self, digest: bytes, pickled: bytes) -> None:
        self._jobs[digest] = pickled

    def unload(self, digest: bytes) -> None:
        self._jobs.pop(digest, None)
        self._initialised.discard(digest)
        self._published = None
        publish_worker_info(self._id, self._num_workers, 0, None)

    def make(self, task: Task) -> tuple[Result | Failed, list[Payload]]:
        try:
            description, payloads = self._make(task)
        except StepFailed as failure:
            circumstances = (
                f"while {failure.step} for batch {task.number}, in zmqloader worker {self._id} "
                f"(pid {os.getpid()} on {socket.gethostname()})"
            )
            return describe_failure(task.ticket, failure.error, circumstances), []
        return Result(task.ticket, description, [payload.size for payload in payloads]), payloads

    def _make(self, task: Task) -> tuple[bytes, list[Payload]]:
        job = self._start_job(task)
        try:
            indices = pickle.loads(task.indices)
        except Exception as error:
            raise StepFailed("unpickling the sampler's indices", error) from None

        def make_batch() -> object:
            self._prepare(task, job)
            return job.make_batch(indices, self._collate)

        batch = run_seeded(
            BatchSeed(task.base_seed, task.epoch, task.rank, task.number), make_batch
        )
        try:
            return encode_batch(batch, self.buffers)
        except Exception as error:
            raise StepFailed(f"sending {job.name_samples(indices)}", error) from None

    def _start_job(self, task: Task) -> Job:
        job = self._jobs[task.job]
        if isinstance(job, StepFailed):
            raise job
        if isinstance(job, Job) and task.job in self._initialised:
            return job
        step = _UNPICKLING
        try:
            loaded: Job = pickle.loads(job) if isinstance(job, bytes) else job
            if loaded.worker_init_fn is not None:
                step = "running worker_init_fn"
                self._prepare(task, loaded)
                # Batch numbers are never negative, so these seeds are the worker's own.
                seed_generators(BatchSeed(task.base_seed, task.epoch, task.rank, -1 - self._id))
                loaded.worker_init_fn(self._id)
        except Exception as error:
            failure = self._jobs[task.job] = StepFailed(step, error)
            raise failure from None
        self._jobs[task.job] = loaded
        self._initialised.add(task.job)
        return loaded

    def _prepare(self, task: Task, job: Job) -> None:
        if self._libraries != loaded_libraries():
            self._libraries = loaded_libraries()
            self._published = None
            prepare_libraries(self.buffers)
        if self._published != (task.job, task.base_seed):
            self._published = (task.job, task.base_seed)
            publish_worker_info(self._id, self._num_workers, task.base_seed + self._id, job.dataset)
