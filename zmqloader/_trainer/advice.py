"""Names what a loop waits for, and what would help."""

import math
from typing import NamedTuple

from zmqloader._trainer.stats import Bottleneck

_LITTLE_WAITING = 0.1
_HEADROOM = 1.15
_MOST_WORKERS_ADVISED = 1024


class Evidence(NamedTuple):
    """Times are in seconds."""

    waiting: float  # share of the whole time
    starting: float  # share of the whole time, spent waiting for an epoch's first batch
    step: float  # the loop's own time for a batch
    wait: float  # for a batch that is not an epoch's first
    stages: dict[str, float]
    workers: float
    spare_cpus: float  # on this machine
    is_remote: bool  # the source that spends longest on transfers
    persistent: bool


def advise(seen: Evidence) -> tuple[Bottleneck, str]:
    stages = seen.stages
    work = stages["dataset"] + stages["collate"]
    if seen.waiting < _LITTLE_WAITING:
        return (
            "model",
            "The model sets the pace. The loader keeps up, and more workers will not help.",
        )
    if seen.workers and seen.starting > seen.waiting / 2:
        remedy = (
            "Longer epochs" if seen.persistent else "persistent_workers=True, or longer epochs,"
        )
        if (
            seen.wait < _LITTLE_WAITING * (seen.step + seen.wait)
            or seen.wait < work / seen.workers / 2
        ):
            return "start", f"The loop waits mostly as each epoch starts. {remedy} would help."
    if stages["device"] > max(seen.wait / 2, work / max(1, seen.workers)):
        return "device", (
            "The loop waits for copies to the device. Send smaller types, such as uint8, and "
            "convert them there."
        )
    # The window is fixed, so batches pile up in front of whatever is slowest.
    if stages["transfer"] > max(work, stages["queue"]):
        link = ", or use a faster link, or workers closer by" if seen.is_remote else ""
        return "transfer", (
            "The loop waits for the transfer of batches, so more workers will not help. Send "
            f"fewer bytes, such as uint8 in place of floats{link}."
        )
    stage: Bottleneck = "collate" if stages["collate"] > stages["dataset"] else "dataset"
    subject = "collation" if stage == "collate" else "the dataset"
    return stage, f"The loop waits for {subject}. {_about_workers(seen, work)}"


def _about_workers(seen: Evidence, work: float) -> str:
    needed = math.ceil(_HEADROOM * work / max(seen.step, 1e-9))
    if needed > _MOST_WORKERS_ADVISED:
        return "It does next to nothing else, so each further worker on a CPU of its own will help."
    more = math.ceil(needed - seen.workers)
    if more < 1:
        return (
            "There are enough workers on average, but slow batches hold up those behind them. "
            "Raise prefetch_factor, pass in_order=False, or look at the slowest samples."
        )
    text = f"About {more} more worker{'s' * (more > 1)}, {needed} in all, would end the waiting."
    if more > seen.spare_cpus:
        text += " This machine lacks the CPUs for that, so unless they wait for I/O, use pools."
    return text
