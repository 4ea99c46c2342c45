"""Begins an epoch's pass over the sampler: afresh, or from a loaded state."""

import copy
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe, dataloader

from zmqloader._fetch.generators import restored
from zmqloader._fetch.job import Bookmark
from zmqloader._trainer.engine.engine import Engines
from zmqloader._trainer.resume.epoch_run import Habit, Pass
from zmqloader._trainer.resume.history import History
from zmqloader._trainer.resume.index_stream import IndexStream, NotRepeatable
from zmqloader._trainer.resume.position import Position
from zmqloader._trainer.resume.sampler_state import SamplerParts
from zmqloader._trainer.resume.state import State
from zmqloader._trainer.sampler.ranks import rank_and_size
from zmqloader._trainer.settings import EpochSeed, Settings
from zmqloader._trainer.warn import warn


def open_pass(
    loader: Any, history: History, engines: Engines, settings: Settings, seed_group: Any
) -> Pass:
    parts = SamplerParts.of(loader)
    state = history.state_to_follow(parts)
    habit = Habit(settings.persistent, settings.has_workers)
    base_seed, serial, last = engines.kept_seed(settings), history.passes, history.current
    if history.habit and not settings.stateful:  # so that other workers draw the same seeds
        habit = history.habit
        base_seed = last.seed.base_seed if last and habit.keeps_seed else None
    if state is not None:
        base_seed = state.seed[0] if state.seed and habit.keeps_seed else None
    if state is not None and state.mid_epoch and state.seed:
        (base_seed, serial), shared_seed = state.seed, state.shared_seed
        stream, position = _stream_at(state, parts), copy.deepcopy(state.position)
    else:
        bookmarks = state.position.bookmarks if state else []
        if last and (base_seed is not None or not settings.has_workers):
            bookmarks = last.position.next_bookmarks()
        copies = max(1, settings.num_workers) * isinstance(loader.dataset, IterableDataset)
        bookmarks = list(bookmarks) if len(bookmarks) == copies else [Bookmark()] * copies
        stream, position = IndexStream(parts), Position(bookmarks=bookmarks)
        base_seed, shared_seed = _draw(loader, stream, base_seed, habit, seed_group)
    engines.base_seed = base_seed
    seed = EpochSeed(base_seed, serial, rank_and_size()[0])
    current = Pass(history.next_epoch, seed, shared_seed, stream, position, habit, history.loads)
    history.begin(current)
    return current


def _stream_at(state: State, parts: SamplerParts) -> IndexStream:
    """The batches that were still to come. Generators are left as they were at the save."""
    assert state.trail is not None
    stream, position = IndexStream(parts), copy.deepcopy(state.position)
    try:
        with restored(parts.shared.values()):
            stream.follow(state.trail, position.done, position.lacks)
    except NotRepeatable:
        if not state.trail["anchor"]:
            raise
        warn("the sampler has been given its state, but goes on otherwise than in the first run.")
    parts.apply(state.now)
    parts.is_random = state.sampler_is_random
    return stream


def _draw(
    loader: Any, stream: IndexStream, base_seed: int | None, habit: Habit, seed_group: Any
) -> tuple[int, int | None]:
    """Open the stream, and return the base seed and the shared seed.

    The draws and the calls to iter() are DataLoader's, in its order, so that the same seed gives
    the same samples and leaves the same random state behind.
    """
    shared_seed = _draw_shared_seed(loader, seed_group)
    stream.open()
    if base_seed is None:
        base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        if habit.opens_twice:
            stream.open()
            _draw_shared_seed(loader, seed_group)
    return base_seed, shared_seed


def _draw_shared_seed(loader: Any, seed_group: Any) -> int | None:
    """A DataPipe shuffles alike on all ranks, and then shards."""
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    return int(dataloader._share_dist_seed(loader.generator, seed_group))
