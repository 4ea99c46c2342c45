"""Estimates how many bytes a dataset's samples take to fetch, from a few runs of them."""

from typing import NamedTuple

import numpy as np

from zmqloader._fetch.stores import StoreMap
from zmqloader._store.read_ahead import RemoteStore
from zmqloader._trainer.ahead.route import Route

_RUNS, _RUN_LENGTH = 16, 1024


class Footprint(NamedTuple):
    """Sizes in bytes. Samples that lie on a disk count as 0."""

    store: RemoteStore  # the largest one
    total: float  # of all that the dataset reads
    per_sample: float  # in a run of neighbouring indices, with the gaps that a Subset leaves
    own: float  # of one sample's own record
    is_unsorted: bool  # a Subset has put the samples in another order
    is_all_remote: bool

    def of_steps(self, steps: int, block_size: int | None) -> float:
        """Return the bytes that this many samples take, if they are read in blocks."""
        edges = self.store.edge_bytes / block_size if block_size else 0
        return steps * (self.per_sample + edges)


def measure(
    stores: StoreMap, remote: dict[int, RemoteStore], length: int, route: Route | None
) -> Footprint | None:
    """Return the footprint, or None if no sample that was looked at lies on a server."""
    starts = [length * number // _RUNS for number in range(_RUNS)]
    if route and not route.is_aligned:  # A mixture's datasets count by their weights.
        runs = route.runs(0, min(route.end, 4 * _RUNS * (route.block_size or 1)))
        starts = [start for start, _ in runs[:: -(-len(runs) // _RUNS) or 1]]
    fetched = own = 0.0
    samples = on_servers = descents = 0
    for start in starts:
        indices = np.arange(start, min(length, start + _RUN_LENGTH))
        samples += len(indices)
        for dataset, found in stores.locate(indices):
            if store := remote.get(id(dataset)):
                runs = store.runs_of(found)
                fetched += sum(stop - first for first, stop in runs) * store.sample_bytes
                fetched += (len(runs) - 1) * store.edge_bytes
                own += len(found) * store.sample_bytes
                on_servers += len(found)
                descents += int(np.sum(np.diff(found) < 0))
    if not own:
        return None
    distinct = {store.location: store for store in remote.values()}.values()
    total: float = sum(store.size for store in distinct)
    if not route or route.is_aligned:
        total = min(total, length * fetched / samples)
    largest = max(distinct, key=lambda store: store.size)
    flags = descents > samples / 16, on_servers >= samples
    return Footprint(largest, total, fetched / samples, own / samples, *flags)
