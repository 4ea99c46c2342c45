"""Begins an epoch's pass over the sampler: afresh, or from a loaded state."""

import copy
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe, dataloader

from zmqloader._pool.job import Bookmark
from zmqloader._trainer.history import History, Pass, stream_at
from zmqloader._trainer.index_stream import IndexStream
from zmqloader._trainer.position import Position
from zmqloader._trainer.ranks import rank_and_size
from zmqloader._trainer.resources import Engines
from zmqloader._trainer.sampler_parts import SamplerParts
from zmqloader._trainer.settings import EpochSeed, Settings


def open_pass(
    loader: Any, history: History, engines: Engines, settings: Settings, seed_group: Any
) -> Pass:
    parts = SamplerParts.of(loader)
    state = history.state_to_follow(parts)
    base_seed = engines.kept_seed(settings)
    if state is not None:
        base_seed = state.base_seed if state.mid_epoch or settings.persistent else None
    if state is not None and state.mid_epoch:
        stream, shared_seed = stream_at(state, parts), state.shared_seed
        position = copy.deepcopy(state.position)
    else:
        bookmarks = state.position.bookmarks if state else []
        if history.current and (base_seed is not None or not settings.has_workers):
            bookmarks = history.current.position.next_bookmarks()
        copies = max(1, settings.num_workers) * isinstance(loader.dataset, IterableDataset)
        position = Position(
            bookmarks=list(bookmarks) if len(bookmarks) == copies else [Bookmark()] * copies
        )
        stream = IndexStream(parts)
        base_seed, shared_seed = _draw(loader, stream, base_seed, settings, seed_group)
    assert base_seed is not None
    engines.base_seed = base_seed
    seed = EpochSeed(base_seed, history.epoch, rank_and_size()[0])
    history.begin(current := Pass(seed, shared_seed, stream, position, settings.persistent))
    return current


def _draw(
    loader: Any, stream: IndexStream, base_seed: int | None, settings: Settings, seed_group: Any
) -> tuple[int, int | None]:
    """Open the stream, and return the base seed and the shared seed.

    The draws and the calls to iter() are DataLoader's, in its order, so that the same seed gives
    the same samples and leaves the same random state behind.
    """
    shared_seed = _draw_shared_seed(loader, seed_group)
    stream.open()
    if base_seed is None:
        base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        if settings.has_workers:
            stream.open()
            _draw_shared_seed(loader, seed_group)
    return base_seed, shared_seed


def _draw_shared_seed(loader: Any, seed_group: Any) -> int | None:
    """A DataPipe shuffles alike on all ranks, and then shards."""
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    return int(dataloader._share_dist_seed(loader.generator, seed_group))
