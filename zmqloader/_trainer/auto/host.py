"""Finds this rank's share of the machine, which it has in common with the other ranks there."""

import os
from contextlib import suppress

import psutil

from zmqloader._base.cpus import cpu_quota, visible_cpus
from zmqloader._base.memory import free_memory, usable_memory
from zmqloader._trainer.ranks import local_ranks

# This much memory is left free: a part of it all, up to a number of bytes.
_RESERVE, _LARGEST_RESERVE = 0.1, 4 << 30


def cpu_share() -> float:
    """Return the number of CPUs that are this rank's."""
    own = shared = visible_cpus()
    # A launcher may have divided its CPUs already, by binding each rank to some of them.
    with suppress(AttributeError, OSError):
        shared = len(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))
    return min(own, min(shared, cpu_quota()) / local_ranks())


def memory_share() -> float:
    """Return the further bytes that this rank may take. It is negative if it should free some."""
    reserve = min(_RESERVE * usable_memory(), _LARGEST_RESERVE)
    spare = free_memory(psutil.virtual_memory().available) - reserve
    # Nothing is freed until half of the reserve is gone, or a count would go up and down.
    return max(spare, min(0, spare + reserve / 2)) / local_ranks()
