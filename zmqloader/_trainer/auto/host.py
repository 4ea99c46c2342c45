"""Finds this rank's share of the machine, which it has in common with the other ranks there."""

import os
import re
from contextlib import suppress

import psutil
import torch

from zmqloader._base.cpus import cpu_quota, visible_cpus
from zmqloader._base.memory import free_memory, usable_memory
from zmqloader._trainer.sampler.ranks import rank_and_size

# Those of torchrun, Open MPI, MPICH and srun. The last is a list such as "4(x2),3".
_RANKS_VARIABLES = (
    "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)  # fmt: skip
# This much memory is left free: a part of it all, up to a number of bytes.
_RESERVE, _LARGEST_RESERVE = 0.1, 4 << 30


def local_ranks() -> int:
    """Return the number of ranks on this machine. If no launcher says, that is one for each GPU."""
    ranks = rank_and_size()[1]
    for name in _RANKS_VARIABLES:
        counts = list(map(int, re.findall(r"(?:^|,)(\d+)", os.environ.get(name, ""))))
        # A program that starts its own ranks may itself be a launcher's only task.
        if counts and (max(counts) > 1 or name == "LOCAL_WORLD_SIZE"):
            return max(1, *counts)
    if ranks == 1 or os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        return ranks
    return min(ranks, torch.cuda.device_count() or ranks)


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
