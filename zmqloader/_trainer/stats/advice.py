"""Works out what the loop waits for, and what would shorten the wait."""

import math
from typing import NamedTuple

from zmqloader._trainer.auto.policy import Policy
from zmqloader._trainer.stats.result import Bottleneck

_LITTLE_WAITING = 0.1  # a loop that waits for less of its time than this needs no advice
_HEADROOM = 1.15  # advise this many times the workers that would just keep up
_MOSTLY_BUSY = 0.7  # workers that are busy for less of their time than this count as idle
_MOST_WORKERS_ADVISED = 1024
# What follows the number of workers under num_workers="auto", for each of the policy's limits.
_AUTO_LIMITS = {
    "": ", and will add more if the loop goes on waiting.",
    "cpus": ", and this rank has no CPUs for more. Pools would add some.",
    "memory": ", and this rank has no memory or file descriptors for more. Pools would add some.",
    "most": ", which is its most. Give num_workers a higher number, or use pools.",
    "no gain": ", as more were no faster. They may share a disk, a server or busy CPUs.",
}


class Measurements(NamedTuple):
    """What the advice is based on. Times are in seconds."""

    waiting: float  # the fraction of the whole time that the loop spent waiting
    starting: float  # the fraction spent waiting for an epoch's first batch
    step: float  # the loop's own time for a batch
    wait: float  # the mean wait for a batch that is not an epoch's first
    stages: dict[str, float]  # the mean time that a batch spends in each stage
    workers: float
    spare_cpus: float  # on this machine
    is_remote: bool  # the source that spends longest on transfers is a pool
    could_persist: bool  # workers have been started again for an epoch
    epoch_batches: float  # the mean number of batches in an epoch
    slowest: float  # the time of the slowest sample
    fetching: float = 0.0  # the part of the stage "dataset" that is spent waiting for a server


def advise(measured: Measurements, policy: Policy | None = None) -> tuple[Bottleneck, str]:
    """Return the bottleneck, and a few sentences that say what would help."""
    stages = measured.stages
    making = stages["dataset"] + stages["collate"]
    if measured.waiting < _LITTLE_WAITING:
        return (
            "model",
            "The model sets the pace. The loader keeps up, and more workers will not help.",
        )
    if not measured.step + measured.wait:
        return "start", "The loop has taken only first batches, so it is too early to tell more."
    if measured.workers and measured.wait <= _LITTLE_WAITING * (measured.step + measured.wait):
        return "start", f"The loop waits only as an epoch starts. {_about_starts(measured)}"
    if stages["sampler"] > measured.wait / 2:
        return "sampler", (
            "The loop waits for the sampler, which runs in the loop's own thread, so more workers "
            "will not help. Move its work into the dataset."
        )
    if stages["device"] > max(measured.wait / 2, making / max(1, measured.workers)):
        return "device", (
            "The loop waits for copies to the device. Send smaller types, such as uint8, and "
            "convert them there."
        )
    # The window is fixed, so batches pile up in front of whatever is slowest.
    if stages["transfer"] > max(making, stages["queue"]):
        remote_advice = ", or use a faster link, or workers closer by" if measured.is_remote else ""
        return "transfer", (
            "The loop waits for the transfer of batches, so more workers will not help. Send "
            f"fewer bytes, such as uint8 in place of floats{remote_advice}."
        )
    if measured.fetching > making / 2:
        return "dataset", (
            "The loop waits for the store's server. Use a block shuffle or a cache that holds the "
            "store. If you do, the network is the limit, and more workers will not help."
        )
    stage: Bottleneck = "collate" if stages["collate"] > stages["dataset"] else "dataset"
    text = f"The loop waits for {'collation' if stage == 'collate' else 'the dataset'}."
    if measured.workers and measured.starting > measured.waiting / 2:
        text += f" Most of that is as an epoch starts. {_about_starts(measured)}"
    return stage, f"{text} {_about_workers(measured, making, policy)}"


def _about_starts(measured: Measurements) -> str:
    if measured.could_persist:
        return "persistent_workers=True would shorten that."
    return "That weighs less in longer epochs."


def _about_workers(measured: Measurements, making: float, policy: Policy | None) -> str:
    """Say whether more workers would help, and how many. A batch takes `making` seconds to make."""
    busy = making / (measured.step + measured.wait)
    # A pool may have given the loader more workers than its share.
    workers = max(measured.workers, math.floor(busy + 0.5)) if measured.workers else 0
    step = max(measured.step, 1e-9)
    if busy < _MOSTLY_BUSY * workers and measured.slowest > 3 * making:
        depth = math.ceil(measured.slowest / (max(step, making / workers) * workers))
        return (
            "Workers stand idle while slow samples hold up the batches behind them. Mend the "
            f"slowest, or pass in_order=False, or prefetch_factor={depth}."
        )
    if policy is not None:
        count = f"{policy.count} local worker{'s' * (policy.count > 1)}"
        return f"num_workers='auto' has chosen {count}{_AUTO_LIMITS[policy.limit]}"
    needed = math.ceil(_HEADROOM * making / step)
    if needed > _MOST_WORKERS_ADVISED:
        return "It does next to nothing else, so each further worker on a CPU of its own will help."
    effect = (
        "end" if needed <= measured.epoch_batches / 4 else "shorten"
    )  # the first batch stays slow
    needed = math.ceil(min(needed, measured.epoch_batches))
    if (more := math.ceil(needed - workers)) < 1:
        return "More workers will not help, but quicker samples or a higher prefetch_factor may."
    text = f"About {more} more worker{'s' * (more > 1)} for this loader would {effect} the waiting."
    if measured.is_remote:
        text += " A further pool would add them, or more --workers if a pool has CPUs to spare."
    elif more > measured.spare_cpus:
        text += " This machine lacks the CPUs for that, so unless they wait for I/O, use pools."
    return text
