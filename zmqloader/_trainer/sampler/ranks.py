"""Finds this process's rank and the world size."""

import os

import torch.distributed as dist


def rank_and_size() -> tuple[int, int]:
    """Ask torch.distributed if it is initialized, or else read $RANK and $WORLD_SIZE."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return _from_environment("RANK", 0), _from_environment("WORLD_SIZE", 1)


def _from_environment(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
