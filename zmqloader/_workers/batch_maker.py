"""This is the part of a worker that runs the user's code: it loads jobs and makes their batches.

It also sets up torch and OpenCV for use in a worker, if and when the dataset imports them.
"""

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

# After two attempts that died or were slow, the batch itself is the likely cause. From then on a
# worker first loads its samples one by one, so that a crash in `__getitems__` names the sample.
_ONE_BY_ONE_ATTEMPT = 2

T = TypeVar("T")


@dataclass
class _StartedJob:
    """A job that is ready to make batches: it is unpickled, and its `worker_init_fn` has run."""

    job: Job
    fetcher: Fetcher
    owned: OwnedGenerators | None  # None unless each batch is seeded
    epoch: int | None = None  # the epoch for which an iterable dataset was last started


class BatchMaker:
    """Holds one worker's jobs, and turns each task into a reply. It uses no socket.

    A job is unpickled and started by its first task, so that an error in doing so reaches the
    training loop as that task's error.
    """

    def __init__(self, worker_id: int, num_workers: int, jobs: Mapping[bytes, Job]) -> None:
        self.buffers = BufferPool()
        self.progress = Progress()
        self._id = worker_id
        self._code = CodeSpaces()
        self._hints: dict[bytes, str] = {}  # by job, text that is added to its errors
        self._jobs: dict[bytes, bytes | Job | _StartedJob] = dict(jobs)
        # The epoch in which worker_init_fn raised for an iterable dataset. This worker's copy of
        # the dataset then gives no batches in that epoch.
        self._failed_epoch: int | None = None
        self._has_garbage = False
        self._libraries = _LibrarySetup(self.buffers, worker_id, num_workers)

    def load(self, digest: bytes, pickled: bytes) -> None:
        self._jobs[digest] = pickled

    def unload(self, digest: bytes) -> None:
        self._jobs.pop(digest, None)
        self._code.remove(digest)
        self._hints.pop(digest, None)
        self._libraries.publish_worker_info(0, None)
        self.progress.enter("waiting for a task")  # the last step would keep the dataset alive
        self._has_garbage = True

    def forget_code(self) -> None:
        self._code.forget_unused()
        self._has_garbage = True

    def free_unused_memory(self) -> None:
        """Free spare buffers and unloaded datasets. Call this when the worker is idle."""
        self.buffers.trim()
        if self._has_garbage:  # an unloaded dataset may be in a reference cycle
            self._has_garbage = False
            gc.collect()

    def make(self, task: Task) -> tuple[Result | Failed | Exhausted, list[Payload]]:
        """Return the reply to a task, and the large arrays that must be sent after the reply."""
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
            # An iterable dataset has no indices, so its tasks carry the shared seed instead.
            started.fetcher.start_stream(shared_seed=indices)
        batch, report = started.fetcher.fetch(indices, seed)
        self.progress.enter("sending", job.name_samples, indices)
        return *self._run_step(encode_batch, batch, self.buffers), report

    def _run_step(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action`, and turn any error into a StepFailed that names the current step."""
        try:
            return action(*arguments)
        except Exception as error:
            raise StepFailed(describe(self.progress.step), error) from None

    def _started_job(self, task: Task) -> _StartedJob:
        """Return the task's job, starting it if need be. If that fails, the next task retries."""
        known = self._jobs[task.job]
        if not isinstance(known, _StartedJob):
            known = self._jobs[task.job] = self._start(known, task)
        return known

    def _unpickle(self, digest: bytes, pickled: bytes) -> Job:
        """Load the two pickles of a PickledJob: the user's modules, if any, and then the job."""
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
        """Unpickle a job, seed the global generators, and run the job's `worker_init_fn`."""
        if task.epoch == self._failed_epoch:
            raise EndOfStream
        self.progress.enter("unpickling the dataset")
        job = self._run_step(self._unpickle, task.job, known) if isinstance(known, bytes) else known
        if job.seeding == "worker":
            seed_for_worker(task.base_seed, self._id)
        else:  # no batch has a negative number, so these seeds differ from every batch's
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
    """Sets up torch and OpenCV for use in a worker, if and when the dataset imports them.

    It imports neither, so a spawned worker whose dataset does without torch stays small.
    """

    def __init__(self, buffer_pool: BufferPool, worker_id: int, num_workers: int) -> None:
        self._buffer_pool = buffer_pool
        self._identity = {"id": worker_id, "num_workers": num_workers}
        self._seed_and_dataset: tuple[int, Any] = (0, None)
        when_imported("torch", self._prepare_torch)
        # This turns OpenCV's threads off. Asking for 1 thread would hang after a fork.
        when_imported("cv2", lambda cv2: cv2.setNumThreads(0))

    def publish_worker_info(self, seed: int, dataset: Any) -> None:
        """Make `torch.utils.data.get_worker_info()` return this seed and dataset."""
        if seed != self._seed_and_dataset[0] or dataset is not self._seed_and_dataset[1]:
            self._seed_and_dataset = seed, dataset
            when_imported("torch", self._publish)

    def _publish(self, _torch: Any) -> None:
        seed, dataset = self._seed_and_dataset
        torch_private.set_worker_info(**self._identity, seed=seed, dataset=dataset)

    def _prepare_torch(self, torch: Any) -> None:
        """Limit torch to one thread, and adapt its `default_collate` to this worker.

        In a worker, `default_collate` stacks into shared memory. Here it gets the buffers that
        batches are sent from instead, and it accepts flipped arrays.
        """

        def new_unshared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
            if size < SMALLEST_POOLED or torch.device(device).type != "cpu":
                return cls(size, device=device)
            return torch.from_numpy(self._buffer_pool.take(size)).untyped_storage()

        torch.set_num_threads(1)
        torch_private.replace_shared_allocator(new_unshared)
        accept_any_strides()
