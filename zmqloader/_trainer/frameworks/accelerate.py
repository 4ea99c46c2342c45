"""Gives the loaders that accelerate prepares the methods of the ZmqLoader that they came from.

accelerate builds a DataLoader or a StatefulDataLoader, and wraps it in an outer loader that passes
unknown attributes on to it. We put an `InnerLoader` between the two, and replace the outer loader's
methods that have to do with states. They act as before for any loader that has no `InnerLoader`.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from zmqloader._base import torch_private
from zmqloader._base.errors import ZmqLoaderError
from zmqloader._trainer.frameworks.prepared import InnerLoader
from zmqloader._trainer.frameworks.torchdata import is_served
from zmqloader._trainer.install import has_own_options, options_of
from zmqloader._trainer.loader import KEYWORDS, as_zmqloader
from zmqloader._trainer.options import rebuilt_from
from zmqloader._trainer.ranks import checked_place, rank_and_size
from zmqloader._trainer.renewal import ASSIGNABLE
from zmqloader._trainer.resources import Resources
from zmqloader._trainer.sampler.by_length import LengthBatchSampler
from zmqloader._trainer.sampler.shard import ShardSampler
from zmqloader._trainer.settings import seeding_of

# An assignment of these to the outer loader is passed on. It has a `device` of its own.
_PASSED_ON = {*KEYWORDS, *ASSIGNABLE} - {"device"}


def patch(accelerate: Any) -> None:
    module = accelerate.data_loader
    if not hasattr(module, "DataLoaderAdapter"):  # Before 0.34, its loaders are DataLoaders.
        return
    for kind in module.DataLoaderShard, module.DataLoaderDispatcher, module.SkipDataLoader:
        _serve_after_init(kind)
        _replace(kind, "__iter__", _iterate)
    for kind in module.DataLoaderShard, module.DataLoaderDispatcher:
        _replace(kind, "set_sampler", _set_sampler)
    _replace(module.DataLoaderAdapter, "state_dict", _save)
    _replace(module.DataLoaderAdapter, "load_state_dict", _load)
    _replace(module.DataLoaderAdapter, "__setattr__", _assign)
    # accelerate would take a state for each batch, just in case.
    _replace(module.DataLoaderAdapter, "_update_state_dict", lambda *_: None)
    _keep_a_file_for_each_process(accelerate.accelerator)


def _inner_of(outer: Any) -> InnerLoader | None:
    inner = getattr(outer, "__dict__", {}).get("base_dataloader")
    return inner if type(inner) is InnerLoader else None


def _replace(kind: type, name: str, ours: Callable[..., Any]) -> None:
    """Have a method call `ours(outer, inner, original, ...)` if the loader has an InnerLoader."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(outer: Any, *arguments: Any, **keywords: Any) -> Any:
        if (inner := _inner_of(outer)) is None:
            return original(outer, *arguments, **keywords)
        return ours(outer, inner, original, *arguments, **keywords)

    setattr(kind, name, method)


def _serve_after_init(kind: Any) -> None:
    original = kind.__init__

    @functools.wraps(original)
    def initialize(outer: Any, dataset: Any, *arguments: Any, **keywords: Any) -> None:
        source = rebuilt_from(keywords.get("timeout", 0), dataset)
        original(outer, dataset, *arguments, **keywords)
        loader = outer.base_dataloader
        _refuse_second_division(outer, loader)
        if has_own_options(loader) or (outer.use_stateful_dataloader and is_served(loader)):
            _serve(outer, loader, source)

    kind.__init__ = initialize


def _refuse_second_division(outer: Any, loader: Any) -> None:
    """Raise if accelerate would divide between the ranks what one of our samplers has divided."""
    samplers, ranks = _samplers_of(loader), rank_and_size()[1]
    shard = sys.modules["accelerate.data_loader"].BatchSamplerShard
    divides = any(isinstance(one, shard) and one.num_processes > 1 for one in samplers)
    if isinstance(ours := samplers[-1], ShardSampler | LengthBatchSampler) and ranks > 1:
        is_divided = checked_place(ours._rank, ours._world_size)[1] == ranks
        if is_divided and (divides or _dispatches(outer)):
            raise ZmqLoaderError(
                f"this loader's {type(ours).__name__} gives each rank its share of the samples, "
                "and accelerate would divide that share again, so that an epoch would leave "
                "samples out. Give the sampler rank=0, world_size=1."
            )


def _samplers_of(loader: Any) -> list[Any]:
    """Return the loader's outermost sampler, the one that it wraps, and so on."""
    samplers = [torch_private.index_sampler_of(loader)]
    while wrapped := {"batch_sampler", "sampler"} & getattr(samplers[-1], "__dict__", {}).keys():
        samplers.append(getattr(samplers[-1], min(wrapped)))
    return samplers


def _serve(outer: Any, loader: Any, source: Any) -> None:
    """Give a new outer loader its InnerLoader. `source` is the loader that it was rebuilt from."""
    per_step, only_receives = 1, False
    if _dispatches(outer):
        is_one_batch = outer.split_batches or getattr(outer, "submesh_tp", None)
        per_step = 1 if is_one_batch else outer.state.num_processes
        only_receives = outer.state.process_index != 0
    outer.base_dataloader = InnerLoader(loader, per_step, only_receives)
    sampler, before = torch_private.index_sampler_of(loader), _inner_of(source)
    if skips := isinstance(sampler, sys.modules["accelerate.data_loader"].SkipBatchSampler):
        sampler.skip_batches *= per_step  # The user counts steps of the loop.
    if (
        skips
        and before is not None
        and sampler.batch_sampler is torch_private.index_sampler_of(before.inner)
        and seeding_of(loader.dataset, options_of(loader)) != "worker"
    ):
        # The original makes the batches, so that its seeds, states and statistics go on.
        skipped = before.skipped + sampler.skip_batches
        outer.base_dataloader = InnerLoader(
            before.inner, per_step, only_receives, skipped, before.progress
        )
    elif source is not None:
        loaded = Resources.of(source if before is None else before.inner).history.loaded_state
        if loaded is not None and (skips or outer.skip_batches):
            raise ZmqLoaderError(
                "this loader resumes from a loaded state already, so skip_first_batches would "
                "leave out batches that the loop has not had. Use only one of the two."
            )
        if loaded is not None:
            outer.load_state_dict(loaded.to_dict() if before is None else source.state_dict())


def _dispatches(outer: Any) -> bool:
    return issubclass(type(outer), sys.modules["accelerate.data_loader"].DataLoaderDispatcher)


def _iterate(outer: Any, inner: InnerLoader, original: Callable[[Any], Any]) -> Iterator[Any]:
    iteration = vars(outer).get("iteration", 0)
    is_used_up = inner.progress.is_loaded and inner.progress.is_last
    _create_generator(inner)
    inner.begin(iteration)
    if is_used_up and _dispatches(outer):  # A dispatcher raises if an epoch has no batch.
        next(iter(inner) if not inner.only_receives else iter(()), None)
    else:
        for steps, batch in enumerate(original(outer), outer.skip_batches + 1):
            inner.advance(steps, outer.end_of_dataloader)
            yield batch
    if is_used_up:
        outer.iteration = iteration + 1
    inner.end()


def _create_generator(inner: InnerLoader) -> None:
    """Give a SeedableRandomSampler its generator now, so that a state finds it.

    The sampler would create it at its first batch. It seeds it for each epoch in any case.
    """
    sampler = _samplers_of(inner.inner)[-1]
    seedable = sys.modules["accelerate.data_loader"].SeedableRandomSampler
    if isinstance(sampler, seedable) and sampler.generator is None:
        sampler.generator = torch.Generator(device=torch.get_default_device())


def _set_sampler(outer: Any, inner: InnerLoader, original: Any, sampler: Any) -> None:
    """Drop an epoch that a StatefulDataLoader began early, as the new sampler cannot resume it."""
    original(outer, sampler)
    if vars(inner.inner).get("_initial_iter_for_state_dict"):
        inner.close()


def _save(outer: Any, inner: InnerLoader, _: Any) -> dict[str, Any]:
    # Programs that use a StatefulDataLoader expect the next epoch after the last batch.
    return inner.save(vars(outer).get("iteration", 0), outer.use_stateful_dataloader)


def _load(outer: Any, inner: InnerLoader, _: Any, state_dict: Mapping[str, Any]) -> None:
    if state_dict or not outer.use_stateful_dataloader:  # torchdata ignores an empty state
        _create_generator(inner)
        outer.iteration = inner.load(state_dict)


def _assign(outer: Any, inner: InnerLoader, original: Any, name: str, value: Any) -> None:
    if name in _PASSED_ON and has_own_options(inner.inner):
        setattr(as_zmqloader(inner.inner), name, value)
    else:
        original(outer, name, value)


def _keep_a_file_for_each_process(module: Any) -> None:
    """Make `save_state` and `load_state` keep each process's own state of a stateful loader.

    accelerate has all processes write to one file, so the last one to finish would win.
    """
    their_save, their_load = module.save_accelerator_state, module.load_accelerator_state

    @functools.wraps(their_save)
    def save(folder: Any, *arguments: Any, **keywords: Any) -> Any:
        ours, rest = _take_out_our_loaders(arguments)
        result = their_save(folder, *rest, **keywords)
        for number, outer in ours.items():
            torch.save(outer.state_dict(), _state_file(folder, number, arguments[4]))
        return result

    @functools.wraps(their_load)
    def load(folder: Any, *arguments: Any, **keywords: Any) -> Any:
        ours, rest = _take_out_our_loaders(arguments)
        for number, outer in ours.items():
            # A process has no file of its own if only the main one called `save_state`.
            paths = (_state_file(folder, number, process) for process in (arguments[4], 0))
            if path := next(filter(Path.exists, paths), None):
                outer.load_state_dict(torch.load(path, weights_only=True))
        return their_load(folder, *rest, **keywords)

    module.save_accelerator_state, module.load_accelerator_state = save, load


def _take_out_our_loaders(arguments: tuple[Any, ...]) -> tuple[dict[int, Any], list[Any]]:
    """Return our stateful loaders by their number, and the arguments with blanks in their place.

    The arguments are the models, optimizers, schedulers, loaders, the process's index, and more.
    """
    loaders = dict(enumerate(arguments[3]))
    ours = {
        number: outer
        for number, outer in loaders.items()
        if _inner_of(outer) is not None and outer.use_stateful_dataloader
    }
    loaders |= dict.fromkeys(ours, SimpleNamespace(dataset=None))
    return ours, [*arguments[:3], list(loaders.values()), *arguments[4:]]


def _state_file(folder: Any, number: int, process: int) -> Path:
    """Return the path of a loader's state. The main process's has accelerate's own name."""
    suffix = (f"_{number}" if number else "") + (f"_process_{process}" if process else "")
    return Path(folder, f"dl_state_dict{suffix}.bin")
