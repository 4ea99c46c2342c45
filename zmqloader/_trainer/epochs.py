"""The two ways to get one epoch's batches into host memory: from workers, or in this process."""

import random
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from zmqloader._pool.collate import Collator
from zmqloader._pool.job import Job, StepFailed
from zmqloader._pool.seeding import BatchSeed, run_seeded
from zmqloader._trainer.decoder import decode_batch
from zmqloader._trainer.engine import Engine
from zmqloader._trainer.receiver import Arrival
from zmqloader._trainer.resources import Resources
from zmqloader._trainer.switchboard import EpochSeed, Outcome
from zmqloader._wire.buffers import BufferPool
from zmqloader._wire.encoder import AsTensor, Stack
from zmqloader._wire.failures import add_context, restore_failure
from zmqloader._wire.messages import Failed

NOT_READY = object()


class WorkerEpoch:
    def __init__(self, resources: Resources, engine: Engine, timeout: float) -> None:
        self._engine: Engine | None = engine
        self._timeout = timeout
        self._pinned = engine.memory.pinned
        self._return_engine = weakref.finalize(self, resources.return_engine, engine)

    def next_batch(self) -> Any:
        outcome = self._engine.take(self._timeout) if self._engine else None
        if outcome is None:
            self.close()
            raise StopIteration
        return self._open(outcome)

    def next_batch_if_ready(self) -> Any:
        outcome = self._engine.take_if_ready() if self._engine else None
        return NOT_READY if outcome is None else self._open(outcome)

    def close(self) -> None:
        self._engine = None
        self._return_engine()

    def _open(self, outcome: Outcome) -> Any:
        if isinstance(outcome, Arrival):
            return decode_batch(outcome.description, outcome.buffers, self._pinned)
        raise restore_failure(outcome) if isinstance(outcome, Failed) else outcome


class InProcessEpoch:
    def __init__(self, job: Job, seed: EpochSeed, sampler: Iterator[Any]) -> None:
        self._job = job
        self._seed = seed
        self._numbered = enumerate(sampler)
        self._collate = Collator(partial(_make_tensor, BufferPool()))

    def next_batch(self) -> Any:
        number, indices = next(self._numbered)
        try:
            with _generators_restored():
                return run_seeded(
                    BatchSeed(*self._seed, number),
                    lambda: self._job.make_batch(indices, self._collate),
                )
        except StepFailed as failure:
            step, error = failure.step, failure.error
        raise add_context(error, f"Raised while {step} for batch {number}.")

    def next_batch_if_ready(self) -> Any:
        return NOT_READY

    def close(self) -> None:
        self._numbered = enumerate(())


def _make_tensor(pool: BufferPool, recipe: AsTensor | Stack) -> torch.Tensor:
    if isinstance(recipe, AsTensor):
        return torch.from_numpy(recipe.array)
    buffer = pool.take(recipe.size)
    recipe.write(slice(None), buffer)
    return torch.from_numpy(buffer).view(getattr(torch, recipe.dtype)).view(recipe.shape)


@contextmanager
def _generators_restored() -> Iterator[None]:
    """Keeps the per-batch seeds away from the model. OpenCV's state cannot be read."""
    for_python, for_numpy = random.getstate(), np.random.get_state(legacy=False)
    for_torch = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(for_python)
        np.random.set_state(for_numpy)
        torch.set_rng_state(for_torch)
