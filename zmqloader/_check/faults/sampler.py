"""Draws a loader's first indices, and looks for indices that its sampler gives twice."""

import copy
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from zmqloader._base import torch_private
from zmqloader._check.faults.contents import label_index
from zmqloader._check.faults.results import Result, finding
from zmqloader._check.faults.trials import LEAST_BATCHES, MOST_SAMPLES, later_epoch
from zmqloader._ship.modules.user_code import is_library

_MOST_INDICES = 100_000
_MOST_SECONDS = 2.0


class SamplerFacts(NamedTuple):
    """What running the sampler by itself has shown."""

    results: list[Result]
    is_endless: bool  # Then one set of workers serves all the epochs.


def first_indices(loader: Any) -> list[Any]:
    """Return the indices of the first batches."""
    plan, samples = [], 0
    for indices in torch_private.index_sampler_of(loader):
        # A sampler may fill one list again and again, or give an iterator.
        plan.append(list(indices) if isinstance(indices, Iterator) else copy.copy(indices))
        samples += size_of(plan[-1], torch_private.is_batched(loader))
        if samples >= MOST_SAMPLES and len(plan) >= LEAST_BATCHES:
            break
    return plan


def size_of(indices: Any, is_batched: bool) -> int:
    return max(1, len(indices)) if is_batched else 1


def examine_sampler(loader: Any) -> SamplerFacts:
    """Run the sampler for two epochs, which changes it.

    An index may come twice from a library's sampler, from one that draws at random, and as padding.
    """
    from zmqloader._trainer.resume.sampler_state import SamplerParts
    from zmqloader._trainer.settings import length_of

    parts = SamplerParts.of(loader)
    batches, has_ended = _draw_epoch(loader)
    if not has_ended and length_of(parts.outer) is None:
        return SamplerFacts([], True)
    labels = [label for batch in batches for label in batch]
    unpadded = labels[: -len(batches[-1])] if has_ended and batches else labels
    own = [part for part in parts.chain if _is_users(part)]
    if len(set(unpadded)) == len(unpadded) or not own:
        return SamplerFacts([], False)
    with later_epoch(parts.chain, 1):
        is_random = any(a != b for a, b in zip(batches, _draw_epoch(loader)[0], strict=False))
    distinct = len(set(labels))
    pads = len(set(labels[:distinct])) == distinct > len(labels) / 2
    if is_random or pads or any(getattr(part, "replacement", False) for part in parts.chain):
        return SamplerFacts([], False)
    result = finding(
        "indices come twice in an epoch",
        (),
        f"the sampler, a {type(own[-1]).__name__}, has ranges that overlap or lists an index more "
        "than once. If that is meant, give it the attribute `replacement = True`.",
        f"Of its first {len(labels)} indices only {distinct} differ, in every epoch.",
    )
    return SamplerFacts([result], False)


def _is_users(sampler: Any) -> bool:
    return isinstance(sampler, list | tuple) or not is_library(type(sampler).__module__)


def _draw_epoch(loader: Any) -> tuple[list[list[str]], bool]:
    """Return the words for each batch's indices, and whether those are all of the epoch."""
    batches: list[list[str]] = []
    count, deadline = 0, time.monotonic() + _MOST_SECONDS
    for indices in torch_private.index_sampler_of(loader):
        each = islice(indices, _MOST_INDICES) if torch_private.is_batched(loader) else [indices]
        batches.append([label_index(index) for index in each])
        count += len(batches[-1]) or 1
        if count >= _MOST_INDICES or time.monotonic() > deadline:
            return batches, False
    return batches, True
