"""This module packs one slice on a node of a Ray cluster."""

import functools
import pickle
import socket
from collections import Counter
from typing import NamedTuple

from zmqloader._base.errors import StoreError
from zmqloader._base.version import __version__
from zmqloader._pack.cluster.workspace import PLAN, Workspace
from zmqloader._pack.driver import pack_span
from zmqloader._pack.files.images import ignore_warnings
from zmqloader._pack.identity import Glimpse, digest, glimpse, resume_key, stamp_files
from zmqloader._pack.job import PackJob
from zmqloader._pack.source import enough_descriptors
from zmqloader._pack.tally import BadSamples, Tally
from zmqloader._store.manifest import Slice


class Assignment(NamedTuple):
    """An Assignment is what the tasks of one pack have in common."""

    job: PackJob
    workspace: Workspace
    input_id: str
    slices: int
    glimpses: dict[str, Glimpse]  # of some input files, as the command sees them
    workers: int
    is_resumed: bool
    run: str  # It is random, so that a node's checks count only for one run.


class PackedSlice(NamedTuple):
    """A PackedSlice is a task's answer."""

    location: str | None  # None if there are bad samples that are not to be skipped
    tally: Tally
    missing: int  # the number of input files that the node did not find
    node: str
    was_kept: bool  # whether an earlier run had finished it


def pack_slice(version: str, pickled: bytes, number: int) -> PackedSlice:
    """Pack a slice, unless it has been packed from the same files. Ray may call this again."""
    node = f"the node {socket.gethostname()}"
    if version != __version__:
        raise StoreError(f"{node} has zmqloader {__version__}, and this machine has {version}")
    ignore_warnings()
    try:
        return _pack_slice(_accept(pickled), number, node)
    except (StoreError, OSError) as error:
        error_type = type(error) if isinstance(error, StoreError) else StoreError
        raise error_type(f"on {node}, {error}") from None


@functools.lru_cache(maxsize=1)
def _accept(pickled: bytes) -> Assignment:
    """Unpickle the assignment, and check that this node sees what the command sees."""
    assignment: Assignment = pickle.loads(pickled)
    for path, seen in glimpse(list(assignment.glimpses)).items():
        if seen != assignment.glimpses[path]:
            raise StoreError(
                f"the input file {path} {'differs' if seen else 'cannot be read'}. "
                "Every node must see the same input at the same path."
            )
    if assignment.workspace.load(PLAN) != [assignment.input_id, assignment.slices]:
        raise StoreError(
            f"the folder {assignment.workspace.location} cannot be seen. "
            "The output must be a URL, or lie in a folder that all the nodes share."
        )
    return assignment


def _pack_slice(assignment: Assignment, number: int, node: str) -> PackedSlice:
    job, workspace, input_id, count, _, workers, *_ = assignment
    span = job.source.span_of_slice(number, count)
    stamp = stamp_files(job.source, span, workers)
    # The name changes with the files, so a slice that is out of date is never found.
    name = f"{number}-{digest([input_id, count, resume_key(job, span, stamp)])}"
    location, report = workspace.place(name), f"{name}.report"
    if kept := workspace.load(report):
        seen, bad, counts = kept
        return PackedSlice(location, Tally(seen, bad, Counter(counts)), stamp.missing, node, True)
    # Only this host may go on with it, as a shared disk can keep a lost node's lock for minutes.
    key = f"{name} on {node}"
    try:
        with enough_descriptors(workers):
            tally = pack_span(
                job, span, location, "overwrite", key=key, slice=Slice(number, count, input_id),
                workers=workers, say=None,
            ).tally  # fmt: skip
    except BadSamples as error:
        return PackedSlice(None, error.tally, stamp.missing, node, False)
    workspace.save(report, [tally.seen, tally.bad, dict(tally.counts)])
    return PackedSlice(location, tally, stamp.missing, node, False)
