"""Tests an IterableDataset, by reading its start with other seeds, worker counts and epochs.

A stream's samples have no indices, so they are told apart by the fields that are not random.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import Any

from zmqloader._check.faults.contents import find_constant, find_equal, key_of
from zmqloader._check.faults.draws import in_step, repeated_draws
from zmqloader._check.faults.results import Result, finding, note
from zmqloader._check.faults.trials import (
    Batch,
    Epoch,
    Sample,
    Trial,
    by_worker,
    differing,
    digest_of,
    samples_of,
)
from zmqloader._fetch.object_graph import find_objects

Key = tuple[int | None, ...]

_LEAST_VALUES = 4
_MANY_VALUES = 32
_LEAST_TURNS = 24  # Labels that change this often do not agree by chance.
_MOSTLY = 0.9
_LEAST_SHARED = 0.25  # This share of two workers' first samples is not equal by chance.

_SHARDING = "Give each worker its own part, by the id and num_workers of get_worker_info()."


def examine_stream(real: Trial, epoch: Epoch) -> Iterator[Result]:
    """`real` is the trial that reads the loader as the program would, and has given `epoch`."""
    samples = samples_of(epoch.batches)
    if constant := list(find_constant(samples)):
        yield from constant
        return
    reseeded, next_epoch = real.like(seed=2).run_epochs(2)
    others = samples_of(reseeded.batches)
    resamples = bool(find_objects({"dataset": real.job.dataset}, _resamples))
    results = []
    if real.workers > 1 and not resamples:
        results = list(_test_workers(real, epoch, others, samples_of(next_epoch.batches)))
    yield from results
    # A stream that draws with replacement gives other samples with another seed.
    is_fixed = Counter(map(key_of, samples)) == Counter(map(key_of, others))
    if epoch.is_whole and is_fixed and not (results or resamples):
        yield from find_equal(samples)
    yield from _test_epochs(real, reseeded, next_epoch)


def _resamples(value: Any) -> bool:
    """Return True for WebDataset's lists of shards that draw with replacement."""
    return type(value).__name__.startswith("ResampledShard")


def _values(samples: list[Sample], name: str) -> set[int | None]:
    return {digest_of(sample, name) for sample in samples}


def _tally(samples: list[Sample], name: str) -> Counter[int | None]:
    return Counter(digest_of(sample, name) for sample in samples)


def _stable_fields(samples: list[Sample], reseeded: list[Sample]) -> list[str]:
    """Return the fields that have mostly the same values under both seeds, in any order."""
    stable = []
    for name in samples[0]:
        ours, theirs = _values(samples, name), _values(reseeded, name)
        if len(ours) > 1 and len(ours & theirs) >= min(len(ours), len(theirs)) / 2:
            stable.append(name)
    return stable


def _test_workers(
    real: Trial, epoch: Epoch, reseeded: list[Sample], later: list[Sample]
) -> Iterator[Result]:
    """`reseeded` are the samples under another seed, and `later` those of a second epoch."""
    samples = samples_of(epoch.batches)
    (single,) = real.like(workers=1).run_epochs(1)
    stable = _stable_fields(samples, reseeded)
    if shared := _find_shared(epoch, single, stable or list(samples[0])):
        yield shared
        return
    if epoch.is_whole and single.is_whole:
        # A random label takes the same few values under any seed, but not equally often.
        stable = [
            name
            for name in stable
            if _tally(samples, name) == _tally(reseeded, name)
            or len(_values(samples, name)) >= _MANY_VALUES
        ]
        fixed = [name for name in _stable_fields(samples, later) if name in stable]
        yield from _compare_counts(real, samples, samples_of(single.batches), stable, fixed)
    for one, other in pairwise(by_worker(epoch.batches)):
        if fields := _irregular_fields(one[: len(other)]) - differing(one, other):
            yield repeated_draws("workers", fields, in_step(one, other), real)
            break


def _find_shared(epoch: Epoch, single: Epoch, names: list[str]) -> Result | None:
    """Report samples that several workers give, as judged by the named fields."""

    def keys(batches: list[Batch]) -> list[Key]:
        return [tuple(digest_of(one, name) for name in names) for one in samples_of(batches)]

    def copies(batches: list[Batch]) -> int:
        return len(keys(batches)) - len(set(keys(batches)))

    workers, total = by_worker(epoch.batches), len(keys(epoch.batches))
    shared, natural = copies(epoch.batches) - sum(map(copies, workers)), copies(single.batches)
    least = natural + 1 if epoch.is_whole and single.is_whole else _LEAST_SHARED * total
    if natural <= (1 - _MOSTLY) * len(keys(single.batches)) and shared >= least:
        seen = f"{shared} of the {total} samples that were read also came from another worker."
    elif any(
        _in_same_order(keys(one), keys(other))
        or (len(set(keys(one))) >= _LEAST_VALUES and not differing(one, other))
        for one, other in combinations(workers, 2)
    ):
        seen = "Two workers give the same values in the same order."
    else:
        return None
    cause = f"several workers read the same samples, or draw them with one seed. {_SHARDING}"
    return finding("samples come twice", names, cause, seen)


def _in_same_order(first: list[Key], second: list[Key]) -> bool:
    """Return True if both begin alike, in an order that is neither a cycle nor a few long runs."""
    keys = first[: len(second)]
    return (
        keys == second[: len(keys)]
        and sum(one != other for one, other in pairwise(keys)) >= _LEAST_TURNS
        and not any(keys[period:] == keys[:-period] for period in range(1, len(keys) // 2 + 1))
    )


def _compare_counts(
    real: Trial, many: list[Sample], one: list[Sample], stable: list[str], fixed: list[str]
) -> Iterator[Result]:
    """Compare whole epochs of several workers and of one. `fixed` fields ignore the epoch too."""
    from zmqloader._trainer.ranks import rank_and_size

    what = "samples depend on the worker count"
    slack = real.workers * ((real.job.batch_size or 1) - 1) * real.job.drop_last  # for each worker
    excess = abs(len(many) - len(one)) - slack
    seen = f"An epoch has {len(many)} samples with {real.workers} workers, {len(one)} with one."
    pairs = {name: (_values(many, name), _values(one, name)) for name in stable}
    ids = [
        (a, b)
        for a, b in pairs.values()
        if len(a) >= _MOSTLY * len(many) and len(b) >= _MOSTLY * len(one)
    ]
    has_same_items = any(a <= b or b <= a for a, b in ids)
    # A rank's part may have any length, and a worker that packs may drop a last partial sample.
    may_be_regrouped = rank_and_size()[1] > 1 or (bool(ids) and excess <= real.workers)
    changed = [name for name in fixed if pairs[name][0] != pairs[name][1]]
    if excess > 0 and not stable:
        seen += " Every field is random, so that is right only if the samples are made up."
        yield note("the length of an epoch depends on the worker count", detail=seen)
    elif excess > 0 and (has_same_items or not may_be_regrouped):
        cause = f"the workers' parts overlap, or leave samples out. {_SHARDING}"
        yield finding(what, (), cause, seen)
    elif has_same_items:
        fields = [name for name in changed if len(pairs[name][0]) == len(pairs[name][1])]
        if fields and not slack:
            cause = "the dataset uses get_worker_info() for more than choosing its part."
            yield finding(what, fields, cause)
    elif excess > 0 or (ids and changed):
        seen += " That is right if each worker packs its part, or if the ranks' parts change."
        yield note("another worker count gives other samples", changed, seen)


def _irregular_fields(batches: list[Batch]) -> set[str]:
    """Return the fields that seldom repeat a value, other than those that count up."""
    samples, fields = samples_of(batches), set()
    for name in samples[0] if len(samples) >= 2 * _LEAST_VALUES else ():
        fills = [sample[name].fill if name in sample else None for sample in samples]
        numbers = [fill.real for fill in fills if fill is not None]
        counts_up = len(numbers) == len(samples) and numbers == sorted(numbers)
        if len(_values(samples, name)) >= _MOSTLY * len(samples) and not counts_up:
            fields.add(name)
    return fields


def _test_epochs(real: Trial, first: Epoch, second: Epoch) -> Iterator[Result]:
    if first.is_whole and first.batches and not second.batches:
        cause = "the dataset keeps one iterator, which is used up. Make a new one in __iter__."
        yield finding("the second epoch is empty", (), cause)
    if not (first.batches and second.batches):
        return
    ours, theirs = by_worker(first.batches)[0], by_worker(second.batches)[0]
    if not (generators := in_step(ours, theirs)):
        return
    # If workers that go on also repeat their draws, the dataset sets the seed on purpose.
    kept = (by_worker(one.batches) for one in real.like(persistent=True).run_epochs(2))
    if in_step(*(workers[0] if workers else [] for workers in kept)):
        detail = "The dataset seeds a generator as it starts. That suits validation, not training."
        yield note("every epoch gets the same draws", detail=detail)
    else:
        fields = _irregular_fields(ours) - differing(ours, theirs)
        yield repeated_draws("epochs", fields, generators, real)
