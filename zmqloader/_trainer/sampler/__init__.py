"""Holds zmqloader's own sampler.

- shard.py defines `ShardSampler`, which divides an epoch's order between the ranks.
- mixing.py computes the order when the sampler has `weights` or an `epoch_size`.
- order.py computes that order.
- seekable.py says what the resume code needs from such a sampler.
- ranks.py finds this process's rank and the world size.
"""

from zmqloader._trainer.sampler.shard import ShardSampler

# Pickles written by release 0.1.0 look for this class here.
__all__ = ["ShardSampler"]
