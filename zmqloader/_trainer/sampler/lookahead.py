"""Tells whether a sampler gives the same indices however far ahead of the loop it is read."""

from typing import Any

from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from zmqloader._trainer.sampler.shard import ShardSampler

_DECIDED_AT_THE_START = SequentialSampler, DistributedSampler, WeightedRandomSampler, ShardSampler


def can_read_far_ahead(sampler: Any) -> bool:
    """Return True if the sampler uses nothing outside itself between its first and last index.

    Any other may, for example, follow the losses, or draw from a generator that the model uses too.
    """
    if type(sampler) is RandomSampler:
        return sampler.generator is None or (
            not sampler.replacement and sampler.num_samples <= len(sampler.data_source)
        )
    return type(sampler) in _DECIDED_AT_THE_START
