"""Decides which of a store's records to fetch before they are needed."""

from collections.abc import Sequence

from zmqloader._store.store import Store

_MOST_BLOCKS_REMEMBERED = 4096


class ReadAhead:
    """Prefetches each batch's records, and the whole blocks of records that they lie in."""

    def __init__(self, store: Store) -> None:
        self.store = store
        # The first index of each prefetched block, with the most recently used block last.
        self._blocks: dict[int, bool] = {}

    def before_batch(self, indices: Sequence[int], block_size: int) -> None:
        starts = {index - index % block_size for index in indices} if block_size > 1 else ()
        for start in sorted(starts):
            if self._blocks.pop(start, None) is None:
                self.store.prefetch_range(start, start + block_size)
            self._blocks[start] = True
        while len(self._blocks) > _MOST_BLOCKS_REMEMBERED:
            self._blocks.pop(next(iter(self._blocks)), None)
        self.store.prefetch(indices)
