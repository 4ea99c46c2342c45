"""Makes an earlier batch again, in this process."""

import ast
import copy
import sys
from contextlib import suppress
from typing import Any

from zmqloader._errors import ZmqLoaderError
from zmqloader._pool.generators import restored
from zmqloader._pool.job import Job
from zmqloader._trainer.epochs import InProcessEpoch
from zmqloader._trainer.history import History
from zmqloader._trainer.index_stream import Draw, IndexStream, Trail
from zmqloader._trainer.sampler_parts import SamplerParts
from zmqloader._trainer.settings import EpochSeed
from zmqloader._wire.pickling import global_generators

_LONGEST_INDICES = 4000  # characters


def replay(
    loader: Any,
    job: Job,
    history: History,
    number: int | None,
    epoch: int | None,
    seed: tuple[int, int] | None,
    indices: Any,
) -> Any:
    if job.seeding != "batch":
        raise ZmqLoaderError(
            "replay() needs a map-style dataset and seeding='batch'. Otherwise a batch depends on "
            "all that its worker did before."
        )
    if history.current is not None and epoch is None:
        epoch = history.current.seed.epoch
        number = history.current.last_asked if number is None else number
    if number is None or epoch is None:
        raise ZmqLoaderError("there is no batch to replay yet. Say which: replay(batch, epoch=...)")
    past = history.past(epoch)
    if seed is not None and indices is not None:
        whole_seed, draw = EpochSeed(seed[0], epoch, seed[1]), Draw(number, indices)
    elif seed is not None or indices is not None:
        raise TypeError("replay() takes seed and indices together, as an error gives them")
    elif past is None:
        raise ZmqLoaderError(f"this loader has not run epoch {epoch}. Its next is {history.epoch}.")
    else:
        whole_seed, draw = past.seed, _draw_again(loader, past.trail, number, epoch)
    return InProcessEpoch(job, whole_seed, iter([draw])).next_batch().batch


def how_to_replay(seed: EpochSeed, draw: Draw) -> str:
    call = f"loader.replay({draw.number}, epoch={seed.epoch}"
    indices = draw.indices.tolist() if hasattr(draw.indices, "tolist") else draw.indices
    if isinstance(indices, list):
        indices = [index.item() if hasattr(index, "item") else index for index in indices]
    with suppress(ValueError, SyntaxError):
        if len(text := repr(indices)) <= _LONGEST_INDICES and ast.literal_eval(text) is not None:
            call += f", seed=({seed.base_seed}, {seed.rank}), indices={text}"
    return f"To make this batch again under a debugger: {call})"


def _draw_again(loader: Any, trail: Trail, number: int, epoch: int) -> Draw:
    """With a copy of the sampler, as the original may be in the middle of an epoch."""
    shared = global_generators().values()
    untouched = {id(value): value for value in (loader.dataset, *shared, *sys.modules.values())}
    try:
        sampler, generator = copy.deepcopy((loader._index_sampler, loader.generator), untouched)
    except Exception as error:
        raise ZmqLoaderError(f"replay() needs a copy of the sampler, and {error!r}") from error
    with restored(shared):
        draw = IndexStream(SamplerParts(sampler, loader.dataset, generator)).find(trail, number)
    if draw is None:
        raise ZmqLoaderError(f"epoch {epoch} had no batch {number}, or not since it was resumed")
    return draw
