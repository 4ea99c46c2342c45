"""Implements `ZmqLoader.replay`, which makes an earlier batch again in this process."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from zmqloader._base.errors import ZmqLoaderError
from zmqloader._fetch.generators import restored
from zmqloader._fetch.job import Job
from zmqloader._trainer.batch import BatchIndices
from zmqloader._trainer.engine.epochs import InProcessEpoch
from zmqloader._trainer.engine.turns import Turn
from zmqloader._trainer.resume.history import History
from zmqloader._trainer.resume.index_stream import IndexStream, SamplerRecord, as_literal
from zmqloader._trainer.resume.sampler_state import SamplerParts
from zmqloader._trainer.settings import EpochSeed

_LONGEST_INDICES = 4000  # an error quotes a batch's indices only up to this many characters


def replay(
    loader: Any,
    job: Job,
    history: History,
    number: int | None,
    epoch: int | None,
    seed: tuple[int, int, int] | None,
    indices: Any,
    repeats: Sequence[int],
) -> Any:
    """Make a batch from the given seed and indices, or else from the loader's history."""
    if job.seeding == "worker":
        raise ZmqLoaderError(
            "replay() needs a map-style dataset and seeding='batch' or 'sample'. Otherwise a batch "
            "depends on all that its worker did before."
        )
    if seed is not None and indices is not None and number is not None:
        return _make_batch(
            job, EpochSeed(*seed), BatchIndices(number, indices, repeats=(*repeats,))
        )
    if seed is not None or indices is not None:
        raise TypeError("replay() takes a batch, seed and indices together, as an error gives them")
    if history.current is not None and epoch is None:
        epoch = history.current.epoch
        number = history.current.last_asked if number is None else number
    if number is None or epoch is None:
        raise ZmqLoaderError("there is no batch to replay yet. Say which: replay(batch, epoch=...)")
    if (past := history.past_epoch(epoch)) is None:
        raise ZmqLoaderError(f"this loader has not run epoch {epoch}, or no longer knows of it")
    return _make_batch(
        job, past.seed, _find_indices(loader, job, past.sampler_record, number, epoch)
    )


def how_to_replay(epoch: int, seed: EpochSeed, batch_indices: BatchIndices) -> str:
    """Return the sentence, added to a batch's error, that gives the call to make it again."""
    where, text = f"epoch={epoch}", ascii(as_literal(batch_indices.indices))
    with suppress(ValueError, SyntaxError):  # an index of an unknown type prints as Ellipsis
        if len(text) <= _LONGEST_INDICES and ast.literal_eval(text) is not None:
            where = f"seed={tuple(seed)}, indices={text}"
            where += f", repeats={batch_indices.repeats}" if batch_indices.repeats else ""
    return (
        f"To make this batch again under a debugger: loader.replay({batch_indices.number}, {where})"
    )


def _make_batch(job: Job, seed: EpochSeed, batch_indices: BatchIndices) -> Any:
    return InProcessEpoch(job, seed, iter([batch_indices])).next_batch().batch


def _find_indices(
    loader: Any, job: Job, sampler_record: SamplerRecord, number: int, epoch: int
) -> BatchIndices:
    """Run a copy of the sampler up to a batch, as the original may be in the middle of an epoch."""
    try:
        parts = SamplerParts.of(loader, counts_repeats=job.seeding == "sample").copy()
    except Exception as error:
        raise ZmqLoaderError(f"replay() needs a copy of the sampler, and {error!r}") from error
    with Turn(seeds=True), restored(parts.global_generators.values()):
        batch_indices = IndexStream(parts).find_batch(sampler_record, number)
    if batch_indices is None:
        raise ZmqLoaderError(f"epoch {epoch} had no batch {number}, or not since it was resumed")
    return batch_indices
