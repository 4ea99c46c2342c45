"""The part of a worker that runs the user's code: loads jobs, and makes their batches."""

import io
import os
import pickle
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from zmqloader._pool import user_code
from zmqloader._pool.collate import Collator
from zmqloader._pool.fetcher import EndOfStream, Fetcher, StepFailed
from zmqloader._pool.job import Job
from zmqloader._pool.libraries import Libraries
from zmqloader._pool.owned_generators import OwnedGenerators
from zmqloader._pool.seeding import BatchSeed, seed_for_batch, seed_for_worker
from zmqloader._wire.buffers import BufferPool
from zmqloader._wire.encoder import Payload, encode_batch
from zmqloader._wire.failures import describe_failure
from zmqloader._wire.messages import Exhausted, Failed, Result, Task

_UNPICKLING = "unpickling the dataset (a worker needs the modules that the trainer imports)"


@dataclass
class _Started:
    job: Job
    fetcher: Fetcher
    owned: OwnedGenerators | None  # None unless each batch is seeded
    epoch: int | None = None  # of the stream that is being read


class BatchMaker:
    def __init__(self, worker_id: int, num_workers: int, jobs: Mapping[bytes, Job]) -> None:
        self.buffers = BufferPool()
        self._id = worker_id
        self._jobs: dict[bytes, bytes | Job | _Started] = dict(jobs)
        self._failed_epoch: int | None = None  # in which a stream's worker_init_fn raised
        self._libraries = Libraries(self.buffers, worker_id, num_workers)

    def load(self, digest: bytes, pickled: bytes) -> None:
        self._jobs[digest] = pickled

    def unload(self, digest: bytes) -> None:
        self._jobs.pop(digest, None)
        user_code.code_versions()  # takes note of what the job imported late
        self._libraries.publish_worker_info(0, None)

    def make(self, task: Task) -> tuple[Result | Failed | Exhausted, list[Payload]]:
        try:
            description, payloads = self._make(self._started(task), task)
        except EndOfStream:
            return Exhausted(task.ticket), []
        except StepFailed as failure:
            where = (
                f", in zmqloader worker {self._id} (pid {os.getpid()} on {socket.gethostname()})"
            )
            explanation = failure.explain(task.number, where)
            return describe_failure(task.ticket, failure.error, explanation), []
        return Result(task.ticket, description, [payload.size for payload in payloads]), payloads

    def _make(self, started: _Started, task: Task) -> tuple[bytes, list[Payload]]:
        job = started.job
        try:
            indices = pickle.loads(task.indices)
        except Exception as error:
            raise StepFailed("unpickling the sampler's indices", error) from None
        self._libraries.publish_worker_info(task.base_seed + self._id, job.dataset)
        if started.owned is not None:
            seed = BatchSeed(task.base_seed, task.epoch, task.rank, task.number)
            seed_for_batch(seed)
            started.owned.seed(seed)
        elif job.iterable and started.epoch != task.epoch:
            started.epoch = task.epoch
            started.fetcher.start_stream(shared_seed=indices)
        batch = started.fetcher.fetch(indices)
        try:
            return encode_batch(batch, self.buffers)
        except Exception as error:
            raise StepFailed(f"sending {job.name_samples(indices)}", error) from None

    def _started(self, task: Task) -> _Started:
        entry = self._jobs[task.job]
        if not isinstance(entry, _Started):  # a start that fails is tried again with the next task
            entry = self._jobs[task.job] = self._start(entry, task)
        return entry

    def _unpickle(self, pickled: bytes) -> Job:
        stream = io.BytesIO(pickled)
        trainers_code = pickle.load(stream)
        if not any(isinstance(entry, _Started) for entry in self._jobs.values()):
            user_code.forget_if_outdated(trainers_code)
        job: Job = pickle.load(stream)
        user_code.require_same(trainers_code)
        return job

    def _start(self, entry: bytes | Job, task: Task) -> _Started:
        if task.epoch == self._failed_epoch:
            raise EndOfStream
        try:
            job = self._unpickle(entry) if isinstance(entry, bytes) else entry
        except Exception as error:
            raise StepFailed(_UNPICKLING, error) from None
        if job.seeding == "worker":
            seed_for_worker(task.base_seed, self._id)
        else:  # batch numbers are never negative, so these seeds are the worker's own
            seed_for_batch(BatchSeed(task.base_seed, task.epoch, task.rank, -1 - self._id))
        self._libraries.publish_worker_info(task.base_seed + self._id, job.dataset)
        try:
            if job.worker_init_fn is not None:
                job.worker_init_fn(self._id)
        except Exception as error:
            self._failed_epoch = task.epoch if job.iterable else None
            raise StepFailed("running worker_init_fn", error) from None
        owned = OwnedGenerators(job) if job.seeding == "batch" else None
        return _Started(job, Fetcher(job, Collator()), owned)
