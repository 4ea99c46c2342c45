"""Holds zmqloader's own samplers.

- shard.py defines `ShardSampler`, which divides an epoch's order between the ranks.
- mixing.py computes the order when the sampler has `weights` or an `epoch_size`.
- order.py computes that order.
- seekable.py says what the resume code needs from such a sampler.
- by_length.py defines `LengthBatchSampler`, which makes batches of like length.
"""

from zmqloader._trainer.sampler.shard import ShardSampler

# Pickles written by release 0.1.0 look for this class here.
__all__ = ["ShardSampler"]
