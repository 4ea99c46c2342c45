"""Counts the CPUs that this process can use, which in a container may be fewer than it sees."""

import math
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def visible_cpus() -> int:
    """Return the number of CPUs that this process may be scheduled on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def usable_cpus() -> int:
    """Return the number of visible CPUs, or the CPU quota rounded up if that is lower."""
    return max(1, math.ceil(min(visible_cpus(), cpu_quota())))


def cpu_quota() -> float:
    """Return the lowest quota, in CPUs, of this process's cgroup and its parents, or infinity."""
    return min(map(_quota_of, own_cgroups("cpu")), default=math.inf)


def own_cgroups(controller: str) -> list[Path]:
    """Return the folders in which this process's cgroup and its parents may set such limits."""
    try:
        cgroups = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return []
    folders = []
    for _, controllers, path in cgroups:
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        # A container sees its own group at the top, whatever its path on the host is.
        for root in {_CGROUPS / controllers, _CGROUPS / (controller if controllers else "")}:
            folders += [root / folder for folder in (group, *group.parents)]
    return folders


def _quota_of(folder: Path) -> float:
    """Return the quota that one cgroup's folder sets, under cgroup version 2 or 1."""
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):  # "max", which means no limit, raises ValueError.
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            return quota / period if quota > 0 else math.inf
    return math.inf
