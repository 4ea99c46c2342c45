"""This is the part of a worker that runs the user's code: it starts the job and makes its batches.

It also sets up torch and OpenCV for use in a worker, if and when the dataset imports them.
"""

import os
import pickle
import re
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from zmqloader._base import torch_private
from zmqloader._base.import_hooks import when_imported
from zmqloader._codec.buffers import SMALLEST_POOLED, BufferPool
from zmqloader._codec.encoder import Payload, encode_batch
from zmqloader._codec.failures import describe_failure
from zmqloader._fetch.collate import Collator, accept_any_strides
from zmqloader._fetch.fetcher import Fetcher, StepFailed
from zmqloader._fetch.job import Job, StreamPosition
from zmqloader._fetch.progress import Progress, describe
from zmqloader._fetch.seeding import BatchSeed, seed_for_batch, seed_for_worker
from zmqloader._fetch.stores import StoreMap
from zmqloader._fetch.stream.reader import EndOfStream
from zmqloader._ship.loading import LoadedJob, TrainerSetup, load_joined
from zmqloader._ship.places import warn_of_missing_wrappers
from zmqloader._ship.shared_values import warn_if_written, write_shared_values
from zmqloader._wire.messages import Exhausted, Failed, Report, Result, Task
from zmqloader._workers.output import OutputCapture
from zmqloader._workers.prefetcher import Prefetcher

# After two attempts that died or were slow, the batch itself is the likely cause. From then on a
# worker first loads its samples one by one, so that a crash in `__getitems__` names the sample.
_ONE_BY_ONE_ATTEMPT = 2
# Libraries report a missing file with errors of many types.
_MISSING_FILE = re.compile(r"no such file|not exist|not found|n't find|not find", re.IGNORECASE)

T = TypeVar("T")


@dataclass
class _StartedJob:
    """A job that is ready to make batches: it is unpickled, and its `worker_init_fn` has run."""

    job: Job
    fetcher: Fetcher
    epoch: int | None = None  # the epoch for which an iterable dataset was last started


class BatchMaker:
    """Holds one worker's job, and turns each task into a reply. It uses no socket.

    The job is started by the first task, so that an error in doing so reaches the training loop as
    that task's error.
    """

    def __init__(self, worker_id: int, job: LoadedJob | None, in_pool: bool) -> None:
        self.buffers = BufferPool()
        self.progress = Progress()
        self.output: OutputCapture | None = None  # A worker forked from the trainer needs none.
        self._id = worker_id
        self._in_pool = in_pool
        self._joined = b""  # a spawned worker's job, until it is loaded
        self._loaded = job
        self._started: _StartedJob | None = None
        self._prefetcher: Prefetcher | None = None
        self._setup: TrainerSetup | None = None  # A worker forked from the trainer has none.
        self._applied_setup: TrainerSetup | None = None
        self._position = StreamPosition()  # where an iterable dataset is to start next
        # The epoch in which worker_init_fn raised for an iterable dataset. This worker's copy of
        # the dataset then gives no batches in that epoch.
        self._failed_epoch: int | None = None
        self._libraries = _LibrarySetup(self.buffers, worker_id)

    def load(self, joined: bytes) -> None:
        self._joined = joined

    def begin(self, num_workers: int, setup: TrainerSetup | None) -> None:
        self._libraries.num_workers, self._setup = num_workers, setup

    def read_ahead(self, runs: list[int]) -> None:
        """Start to fetch samples for later tasks. Those will report any error."""
        with suppress(Exception):
            if self._setup is not self._applied_setup:
                self._apply_setup()
            assert self._loaded is not None
            self._prefetcher = self._prefetcher or Prefetcher(StoreMap(self._loaded.job.dataset))
            self._prefetcher.queue.put(runs)

    def make(self, task: Task) -> tuple[Result | Failed | Exhausted, list[Payload]]:
        """Return the reply to a task, and the large arrays that must be sent after the reply."""
        if task.start:
            self._position = pickle.loads(task.start)
        try:
            if self._setup is not self._applied_setup:
                self.progress.enter("unpickling the dataset")
                self._run_step(self._apply_setup)
            self._started = self._started or self._start(task)
            description, payloads, report = self._make(self._started, task)
        except EndOfStream:
            stream = self._started.fetcher.stream if self._started else None
            return Exhausted(task.ticket, stream.next_origin() if stream else b""), []
        except StepFailed as failure:
            where = (
                f", in zmqloader worker {self._id} (pid {os.getpid()} on {socket.gethostname()})"
            )
            explanation = failure.explain(task.number, where) + self._advise(failure.error)
            return describe_failure(task.ticket, failure.error, explanation), []
        sizes = [payload.size for payload in payloads]
        return Result(task.ticket, description, sizes, list(report)), payloads

    def _make(self, started: _StartedJob, task: Task) -> tuple[bytes, list[Payload], Report]:
        job = started.job
        self.progress.enter("unpickling the sampler's indices")
        indices, repeats = self._run_step(pickle.loads, task.indices)
        self._libraries.publish_worker_info(task.base_seed + self._id, job.dataset)
        seed = BatchSeed(task.base_seed, task.epoch, task.rank, task.number)
        if job.seeding != "worker":
            if task.attempt >= _ONE_BY_ONE_ATTEMPT:
                started.fetcher.load_one_by_one(indices)
        elif job.iterable and started.epoch != task.epoch:
            started.epoch = task.epoch
            # An iterable dataset has no indices, so its tasks carry the shared seed instead.
            position, self._position = self._position, StreamPosition()
            started.fetcher.start_stream(position, shared_seed=indices)
        batch, report = started.fetcher.fetch(indices, seed, repeats)
        if self._setup is not None:
            self._run_step(warn_if_written)
        self.progress.enter("sending", job.name_samples, indices)
        return *self._run_step(encode_batch, batch, self.buffers), report

    def _run_step(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action`, and turn any error into a StepFailed that names the current step."""
        try:
            return action(*arguments)
        except Exception as error:
            raise StepFailed(describe(self.progress.step), error) from None

    def _apply_setup(self) -> None:
        """Load the job if need be, and make this process like the trainer was at `iter()`."""
        assert self._setup is not None
        if self._loaded is None:
            self._loaded, self._joined = load_joined(self._joined, self._setup), b""
        if self._loaded.error is not None:
            raise self._loaded.error
        if self.output is None:
            self._setup.settings.apply()
            self.output = OutputCapture(self._id, self._in_pool)
            warn_of_missing_wrappers()
        write_shared_values(self._setup.shared_values)
        self._applied_setup = self._setup

    def _advise(self, error: BaseException) -> str:
        """Return the sentences that say how this worker's machine may have caused an error."""
        host, advice = socket.gethostname(), self._loaded.hint if self._loaded else ""
        if isinstance(error, ModuleNotFoundError) and error.name:
            return f"{advice} Install {error.name!r} for {sys.executable} on {host}."
        text = " ".join(argument for argument in error.args if isinstance(argument, str))
        is_missing = isinstance(error, FileNotFoundError) or _MISSING_FILE.search(text)
        if self._in_pool and self._setup and is_missing and "working folder" not in text:
            advice += (
                f" The worker's working folder on {host} is {os.getcwd()}, and the trainer's is "
                f"{self._setup.folder}."
            )
        return advice

    def _start(self, task: Task) -> _StartedJob:
        """Seed the generators and run `worker_init_fn`. If that fails, the next task retries."""
        if task.epoch == self._failed_epoch:
            raise EndOfStream
        assert self._loaded is not None
        job: Job = self._loaded.job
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
        return _StartedJob(job, Fetcher(job, Collator(self.buffers), self.progress, self._id))


class _LibrarySetup:
    """Sets up torch and OpenCV for use in a worker, if and when the dataset imports them.

    It imports neither, so a spawned worker whose dataset does without torch stays small.
    """

    def __init__(self, buffer_pool: BufferPool, worker_id: int) -> None:
        self.num_workers = 0
        self._buffer_pool = buffer_pool
        self._id = worker_id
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
        torch_private.set_worker_info(
            id=self._id, num_workers=self.num_workers, seed=seed, dataset=dataset
        )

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
