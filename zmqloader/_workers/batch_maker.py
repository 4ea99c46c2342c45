"""The part of a worker that runs the user's code: it loads jobs, and makes their batches."""

import gc
import io
import logging
import os
import pickle
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from zmqloader._base import torch_private
from zmqloader._base.import_hooks import when_imported
from zmqloader._codec.buffers import SMALLEST_POOLED, BufferPool
from zmqloader._codec.encoder import Payload, encode_batch
from zmqloader._codec.failures import describe_failure
from zmqloader._fetch.collate import Collator, accept_any_strides
from zmqloader._fetch.fetcher import Fetcher, StepFailed
from zmqloader._fetch.generators import OwnedGenerators
from zmqloader._fetch.job import Job
from zmqloader._fetch.progress import Progress, describe
from zmqloader._fetch.seeding import BatchSeed, seed_for_batch, seed_for_worker
from zmqloader._fetch.streams import EndOfStream
from zmqloader._ship.importer import CodeSpace, CodeSpaces
from zmqloader._wire.messages import Exhausted, Failed, Report, Result, Task
from zmqloader._workers.processes import STALE_CODE, finish_and_exit

logger = logging.getLogger("zmqloader")

_ONE_BY_ONE_ATTEMPT = 2  # by then the batch itself is the likely cause

T = TypeVar("T")


@dataclass
class _StartedJob:
    job: Job
    fetcher: Fetcher
    owned: OwnedGenerators | None  # None unless each batch is seeded
    epoch: int | None = None  # of the stream that is being read


class BatchMaker:
    def __init__(self, worker_id: int, num_workers: int, jobs: Mapping[bytes, Job]) -> None:
        self.buffers = BufferPool()
        self.progress = Progress()
        self._id = worker_id
        self._code = CodeSpaces()
        self._hints: dict[bytes, str] = {}  # by job, for its errors
        self._jobs: dict[bytes, bytes | Job | _StartedJob] = dict(jobs)
        self._failed_epoch: int | None = None  # in which a stream's worker_init_fn raised
        self._has_garbage = False
        self._libraries = _LibrarySetup(self.buffers, worker_id, num_workers)

    def load(self, digest: bytes, pickled: bytes) -> None:
        self._jobs[digest] = pickled

    def unload(self, digest: bytes) -> None:
        self._jobs.pop(digest, None)
        self._code.remove(digest)
        self._hints.pop(digest, None)
        self._libraries.publish_worker_info(0, None)
        self.progress.enter("waiting for a task")  # the last step refers to its dataset
        self._has_garbage = True

    def forget_code(self) -> None:
        self._code.forget_unused()
        self._has_garbage = True

    def free_unused_memory(self) -> None:
        """Call when idle."""
        self.buffers.trim()
        if self._has_garbage:  # a dataset may be in a cycle
            self._has_garbage = False
            gc.collect()

    def make(self, task: Task) -> tuple[Result | Failed | Exhausted, list[Payload]]:
        self._code.activate(task.job)
        try:
            description, payloads, report = self._make(self._started_job(task), task)
        except EndOfStream:
            return Exhausted(task.ticket), []
        except StepFailed as failure:
            host = socket.gethostname()
            where = f", in zmqloader worker {self._id} (pid {os.getpid()} on {host})"
            explanation = failure.explain(task.number, where) + self._hints.get(task.job, "")
            if isinstance(failure.error, ModuleNotFoundError) and failure.error.name:
                explanation += f" Install {failure.error.name!r} for {sys.executable} on {host}."
            return describe_failure(task.ticket, failure.error, explanation), []
        sizes = [payload.size for payload in payloads]
        return Result(task.ticket, description, sizes, list(report)), payloads

    def _make(self, started: _StartedJob, task: Task) -> tuple[bytes, list[Payload], Report]:
        job = started.job
        self.progress.enter("unpickling the sampler's indices")
        indices = self._run_step(pickle.loads, task.indices)
        self._libraries.publish_worker_info(task.base_seed + self._id, job.dataset)
        seed = BatchSeed(task.base_seed, task.epoch, task.rank, task.number)
        if started.owned is not None:
            if task.attempt >= _ONE_BY_ONE_ATTEMPT:
                started.fetcher.load_one_by_one(indices)
            seed_for_batch(seed)
            started.owned.seed(seed)
        elif job.iterable and started.epoch != task.epoch:
            started.epoch = task.epoch
            started.fetcher.start_stream(shared_seed=indices)
        batch, report = started.fetcher.fetch(indices, seed)
        self.progress.enter("sending", job.name_samples, indices)
        return *self._run_step(encode_batch, batch, self.buffers), report

    def _run_step(self, action: Callable[..., T], *arguments: Any) -> T:
        try:
            return action(*arguments)
        except Exception as error:
            raise StepFailed(describe(self.progress.step), error) from None

    def _started_job(self, task: Task) -> _StartedJob:
        known = self._jobs[task.job]
        if not isinstance(
            known, _StartedJob
        ):  # a start that fails is tried again with the next task
            known = self._jobs[task.job] = self._start(known, task)
        return known

    def _unpickle(self, digest: bytes, pickled: bytes) -> Job:
        stream = io.BytesIO(pickled)
        code = pickle.load(stream)
        space = None if code is None else self._code.add(digest, code)
        try:
            job: Job = pickle.load(stream)
        except Exception as error:
            self._make_way_if_stale(error)
            raise
        if space is not None:
            self._import_side_effect_modules(space, digest)
        return job

    def _import_side_effect_modules(self, space: CodeSpace, digest: bytes) -> None:
        for name, error in space.import_side_effect_modules():
            self._make_way_if_stale(error)
            self._hints[digest] = f" The module {name} failed to import there: {error!r}."
            logger.warning("zmqloader: the job's module %s failed to import: %r", name, error)

    def _make_way_if_stale(self, error: BaseException) -> None:
        """Some registries refuse a name that an earlier run has left in them."""
        if self._code.has_leftovers and not isinstance(error, ModuleNotFoundError):
            finish_and_exit(STALE_CODE)

    def _start(self, known: bytes | Job, task: Task) -> _StartedJob:
        if task.epoch == self._failed_epoch:
            raise EndOfStream
        self.progress.enter("unpickling the dataset")
        job = self._run_step(self._unpickle, task.job, known) if isinstance(known, bytes) else known
        if job.seeding == "worker":
            seed_for_worker(task.base_seed, self._id)
        else:  # batch numbers are never negative, so these seeds are the worker's own
            seed_for_batch(BatchSeed(task.base_seed, task.epoch, task.rank, -1 - self._id))
        self._libraries.publish_worker_info(task.base_seed + self._id, job.dataset)
        if job.worker_init_fn is not None:
            self.progress.enter("running worker_init_fn")
            self._failed_epoch = task.epoch if job.iterable else None
            self._run_step(job.worker_init_fn, self._id)
            self._failed_epoch = None
        owned = OwnedGenerators(job) if job.seeding == "batch" else None
        return _StartedJob(
            job, Fetcher(job, Collator(self.buffers), self.progress, self._id), owned
        )


class _LibrarySetup:
    def __init__(self, buffer_pool: BufferPool, worker_id: int, num_workers: int) -> None:
        self._buffer_pool = buffer_pool
        self._identity = {"id": worker_id, "num_workers": num_workers}
        self._seed_and_dataset: tuple[int, Any] = (0, None)
        when_imported("torch", self._prepare_torch)
        when_imported("cv2", lambda cv2: cv2.setNumThreads(0))  # 1 hangs after a fork

    def publish_worker_info(self, seed: int, dataset: Any) -> None:
        """Make `torch.utils.data.get_worker_info()` answer."""
        if seed != self._seed_and_dataset[0] or dataset is not self._seed_and_dataset[1]:
            self._seed_and_dataset = seed, dataset
            when_imported("torch", self._publish)

    def _publish(self, _torch: Any) -> None:
        seed, dataset = self._seed_and_dataset
        torch_private.set_worker_info(**self._identity, seed=seed, dataset=dataset)

    def _prepare_torch(self, torch: Any) -> None:
        def new_unshared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
            if size < SMALLEST_POOLED or torch.device(device).type != "cpu":
                return cls(size, device=device)
            return torch.from_numpy(self._buffer_pool.take(size)).untyped_storage()

        torch.set_num_threads(1)
        torch_private.replace_shared_allocator(new_unshared)
        accept_any_strides()
