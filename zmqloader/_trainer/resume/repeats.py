"""Numbers the repeats of an index within an epoch, for `seeding="sample"`.

An index's first place in the epoch has the repeat number 0, its second 1, and so on. The places of
all ranks count, in the order of their positions. So two copies of a sample get different random
numbers, whichever ranks they go to.
"""

import operator
from collections import Counter
from collections.abc import Hashable
from itertools import islice, zip_longest
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from zmqloader._base.errors import warn
from zmqloader._fetch.generators import restored
from zmqloader._fetch.indices import key_of
from zmqloader._trainer.resume.sampler_state import SamplerConditions, SamplerParts

# The attributes in which samplers keep their rank and the world size. The last are accelerate's.
_RANK_NAMES = ("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes")

Keys = tuple[Hashable, ...]  # for each of a batch's indices
Origin = dict[str, SamplerConditions]


class RepeatCounter:
    """Gives the repeat numbers of one epoch's batches. It must be shown the batches in order."""

    def __init__(self, parts: SamplerParts) -> None:
        self._parts = parts
        self._is_batched = parts.is_batched
        self._counts: Counter[Hashable] = Counter()
        # This rank's batches with their repeat numbers, if other ranks have the same indices.
        self._planned: list[tuple[Keys, list[int]]] | None = None

    def count(
        self, number: int, indices: Any, place: tuple[int, int, int] | None, origin: Origin
    ) -> tuple[int, ...]:
        """Return a batch's repeat numbers, or () if they are all 0.

        For a seekable sampler, `place` has the epoch, the position of rank 0's batch and the lanes.
        """
        sampler, batcher = self._parts.inner, self._parts.batcher
        is_plain = batcher is not None or not self._is_batched
        if is_plain and _never_repeats(sampler):
            return ()
        size = len(indices) if is_plain and self._is_batched else 1
        if is_plain and place is not None:
            repeats = sampler._repeats(*place, size)
        elif is_plain and getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
            # Only the padding repeats, and that wraps around.
            first = number * (1 if batcher is None else batcher.batch_size)
            positions = (
                sampler.rank + at * sampler.num_replicas for at in range(first, first + size)
            )
            repeats = [position // len(sampler.dataset) for position in positions]
        else:
            keys = self._keys(indices)
            repeats = _count(keys, self._counts)
            if self._planned is None:
                self._planned = self._plan(origin)
            if number < len(self._planned) and self._planned[number][0] == keys:
                repeats = self._planned[number][1]
        return tuple(repeats) if any(repeats) else ()

    def _keys(self, indices: Any) -> Keys:
        return tuple(map(key_of, indices if self._is_batched else [indices]))

    def _plan(self, origin: Origin) -> list[tuple[Keys, list[int]]]:
        """Count over all ranks, if the sampler gives one index to several. Otherwise return []."""
        for depth, part in enumerate(self._parts.chain):
            for name, size_name in _RANK_NAMES:
                rank, size = getattr(part, name, None), getattr(part, size_name, None)
                if isinstance(rank, int) and isinstance(size, int) and size > 1:
                    try:
                        return self._count_over_ranks(origin, depth, name, rank, size)
                    except Exception as error:
                        warn(
                            f"seeding='sample' cannot run the {type(part).__name__} for the other "
                            f"ranks: {error!r}. If it gives an index to several ranks in one "
                            "epoch, they will draw the same random numbers for it."
                        )
                        return []
        return []

    def _count_over_ranks(
        self, origin: Origin, depth: int, name: str, rank: int, size: int
    ) -> list[tuple[Keys, list[int]]]:
        def batches_of(other: Any) -> list[Keys]:
            """Run a copy of the sampler as the rank `other` would."""
            parts = self._parts.copy()
            with restored(parts.global_generators.values()):
                setattr(parts.chain[depth], name, other)
                parts.restore(origin["iter"])
                batches = iter(parts.outer)
                parts.restore(origin["first"])
                return list(map(self._keys, islice(batches, len(parts.outer))))

        own, neighbour = batches_of(rank), batches_of((rank - 1) % size)
        shared = {key for keys in own for key in keys} & {key for keys in neighbour for key in keys}
        if not shared or (own == neighbour and not _reads_its_rank(batches_of)):
            return []
        ranks = [own if other == rank else batches_of(other) for other in range(size)]
        counts: Counter[Hashable] = Counter()
        planned = []
        for step in islice(zip_longest(*ranks, fillvalue=()), len(own)):
            # Ranks take single indices in turn, except that accelerate deals out whole batches.
            places = [(other, at) for other, keys in enumerate(step) for at in range(len(keys))]
            if name == "rank":
                places.sort(key=operator.itemgetter(1))
            numbers = _count(tuple(step[other][at] for other, at in places), counts)
            mine = [n for n, (other, _) in zip(numbers, places, strict=True) if other == rank]
            planned.append((step[rank], mine))
        return planned


def _reads_its_rank(batches_of: Any) -> bool:
    """Return False for a sampler that used its rank when it was made, and ignores it now."""
    try:
        batches_of(object())
    except TypeError:
        return True
    return False


def _count(keys: Keys, counts: Counter[Hashable]) -> list[int]:
    repeats = []
    for key in keys:
        repeats.append(counts[key])
        counts[key] += 1
    return repeats


def _never_repeats(sampler: Any) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples <= len(sampler.data_source)
    return type(sampler) in (SequentialSampler, range)
