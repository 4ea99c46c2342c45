"""Tests a map-style dataset, by reading the same few batches under different conditions."""

import math
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

from zmqloader._check.faults.contents import distinct_samples, find_constant, find_equal
from zmqloader._check.faults.draws import in_step, repeated_draws, same_globals
from zmqloader._check.faults.fixed_seeds import find_fixed_seeds
from zmqloader._check.faults.results import Result, finding, note
from zmqloader._check.faults.sampler import size_of
from zmqloader._check.faults.trials import SKIP, Batch, Trial, by_worker, changes, differing

_GROUP_SAMPLES = 16
_REREAD_SAMPLES = 32
_LEAST_CHANGES = 5  # Two workers might make fewer changes to a field in the same way by chance.
_MOST_WORKERS = 4

_WORKER_CAUSE = (
    "the dataset or worker_init_fn uses get_worker_info() to choose or change the data. The loader "
    "divides the indices between the workers itself."
)


def examine_map_style(real: Trial, batches: list[Batch]) -> Iterator[Result]:
    """`real` is the trial that reads the loader as the program would, and has given `batches`."""
    samples = distinct_samples(batches, real.job.batched)
    reseeded = real.like(seed=2)
    constant = list(
        find_constant(samples, lambda: distinct_samples(reseeded.run(), real.job.batched))
    )
    yield from constant
    groups = _groups(real.plan, real.job.batched)
    real = real.like(plan=groups[0], may_end_early=False)
    # A loader is never given more workers than it has, as its dataset may hold a pipe or a socket.
    other_count = real.like(workers=min(real.workers, 1))
    dependent: set[str] = set()
    repeats: list[Result] = []
    if real.seeding == "worker":
        with_other_count = other_count.run()
        seeded = differing(with_other_count, other_count.like(seed=2).run())
        explained = yield from find_fixed_seeds(_test_history(real, groups, seeded))
        if real.workers:
            each, next_epoch = _read_in_rounds(real, 2)
            repeats = list(_find_repeats(real, each, next_epoch, explained))
            dependent = _depend_on_worker(real, each, with_other_count) - seeded
    else:
        explained = yield from find_fixed_seeds(_test_history(real, groups, set()))
        if real.workers > 1:
            plan = [batch.indices for batch in batches[:_MOST_WORKERS]]
            dependent = differing(batches, other_count.like(plan=plan).run())
            # Only seeding="worker" lets us choose the worker for a batch.
            (each,) = _read_in_rounds(real.like(seeding="worker"), 1)
            dependent |= _depend_on_worker(real, each, each[0])
    if fields := dependent - explained:
        yield finding("samples depend on the worker count", fields, _WORKER_CAUSE)
    yield from repeats
    if not (constant or repeats) and real.job.substitutes is None:  # Each explains equal samples.
        yield from find_equal(samples)


def _groups(plan: Any, is_batched: bool) -> list[list[Any]]:
    """Split off three runs of batches that each have a few samples. The later may be empty."""
    batches = iter(plan)
    groups: list[list[Any]] = [[], [], []]
    for group in groups:
        for indices in batches:
            group.append(indices)
            if _count(group, is_batched) >= _GROUP_SAMPLES:
                break
    return groups


def _count(group: Any, is_batched: bool) -> int:
    return sum(size_of(indices, is_batched) for indices in group)


def _test_history(
    real: Trial, groups: list[list[Any]], seeded: set[str]
) -> Generator[Result, None, set[str]]:
    """Read the first group with fixed seeds: first of all, after itself and after other groups.

    This returns the fields that it has reported. `seeded` are those that vary with a worker's seed.
    """
    first, second, third = groups
    longest, fixed = max(map(len, groups)), real.like(workers=min(real.workers, 1), seeding="batch")

    def read_after(group: list[Any]) -> tuple[list[Batch], list[Batch]]:
        batches = fixed.like(plan=[*group, *[SKIP] * (longest - len(group)), *first]).run()
        return batches[: len(group)], batches[len(group) :]

    alone = read_after([])[1]
    unseeded = differing(alone, read_after([])[1])
    (itself, after_itself), (others, after_others) = read_after(first), read_after(second)
    yield from _find_reseeding(itself, others, alone)
    # A difference counts only if it can be repeated, as a rare random change may have been missed.
    on_itself, on_others = differing(alone, after_itself), differing(alone, after_others)
    if on_itself - unseeded:
        unseeded |= differing(after_itself, read_after(first)[1])
    if on_others - unseeded:
        unseeded |= differing(after_others, read_after(second)[1])
        on_others |= differing(alone, read_after(third)[1])
    on_itself, on_others = on_itself - on_others - unseeded, on_others - unseeded

    if unseeded:
        what = "samples differ between two runs with the same seed"
        cause = (
            "the dataset reads the clock, or makes a generator without a seed, as "
            "np.random.default_rng() does. Neither replay() nor a resumed run can repeat them."
        )
        is_promised = real.seeding != "worker"
        yield finding(what, unseeded, cause) if is_promised else note(what, unseeded)
    what = "samples depend on what was read before"
    if on_itself:
        cause = (
            "reading a sample changes it. A transform works in place on data that the dataset "
            "keeps, or a cache holds a random result. Copy the data before you change it."
        )
        yield finding(what, on_itself, cause)
    if fields := on_others - seeded:
        cause = (
            "the dataset or collate_fn keeps something from one sample to the next: a counter, a "
            "buffer, a position in a file, or a generator that zmqloader cannot seed."
        )
        yield finding(what, fields, cause)
    elif on_others:
        detail = 'A mosaic\'s buffer does that. It would matter under seeding="batch".'
        yield note(f"random {what}", on_others, detail)
    return unseeded | on_itself | on_others


def _find_reseeding(
    itself: list[Batch], others: list[Batch], later: list[Batch]
) -> Iterator[Result]:
    """Report a global generator that ends in one state, although each batch had its own seed."""
    if not (generators := same_globals(itself[0], later[0])):
        return
    rest = [*itself[1:], *others]
    different = [batch for batch in rest if batch.samples[-1:] != itself[0].samples[-1:]]
    # The other group had the same seeds as the first, so its unused generators match too.
    matching = same_globals(itself[0], different[-1]) if different else []
    if always := [words for words in generators if words in matching]:
        cause = f"the dataset or collate_fn seeds {always[0]} with a constant. Remove that call."
        seen = "It affects every field that draws from that generator."
        yield finding("draws repeat in every batch", (), cause, seen)
    else:
        detail = f"The dataset seeds {generators[0]} itself. That suits validation, not training."
        yield note("a sample gets the same draws in every epoch", detail=detail)


def _read_in_rounds(real: Trial, epochs: int) -> list[list[list[Batch]]]:
    """Have every worker read the plan several times. Return the batches by epoch and by worker."""
    workers = min(real.workers, _MOST_WORKERS)
    rounds = 1 + math.ceil(_REREAD_SAMPLES / _count(real.plan, real.job.batched))
    plan = [indices for indices in list(real.plan) * rounds for _ in range(workers)]
    trial = real.like(plan=plan, workers=workers)
    return [by_worker(epoch.batches) for epoch in trial.run_epochs(epochs)]


def _find_repeats(
    real: Trial, each: list[list[Batch]], next_epoch: list[list[Batch]], explained: set[str]
) -> Iterator[Result]:
    """Report random fields and generators that go the same way in two workers, or two epochs."""
    first, length = each[0], len(real.plan)
    counts = Counter(changes(first, first[length:]))  # A random field changes between rounds.
    often = {name for name, count in counts.items() if count >= _LEAST_CHANGES} - explained
    last_of_rounds = slice(length - 1, None, length)
    for between, others in ("workers", each[1:]), ("epochs", next_epoch[:1]):
        for other in others:
            generators = in_step(first[last_of_rounds], other[last_of_rounds])
            same = counts.keys() - differing(first, other)
            if generators or same & often:
                fields = (same or counts.keys()) if generators else same & often
                yield repeated_draws(between, fields, generators, real)
                break


def _depend_on_worker(real: Trial, each: list[list[Batch]], reference: list[Batch]) -> set[str]:
    """Return the fields that differ from `reference`, and that are the same in every round."""
    varying = {name for one in each for name in changes(one, one[len(real.plan) :])}
    return {name for one in each for name in changes(one, reference)} - varying
