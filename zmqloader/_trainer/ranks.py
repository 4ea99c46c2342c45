"""Finds this process's rank, the world size, and the number of ranks on this machine."""

import operator
import os
import re

import torch
import torch.distributed as dist

# Those of torchrun, Open MPI, MPICH and srun. The last is a list such as "4(x2),3".
_RANKS_VARIABLES = (
    "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)  # fmt: skip


def rank_and_size() -> tuple[int, int]:
    """Ask torch.distributed if it is initialized, or else read $RANK and $WORLD_SIZE."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return _from_environment("RANK", 0), _from_environment("WORLD_SIZE", 1)


def checked_place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return a sampler's rank and world size, and look up any that it was not given.

    Call it each time, because a sampler may be made before the process group is.
    """
    own_rank, own_size = rank_and_size()
    rank = own_rank if rank is None else operator.index(rank)
    world_size = own_size if world_size is None else int(world_size)
    if not 0 <= rank < world_size:
        raise ValueError(f"there is no rank {rank} in a world of size {world_size}")
    return rank, world_size


def local_ranks(world_size: int = 0) -> int:
    """Return the number of ranks on this machine. If no launcher says, that is one for each GPU."""
    ranks = world_size or rank_and_size()[1]
    for name in _RANKS_VARIABLES:
        counts = list(map(int, re.findall(r"(?:^|,)(\d+)", os.environ.get(name, ""))))
        # A program that starts its own ranks may itself be a launcher's only task.
        if counts and (max(counts) > 1 or name == "LOCAL_WORLD_SIZE"):
            return max(1, *counts)
    if ranks == 1 or os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        return ranks
    return min(ranks, torch.cuda.device_count() or ranks)


def _from_environment(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
