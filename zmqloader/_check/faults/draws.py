"""Looks for generators whose draws repeat, by comparing their states after each batch."""

from collections.abc import Collection, Sequence

from zmqloader._check.faults.results import Result, finding
from zmqloader._check.faults.trials import Batch, Trial

GLOBAL_GENERATORS = {
    "random": "the global generator of `random`",
    "numpy": "numpy's global generator",
    "torch": "torch's global generator",
}


def in_step(first: Sequence[Batch], second: Sequence[Batch]) -> list[str]:
    """Return the generators that are drawn from, and go through the same states in both."""
    pairs = list(zip(first, second, strict=False))
    return [
        name
        for name in (first[0].generators if first else ())
        if len({ours.generators.get(name) for ours, _ in pairs}) > 1
        and all(ours.generators.get(name) == theirs.generators.get(name) for ours, theirs in pairs)
    ]


def same_globals(first: Batch, second: Batch) -> list[str]:
    """Return the words for each global generator that both batches leave in the same state."""
    return [
        words
        for name, words in GLOBAL_GENERATORS.items()
        if name in first.generators and first.generators[name] == second.generators.get(name)
    ]


def repeated_draws(
    between: str, fields: Collection[str], generators: list[str], trial: Trial
) -> Result:
    """Return the finding for draws that repeat between "workers" or "epochs"."""
    remedy = "Seed it in worker_init_fn from get_worker_info().seed"
    remedy += "." if trial.job.iterable else ', or use seeding="batch".'
    if not generators:
        cause = "a generator that the loader does not seed, or one that is made with a fixed seed."
    elif (name := generators[0]) in GLOBAL_GENERATORS:
        seeder = "worker_init_fn" if trial.loader.worker_init_fn else "the dataset"
        every = between.removesuffix("s")
        cause = f"{seeder} gives {GLOBAL_GENERATORS[name]} the same seed in every {every}."
        remedy = "The loader seeds that generator itself, so remove the call."
    else:
        path = name.removeprefix("[").replace("]", "", 1)
        others = f" The same holds for {len(generators) - 1} more." * (len(generators) > 1)
        when = "every worker" if between == "workers" else "each epoch's new workers"
        cause = f"the generator {path} starts from the same state in {when}.{others}"
    return finding(f"draws repeat between {between}", fields, f"{cause} {remedy}")
