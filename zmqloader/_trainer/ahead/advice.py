"""Warns of an order that fetches a store many times over, or that leaves no room to read ahead."""

import math

import humanfriendly

from zmqloader._base.errors import warn
from zmqloader._trainer.ahead.footprint import Footprint
from zmqloader._trainer.ahead.route import Route

# A rank's part of the cache should hold this many windows.
_FEWEST_WINDOWS, _ADVISED_WINDOWS = 2.5, 4
# A block should be this many times what is fetched beyond its ends.
_FEWEST_EDGES, _ADVISED_EDGES = 4, (32, 16, 8, 4)  # the first that leaves enough blocks open
_FEWEST_OPEN_BLOCKS, _MOST_OPEN_BLOCKS = 8, 256

_warned: set[str] = set()  # the stores' locations


def warn_once(footprint: Footprint, route: Route | None, limit: int, ranks: int) -> None:
    """Warn if the order does not suit a cache that `ranks` share. A full shuffle has no route."""
    location = footprint.store.location
    if location not in _warned and (text := advise(footprint, route, limit, ranks)):
        _warned.add(location)
        warn(text)


def advise(footprint: Footprint, route: Route | None, limit: int, ranks: int) -> str:
    """Return the warning, or "" if the order suits the cache."""
    total, edge = footprint.total, footprint.store.edge_bytes
    if total <= limit or (route and route.block_size is None):
        return ""
    cache = f"a cache of {_size(limit)}" + (f" that {ranks} ranks share" if ranks > 1 else "")
    setting = f"{footprint.store.location} ({_size(total)} to read) through {cache}"
    whole = f'cache_limit="{_rounded_up(1.1 * total)}"'
    if route is None or footprint.is_unsorted:
        times = (1 - limit / total) * (1 + edge / footprint.own)
        if times < 1.5:
            return ""
        text = f"a full shuffle of {setting} fetches it about {times:,.0f} times in each epoch."
        if footprint.is_unsorted:
            text += " Sort the indices of the Subset, which are in a random order."
            footprint = footprint._replace(per_sample=footprint.own)
    else:
        assert route.block_size is not None
        block = route.block_size * footprint.per_sample
        window = min(total, footprint.of_steps(route.window, route.block_size))
        if block < _FEWEST_EDGES * edge:
            text = (
                f"blocks of {_size(block)} are too small for reading {setting}: each epoch fetches "
                f"it about {1 + edge / block:,.1f} times."
            )
        elif _FEWEST_WINDOWS * window * ranks > limit:
            text = (
                f"a rank's open blocks take {_size(window)}, which is too much for reading "
                f"{setting}: the loop will wait for the server."
            )
        else:
            return ""
    return f"{text} Use {_remedy(footprint, limit, ranks)}. Or give StoreDataset {whole}."


def _remedy(footprint: Footprint, limit: int, ranks: int) -> str:
    """Return the sampler that suits the cache, with a larger cache if none does."""
    for edges in _ADVISED_EDGES:
        samples = edges * footprint.store.edge_bytes / footprint.per_sample
        block_size = 2 ** max(0, math.ceil(math.log2(samples)))
        needed = footprint.of_steps(block_size, block_size) * _ADVISED_WINDOWS * ranks
        if (open_blocks := min(_MOST_OPEN_BLOCKS, int(limit / needed))) >= 4 * _FEWEST_OPEN_BLOCKS:
            break
    text = "sampler=ShardSampler(dataset, block_size={}, open_blocks={})"
    if open_blocks >= _FEWEST_OPEN_BLOCKS:
        return text.format(block_size, open_blocks)
    larger = _rounded_up(_FEWEST_OPEN_BLOCKS * needed)
    return f'{text.format(block_size, _FEWEST_OPEN_BLOCKS)} with cache_limit="{larger}"'


def _size(size: float) -> str:
    return str(humanfriendly.format_size(float(f"{size:.2g}")))


def _rounded_up(size: float) -> str:
    unit = 10 ** (math.floor(math.log10(size)) - 1)
    return _size(math.ceil(size / unit) * unit).replace(" ", "")
