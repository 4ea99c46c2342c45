"""Defines ZmqLoader, which checks its arguments and has the public methods.

The loading itself starts in iterator.py, which plain DataLoaders use too after `install()`.
"""

import copy
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from zmqloader._base.errors import warn
from zmqloader._client.discovery import PoolsArgument, parse_pools
from zmqloader._ship.modules.user_code import gather_user_code
from zmqloader._trainer.engine.device import check_device
from zmqloader._trainer.engine.turns import Turn
from zmqloader._trainer.install import make_iterator, options_of
from zmqloader._trainer.options import TaggedTimeout, rebuilt_from
from zmqloader._trainer.resources import Resources
from zmqloader._trainer.resume.lightning import (
    arguments_not_recorded,
    lightning_progress,
    state_skipped_by_lightning,
)
from zmqloader._trainer.resume.replay import replay
from zmqloader._trainer.resume.sampler_state import SamplerParts
from zmqloader._trainer.resume.state import setup_of
from zmqloader._trainer.resume.state_checks import decode_and_check_state
from zmqloader._trainer.settings import (
    HANG_SECONDS,
    MAX_REPLACED,
    AutoWorkers,
    Options,
    check_worker_count,
    read_job,
)
from zmqloader._trainer.stats.recorder import StatsRecorder
from zmqloader._trainer.stats.result import Stats

# The options that are also attributes of the loader.
KEYWORDS = (
    "pools", "key_file", "device", "seeding", "check_finite", "encrypt", "pool_timeout",
    "hang_timeout", "on_error", "max_replaced",
)  # fmt: skip

T = TypeVar("T")
Self = TypeVar("Self", bound="ZmqLoader[Any]")


class ZmqLoader(DataLoader[T]):
    """A DataLoader whose workers send batches over ZeroMQ, from this machine or from others.

    It takes DataLoader's arguments, and these:

    Args:
        num_workers: may also be "auto", for the fewest local workers that keep the loop fed, within
            this rank's share of the CPUs and the memory. It needs seeding="batch" or "sample".
        pools: running `zmqloader serve` pools, which work beside the `num_workers` local workers.
            Each one is "tcp://HOST:PORT", where HOST may have several addresses; or a folder that
            pools announce themselves in; or what `zmqloader.ray.start_pools` returns.
            With an IterableDataset or seeding="worker", the `num_workers` workers run on the pools.
        key_file: the key shared with the pools. By default $ZMQLOADER_KEY_FILE, or else the user's
            default key file.
        device: deliver batches on this device. For CUDA they are pinned and copied ahead of time.
        seeding: "batch" seeds each batch anew, so that it is the same whichever worker makes it.
            "sample" seeds each sample by its index, so that the batch size and the rank do not
            matter either.
            "worker" gives DataLoader's own seeds and batches. An IterableDataset always uses that.
        check_finite: raise on a NaN or an infinity, naming the sample and the field.
        encrypt: refuse pools that were started without --encrypt.
        pool_timeout: how many seconds to wait when no worker is left. By default 300, or 10 for
            addresses that have never answered.
        hang_timeout: a worker that spends this many seconds on one sample is killed and replaced.
        on_error: "replace" puts another sample in the place of one that raises, and logs it.
        max_replaced: raise after all, once over this fraction of an epoch's samples has failed.
    """

    # The attributes that have the name of an option, but belong to a subclass.
    _zmqloader_foreign: frozenset[str] = frozenset()
    _zmqloader_may_widen = False  # whether prefetch_factor was left out

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        pools: PoolsArgument = None,
        key_file: str | os.PathLike[str] | None = None,
        device: torch.device | str | int | None = None,
        seeding: Literal["batch", "sample", "worker"] = "batch",
        check_finite: bool = False,
        encrypt: bool = False,
        pool_timeout: float | None = None,
        hang_timeout: float = HANG_SECONDS,
        on_error: Literal["raise", "replace"] = "raise",
        max_replaced: float = MAX_REPLACED,
    ) -> None:
        _checked("prefetch_factor", prefetch_factor)
        vars(self)["_zmqloader_may_widen"] = prefetch_factor is None
        workers = (
            _checked("num_workers", num_workers) if isinstance(num_workers, str) else num_workers
        )
        options = Options(
            seeding, _checked("pools", pools), key_file, _checked("device", device), check_finite,
            encrypt, pool_timeout, hang_timeout, on_error, max_replaced,
        )  # fmt: skip
        if (source := rebuilt_from(timeout, dataset)) is not None:
            options = _inherited(options, source)
        if options.pools and workers == 0:
            # DataLoader allows these two only with local workers, but they apply to pools as well.
            options = dataclasses.replace(
                options,
                pool_prefetch_factor=prefetch_factor or options.pool_prefetch_factor,
                pool_persistent=persistent_workers or options.pool_persistent,
            )
            prefetch_factor, persistent_workers = None, False
        check_worker_count(dataset, options, workers)
        # The loader never reads these attributes, as a subclass may have a `device` of its own.
        if foreign := frozenset(name for name in KEYWORDS if hasattr(self, name)):
            self._zmqloader_foreign = foreign
        for name in sorted(foreign):
            _warn_if_meant_as_option(self, options, name, getattr(self, name))
        vars(self).update(
            {name: getattr(options, name) for name in KEYWORDS if name not in foreign}
        )
        vars(self)["timeout"] = TaggedTimeout(0, options)
        with arguments_not_recorded(self):
            super().__init__(
                dataset,
                batch_size,
                shuffle,
                sampler,
                batch_sampler,
                workers,
                collate_fn,
                pin_memory,
                drop_last,
                timeout,
                worker_init_fn,
                multiprocessing_context,
                generator,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
                pin_memory_device=pin_memory_device,
                in_order=in_order,
            )

    @property
    def _zmqloader_options(self) -> Options:
        return options_of(self)

    def __setattr__(self, attr: str, val: Any) -> None:
        """Check an option that is assigned later. It takes effect at the next `iter()`."""
        is_set_up = "_iterator" in vars(self)
        is_foreign = attr in self._zmqloader_foreign
        if is_set_up and (is_foreign or (attr in KEYWORDS and _is_assigned_by_subclass(self))):
            _warn_if_meant_as_option(self, self._zmqloader_options, attr, val)
            vars(self)["_zmqloader_foreign"] = self._zmqloader_foreign | {attr}
        elif is_set_up:
            val = _checked(attr, val)
            if attr == "prefetch_factor":
                vars(self)["_zmqloader_may_widen"] = val is None
            if attr in KEYWORDS:
                self._change_option(attr, val)
            elif attr == "num_workers" and isinstance(val, AutoWorkers):
                check_worker_count(self.dataset, self._zmqloader_options, val)
        if attr == "shuffle" and type(self) is ZmqLoader and _contradicts(self.sampler, val):
            raise ValueError("shuffle cannot be changed later. Make a new loader.")
        super().__setattr__(attr, val)

    def _change_option(self, name: str, value: Any) -> None:
        before, history = self._zmqloader_options, Resources.of(self).history
        options = dataclasses.replace(before, **{name: value})
        check_worker_count(self.dataset, options, self.num_workers)
        if options.seeding != before.seeding and (history.current or history.loaded_state):
            raise ValueError(
                "seeding cannot be changed once the loader has been iterated or given a state, "
                "because states and replay() depend on it. Make a new loader."
            )
        vars(self)["timeout"] = TaggedTimeout(self.timeout, options, self.dataset)

    def close(self) -> None:
        """Stop the workers and disconnect from the pools now. Iterating again starts afresh."""
        self._iterator = None
        Resources.of(self).close()

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that the loop took, as numbers and a string.

        `state["epoch"]` is the epoch that a loader with this state continues or starts.
        """
        setup, parts = setup_of(self, self._zmqloader_options), SamplerParts.of(self)
        history = Resources.of(self).history
        with Turn():
            state = history.save(setup, parts, self.generator is None, lightning_progress())
        return state.to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration resume from a saved state. This also stops the workers."""
        setup, parts = setup_of(self, self._zmqloader_options), SamplerParts.of(self)
        with Turn(is_exclusive=True):
            Resources.of(self).history.load(decode_and_check_state(state_dict), setup, parts)
        self.close()

    def replay(
        self,
        batch: int | None = None,
        *,
        epoch: int | None = None,
        seed: tuple[int, int, int] | None = None,
        indices: Any = None,
        repeats: Sequence[int] = (),
    ) -> Any:
        """Make a batch again in this process, where a debugger can follow. The run is not affected.

        Args:
            batch, epoch: their numbers, from 0. By default the batch that the loop last asked for.
            seed, indices, repeats: as an error gives them. With these it works in a new process.
        """
        options, resources = self._zmqloader_options, Resources.of(self)
        loaded = replay(
            self, read_job(self, options), resources.history, batch, epoch, seed, indices, repeats
        )
        if options.device is None:
            return loaded
        feed = resources.feed(options.device)
        return feed.deliver(feed.stage(loaded))

    def stats(self, *, reset: bool = False) -> Stats:
        """Return where the loop's time has gone. Print the result for a table and advice.

        With `reset`, the counting then starts afresh.
        """
        resources = Resources.of(self)
        persistent = self.persistent_workers or self._zmqloader_options.pool_persistent
        policy = resources.sizer.policy if resources.sizer else None
        stats = resources.recorders.recorder.summarize(persistent, policy)
        if reset:
            resources.recorders.recorder = StatsRecorder()
        return stats

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_zmqloader": copy.copy(Resources.of(self))}

    def _get_iterator(self) -> Any:
        """DataLoader.__iter__ calls this when it needs a new iterator."""
        if (state := state_skipped_by_lightning(self)) is not None:
            self.load_state_dict(state)
        return make_iterator(self)


def as_zmqloader(loader: DataLoader[T]) -> ZmqLoader[T]:
    """Return a ZmqLoader that shares all its attributes with a DataLoader that we serve."""
    view: ZmqLoader[T] = object.__new__(ZmqLoader)
    object.__setattr__(view, "__dict__", vars(loader))
    return view


def _inherited(options: Options, source: Any) -> Options:
    """Return the options of a loader that a framework rebuilds from `source`.

    It passes on only the arguments that it knows of, so the others come from `source`.
    """
    if Resources.of(source).history.loaded_state is not None:
        warn(
            "a framework has rebuilt this loader, and the new one does not have the state that "
            "was loaded. Leave the state to the framework's own checkpoints."
        )
    defaults = vars(Options("batch"))
    given = {name: value for name, value in vars(options).items() if value != defaults[name]}
    return dataclasses.replace(options_of(source), **given)


def _contradicts(sampler: Any, shuffle: Any) -> bool:
    return type(sampler) is (SequentialSampler if shuffle else RandomSampler)


def _checked(name: str, value: Any) -> Any:
    """Return an option's value in the form in which the loader keeps it."""
    if name == "pools" and (value := parse_pools(value)):
        gather_user_code()  # read the files now, before the user edits them for another run
    elif name == "device" and value is not None:
        check_device(value := torch.device(value))
    elif name == "prefetch_factor" and value is not None and value < 1:
        raise ValueError("prefetch_factor must be at least 1")
    elif name == "num_workers" and isinstance(value, str):
        if value != "auto":
            raise ValueError(f"num_workers must be a number or 'auto', not {value!r}")
        value = AutoWorkers()
    elif name == "num_workers" and value < 0:
        raise ValueError("num_workers must not be negative")
    return value


def _warn_if_meant_as_option(owner: ZmqLoader[Any], now: Options, name: str, value: Any) -> None:
    """Warn that a subclass's attribute is not our option of that name, unless that is evident."""
    is_declared = name in owner._zmqloader_foreign
    if is_declared and name == "device":  # Many subclasses move their batches themselves.
        return
    try:
        if name == "pools":
            value = parse_pools(value)
        elif name == "device" and value is not None:
            value = torch.device(value)
        if dataclasses.replace(now, **{name: value}) == now:
            return
    except (TypeError, ValueError, RuntimeError):
        if is_declared:
            return
    warn(
        f"{type(owner).__name__}.{name} is the subclass's own attribute, and does not set "
        f"ZmqLoader's option of that name. To set the option, pass {name}= to ZmqLoader.__init__. "
        "Otherwise, rename the attribute or ignore this warning."
    )


def _is_assigned_by_subclass(loader: ZmqLoader[Any]) -> bool:
    """Return True if the assignment now under way is in one of the loader's own methods."""
    frame = sys._getframe(2)
    # Lightning wraps `__setattr__` in a function called `wrapper`.
    while frame.f_back and frame.f_code.co_name in ("__setattr__", "wrapper"):
        frame = frame.f_back
    code = frame.f_code
    is_method = any(code.co_name in vars(kind) for kind in type(loader).__mro__)
    first = code.co_varnames[0] if is_method and code.co_argcount else "self"
    return frame.f_locals.get(first) is loader
