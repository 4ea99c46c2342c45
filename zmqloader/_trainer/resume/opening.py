"""Begins an epoch at each `iter(loader)`: afresh, or from the state that the `History` holds."""

import copy
import hashlib
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe

from zmqloader._base import torch_private
from zmqloader._base.errors import warn
from zmqloader._fetch.generators import restored
from zmqloader._fetch.job import StreamPosition
from zmqloader._trainer.engine.engine import Engines
from zmqloader._trainer.ranks import rank_and_size
from zmqloader._trainer.resume.epoch_run import EpochRun, Position, SeedPolicy
from zmqloader._trainer.resume.history import History
from zmqloader._trainer.resume.index_stream import (
    IndexStream,
    NotRepeatable,
)
from zmqloader._trainer.resume.sampler_state import SamplerParts
from zmqloader._trainer.resume.state import State
from zmqloader._trainer.settings import EpochSeed, Settings

# seeding="sample" draws one base seed for all epochs. A later draw would depend on how many random
# numbers the model has used, and so on the batch size.
_SAMPLE_POLICY = SeedPolicy(keeps_seed=True, opens_twice=False)


def open_epoch(
    loader: Any, history: History, engines: Engines, settings: Settings, seed_group: Any
) -> EpochRun:
    """Begin the epoch for a new iterator, from the loaded state if there is one."""
    parts = SamplerParts.of(loader, counts_repeats=settings.seeds_samples)
    state = history.state_to_resume(parts)
    if isinstance(loader.dataset, IterableDataset):
        history.place_of(loader.dataset)  # It must see the dataset before anything reads it.
    seed_policy = SeedPolicy(settings.persistent, settings.has_workers)
    base_seed, iter_number, last = engines.kept_seed(settings), history.iter_calls, history.current
    # Follow the saved run's policy, so that a change of workers does not change the seeds.
    fixed_policy = _SAMPLE_POLICY if settings.seeds_samples else history.seed_policy
    if fixed_policy and not settings.stateful:
        seed_policy = fixed_policy
        base_seed = last.seed.base_seed if last and seed_policy.keeps_seed else None
    if state is not None:
        base_seed = state.seed[0] if state.seed and seed_policy.keeps_seed else None
    if state is not None and state.mid_epoch and state.seed:
        # Continue the saved epoch.
        (base_seed, iter_number), shared_seed = state.seed, state.shared_seed
        index_stream, position = _resume_index_stream(state, parts), copy.deepcopy(state.position)
    else:
        # Start a new epoch. Copies of an IterableDataset that outlived the last one carry on.
        stream_positions = state.position.bookmarks if state else []
        if last and (base_seed is not None or not settings.has_workers):
            stream_positions = last.next_stream_positions()
        copies = max(1, settings.num_workers) * isinstance(loader.dataset, IterableDataset)
        stream_positions = (
            list(stream_positions)
            if len(stream_positions) == copies
            else [StreamPosition()] * copies
        )
        index_stream, position = IndexStream(parts), Position(bookmarks=stream_positions)
        base_seed, shared_seed = _open_and_draw_seeds(
            loader, index_stream, base_seed, seed_policy, seed_group
        )
    if state is not None and state.loses_draws and state.seed and base_seed == state.seed[0]:
        base_seed = _seed_for_new_draws(state)
    engines.base_seed = base_seed
    seed = EpochSeed(base_seed, iter_number, rank_and_size()[0])
    current = EpochRun(
        history.next_epoch,
        seed,
        shared_seed,
        index_stream,
        position,
        seed_policy,
        history.load_count,
        settings.has_workers,
        position.taken,
    )
    history.begin(current)
    return current


def _seed_for_new_draws(state: State) -> int:
    """Return a base seed for workers that would repeat their first draws with the saved one."""
    text = f"{state.seed} {state.passes} {state.position.taken}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 2


def _resume_index_stream(state: State, parts: SamplerParts) -> IndexStream:
    """Return the indices that were still to come, and leave the generators as at the save."""
    assert state.trail is not None
    index_stream, position = IndexStream(parts), copy.deepcopy(state.position)
    try:
        with restored(parts.global_generators.values()):
            index_stream.resume(state.trail, position.done, position.is_untaken)
    except NotRepeatable:
        if not state.trail["anchor"]:
            raise
        warn("the sampler was given its state, but gives other indices than in the first run.")
    parts.restore(state.now)
    parts.is_random = state.sampler_is_random
    return index_stream


def _open_and_draw_seeds(
    loader: Any,
    index_stream: IndexStream,
    base_seed: int | None,
    seed_policy: SeedPolicy,
    seed_group: Any,
) -> tuple[int, int | None]:
    """Start the sampler, and return the base seed and the shared seed.

    This draws random numbers and calls iter() in the same order as DataLoader, so that the same
    seed gives the same samples and leaves the generators in the same state.
    """
    shared_seed = _draw_shared_seed(loader, seed_group)
    index_stream.open()
    if base_seed is None:
        base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        if seed_policy.opens_twice:
            index_stream.open()
            _draw_shared_seed(loader, seed_group)
    return base_seed, shared_seed


def _draw_shared_seed(loader: Any, seed_group: Any) -> int | None:
    """Return the seed with which all ranks shuffle a DataPipe before they shard it, or None."""
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    return torch_private.draw_datapipe_seed(loader.generator, seed_group)
