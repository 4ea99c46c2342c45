"""This module hands the slices of a pack to a Ray cluster, and merges them into the output.

Ray places the tasks, and runs them again if their node dies. The command only waits for them.
"""

import logging
import secrets
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle

from zmqloader._base.errors import StoreError
from zmqloader._base.extras import import_extra
from zmqloader._base.version import __version__
from zmqloader._pack.cluster.slice_task import Assignment, PackedSlice, pack_slice
from zmqloader._pack.cluster.workspace import PLAN, Workspace
from zmqloader._pack.driver import Outcome, Say
from zmqloader._pack.identity import digest, glimpse_files, input_id, stamp_files
from zmqloader._pack.job import PackJob
from zmqloader._pack.progress import progress_bar
from zmqloader._pack.tally import BadSamples, Tally
from zmqloader._store.store import open_store
from zmqloader._store.writing.destination import Destination, Mode
from zmqloader._store.writing.merge import merge_stores

_SLICES_PER_TASK_SLOT = 4  # so that the nodes finish together, and a lost node costs little
_FEWEST_SLICES = 16  # for a cluster that grows once it has work
_RETRIES = 10
_SECONDS_TO_REPORT = 60


def workspace_for(src: Path, split: str | None, location: str, mode: Mode) -> Workspace:
    """Return the workspace, without anything that a kill during its removal has left.

    Appends of different inputs may run at the same time, so each has its own.
    """
    workspace = Workspace(location, f"{digest([str(src), split])[:8]}." if mode == "append" else "")
    if workspace.load(PLAN) is None:
        workspace.remove()
    return workspace


@contextmanager
def connected_to_ray() -> Iterator[None]:
    """Connect to the running cluster. It never starts one."""
    ray = import_extra("ray", "ray", "--ray")
    if ray.is_initialized():
        yield
        return
    try:
        ray.init("auto", logging_level=logging.ERROR)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise StoreError(
            "found no Ray cluster to join. Run this on one of its nodes, or set $RAY_ADDRESS. "
            f"Ray says: {error}"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def pack_on_ray(
    job: PackJob, location: str, mode: Mode, workspace: Workspace, workers: int, say: Say
) -> Outcome:
    """Write the store, with `workers` CPUs for each task.

    After a failure, the finished slices stay for the next run.
    """
    assignment = _plan(job, workspace, workers)
    say(f"Spreading {assignment.slices:,} slices over the Ray cluster")
    slices: dict[int, PackedSlice] = {}
    total = job.source.length if job.source.is_counted else None
    try:
        with closing(_run_tasks(assignment, say)) as answers, progress_bar(total) as progress:
            for number, packed in answers:
                _check_missing_files(assignment, number, packed)
                if number == 0 and packed.location:  # A misfit is refused now, and not hours later.
                    first = open_store(packed.location).contents._replace(location="the input")
                    Destination(location, mode).result(first)
                slices[number] = packed
                progress.update(packed.tally.seen)
        in_order = [slices[number] for number in range(assignment.slices)]
        if kept := sum(packed.was_kept for packed in in_order):
            say(f"Kept {kept:,} slice(s) that had been finished earlier")
        tally = Tally.total(packed.tally for packed in in_order)
        if tally.bad and (not job.skip_bad or len(tally.bad) == tally.seen):
            raise BadSamples(tally, job.skip_bad)
        locations = [packed.location for packed in in_order if packed.location]
        merged = merge_stores(locations, location, mode, once=True)
    except StoreError as error:
        if assignment.is_resumed or any(p.tally.seen > len(p.tally.bad) for p in slices.values()):
            raise StoreError(
                f"{error}\nThe finished slices are kept in {workspace.location} for the next run."
            ) from None
        workspace.remove()
        raise
    workspace.remove()
    repeated = job.existing is not None and merged.count == job.existing.count
    return Outcome(merged, tally, repeated)


def _plan(job: PackJob, workspace: Workspace, workers: int) -> Assignment:
    """Choose the number of slices. A rerun keeps it, even if the cluster has changed."""
    import ray

    glimpses = glimpse_files(job.source)
    identity = input_id(job, glimpses)
    earlier, count = workspace.load(PLAN) or ("", 0)
    if earlier != identity:
        slots = int(ray.cluster_resources().get("CPU", 0)) // workers
        count = max(1, min(job.source.length, max(_FEWEST_SLICES, _SLICES_PER_TASK_SLOT * slots)))
        workspace.remove()
        workspace.save(PLAN, [identity, count])
    run = secrets.token_hex(8)
    return Assignment(job, workspace, identity, count, glimpses, workers, earlier == identity, run)


def _run_tasks(assignment: Assignment, say: Say) -> Generator[tuple[int, PackedSlice], None, None]:
    """Yield each slice's number and answer as they come. Closing it ends the other tasks."""
    import ray

    task: Any = ray.remote(num_cpus=assignment.workers, max_retries=_RETRIES)(pack_slice)
    shared = ray.put(cloudpickle.dumps(assignment))
    running = {task.remote(__version__, shared, n): n for n in range(assignment.slices)}
    try:
        while running:
            done, _ = ray.wait(list(running), timeout=_SECONDS_TO_REPORT)
            if not done:
                cpus = ray.cluster_resources().get("CPU", 0)
                say(
                    f"Waiting for {len(running):,} slice(s), which need {assignment.workers} of "
                    f"the cluster's {cpus:g} CPU(s) each. `ray status` tells more"
                )
            for answer in done:
                number = running.pop(answer)
                try:
                    yield number, ray.get(answer)
                except ray.exceptions.RayError as error:
                    if isinstance(cause := getattr(error, "cause", None), StoreError):
                        raise cause from None
                    raise StoreError(f"Ray could not pack slice {number}: {error}") from None
    finally:
        for answer in running:
            ray.cancel(answer, force=True)
        if running:
            ray.wait(list(running), num_returns=len(running), timeout=_SECONDS_TO_REPORT)


def _check_missing_files(assignment: Assignment, number: int, packed: PackedSlice) -> None:
    """Refuse a slice that lacks files only on its node, or --skip-bad would leave them out."""
    source = assignment.job.source
    span = source.span_of_slice(number, assignment.slices)
    if packed.missing and (more := packed.missing - stamp_files(source, span, 8).missing) > 0:
        raise StoreError(
            f"{packed.node} does not find {more:,} input file(s) that this machine finds. "
            "Every node must see the same input at the same path."
        )
