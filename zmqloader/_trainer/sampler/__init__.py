"""ShardSampler, the order that it computes, and this process's rank."""

from zmqloader._trainer.sampler.shard import ShardSampler

# Pickles written by release 0.1.0 look for this class here.
__all__ = ["ShardSampler"]
