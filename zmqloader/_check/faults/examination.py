"""Runs the tests that suit one loader, in a process that was forked from its trainer for that."""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zmqloader._base import torch_private
from zmqloader._base.import_hooks import when_imported
from zmqloader._check.faults.contents import distinct_samples, find_constant, find_nans
from zmqloader._check.faults.map_style import examine_map_style
from zmqloader._check.faults.overwriting import find_overwritten
from zmqloader._check.faults.results import Result, finding, note
from zmqloader._check.faults.sampler import examine_sampler, first_indices
from zmqloader._check.faults.streams import examine_stream
from zmqloader._check.faults.trials import (
    Batch,
    Epoch,
    Trial,
    drop_fields,
    fields_that_name_the_maker,
    samples_of,
)
from zmqloader._check.isolation import Deadlocked, Failed, call_in_fork
from zmqloader._fetch.job import Job
from zmqloader._ship.pickled_job import PickledJob

if TYPE_CHECKING:
    from zmqloader._trainer.settings import Options

_STAND_IN_WORKERS = 2  # for a loader that has only pools
_GONE = re.compile(r"no such|not (exist|found)|missing|closed|shutdown", re.IGNORECASE)


def prepare_process() -> None:
    """Keep this fork off the trainer's terminal, its thread pools and its process group."""
    import torch

    with open(os.devnull, "r+b") as nowhere:
        for descriptor in 0, 1, 2:
            os.dup2(nowhere.fileno(), descriptor)
    torch.set_num_threads(1)
    when_imported("cv2", lambda cv2: cv2.setNumThreads(0))
    if _is_distributed():
        dist = torch.distributed
        torch_private.pretend_process_group(
            dist.get_rank(), dist.get_world_size(), dist.get_backend()
        )


def _is_distributed() -> bool:
    dist = sys.modules["torch"].distributed
    return bool(dist.is_available() and dist.is_initialized())


def examine(loader: Any, options: "Options | None", is_at_exit: bool) -> Iterator[Result]:
    """Yield the results for a loader. `options` is None if torch itself makes its batches.

    With `is_at_exit`, a missing or closed file is no finding, as the program has cleaned up.
    """
    from torch.utils.data import IterDataPipe

    from zmqloader._trainer.settings import Options, read_job

    if isinstance(loader.dataset, IterDataPipe) and _is_distributed():
        yield "unchecked", "a DataPipe needs the other ranks in order to start."
        return
    options = options or Options("worker")
    job = read_job(loader, options)
    workers = loader.num_workers or _STAND_IN_WORKERS * bool(options.pools)
    persistent = loader.persistent_workers or options.pool_persistent
    real = Trial(loader, options, job, workers, job.seeding, persistent, may_end_early=True)
    fit = call_in_fork(lambda: _test_pickling(job, options))
    yield from fit
    try:
        if not job.iterable:
            facts = call_in_fork(lambda: examine_sampler(loader))
            yield from facts.results
            real = real.like(plan=first_indices(loader), persistent=persistent or facts.is_endless)
        from_pools: list[Batch] = []
        # Pools on Ray are reached through Ray's client, which does not survive a fork.
        named = options.pools and all(isinstance(pool, str | Path) for pool in options.pools)
        if named and not any(kind == "finding" for kind, _ in fit):
            try:
                from_pools = _on_pools(real).run()
            except Failed as error:
                yield _failure("the pools do not give its batches", error, is_at_exit)
        (epoch,) = real.run_epochs(1)
    except Failed as error:
        if job.iterable or real.plan:
            yield from _without_local_batches(real, from_pools, error, is_at_exit)
        else:
            yield _failure("the sampler fails", error, is_at_exit)
        return
    yield from _examine_batches(real, epoch)


def _on_pools(real: Trial) -> Trial:
    is_pinned = real.seeding == "worker" or real.options.has_installed_pools
    return real.like(on_pools=True, workers=real.workers if is_pinned else 0)


def _examine_batches(real: Trial, epoch: Epoch) -> Iterator[Result]:
    if not epoch.batches:
        yield "read", "Read no batches."
        cause = "the dataset is empty, or drop_last drops its only batch."
        yield finding("the loader is empty", (), cause)
        return
    yield "read", _describe(real, epoch.batches)
    real = real.like(ignored=fields_that_name_the_maker(epoch.batches))
    drop_fields(epoch.batches, real.ignored)
    yield from find_nans(epoch.batches, real.job.batched)
    try:
        if overwritten := list(find_overwritten(real, epoch.batches)):
            yield from overwritten  # The other tests would only see its effects.
        elif real.job.iterable:
            yield from examine_stream(real, epoch)
        else:
            yield from examine_map_style(real, epoch.batches)
    except Failed as error:
        yield "unchecked", f"reading it in another way failed.\n  {error}"


def _without_local_batches(
    real: Trial, from_pools: list[Batch], error: Failed, is_at_exit: bool
) -> Iterator[Result]:
    """Report a dataset that cannot be read here. Its data may lie only on the pools."""
    if not from_pools:
        yield _failure("making a batch fails", error, is_at_exit)
        return
    yield "read", _describe(real, from_pools)
    yield from find_nans(from_pools, real.job.batched)
    yield from find_constant(distinct_samples(from_pools, real.job.batched))
    yield "unchecked", f"most tests need local workers, and those cannot read it.\n  {error}"


def _failure(what: str, error: Failed, is_at_exit: bool) -> Result:
    if isinstance(error, Deadlocked):
        return "unchecked", str(error)
    if "CUDA" in str(error):
        return "unchecked", f"it uses the GPU, which a forked process cannot do.\n  {error}"
    if is_at_exit and _GONE.search(str(error)):
        return "unchecked", f"{what}, but the program had ended by then.\n  {error}"
    return "finding", f"{what}\n  {error}"


def _describe(real: Trial, batches: list[Batch]) -> str:
    from zmqloader._trainer.settings import wants_auto

    is_auto = real.job.seeding != "worker" and wants_auto(real.loader, real.options)
    workers = '"auto"' if is_auto else real.loader.num_workers
    return (
        f"Read {len(samples_of(batches))} samples in batches of {len(batches[0].samples)}, with "
        f'num_workers={workers} and seeding="{real.seeding}".'
    )


def _test_pickling(job: Job, options: "Options") -> list[Result]:
    """Pickle the job as for a pool. A failure is a finding only if the loader has pools."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            PickledJob(job, True, options.has_installed_pools)
        except Exception as error:
            what = "a pool cannot take this dataset"
            return [finding(what, (), str(error)) if options.pools else note(what, (), str(error))]
    texts = [str(warning.message) for warning in caught if warning.category is UserWarning]
    return [
        note(
            "a pool can take this dataset" + ", with a warning" * bool(texts), (), "\n".join(texts)
        )
    ]
