"""This module packs a whole input, or one slice of it, on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager

from zmqloader._base.errors import StoreError, StoreUnavailable
from zmqloader._pack.driver import Outcome, Say, pack_span
from zmqloader._pack.identity import glimpse_files, input_id, resume_key, stamp_files
from zmqloader._pack.job import PackJob
from zmqloader._pack.tally import BadSamples
from zmqloader._store.manifest import Slice
from zmqloader._store.store import open_store, store_exists
from zmqloader._store.writing.destination import Mode


def pack_here(
    job: PackJob, location: str, mode: Mode, part: tuple[int, int] | None, workers: int, say: Say
) -> Outcome:
    """Write the store. `part` is the number of the slice to pack, and the number of slices."""
    span = job.source.span_of_slice(*part or (0, 1))
    key = resume_key(job, span, stamp_files(job.source, span, workers))
    slice = Slice(*part, input_id(job, glimpse_files(job.source))) if part else None
    return pack_span(job, span, location, mode, key=key, slice=slice, workers=workers, say=say)


@contextmanager
def mode_for_slice(location: str, mode: Mode, number: int) -> Iterator[Mode]:
    """Yield the mode in which a slice cannot replace another, or refuse its output path.

    A slice overwrites only a slice of its own number. So of several that are given one path, at
    most one succeeds, however they are timed.
    """
    is_replacing = _holds_slice(location, number)
    try:
        yield mode if is_replacing else "new"
    except (BadSamples, StoreUnavailable):
        raise
    except StoreError:
        _holds_slice(location, number)  # Another slice may have been quicker.
        raise


def _holds_slice(location: str, number: int) -> bool:
    """Return True if that slice is there, and False if no store is. Refuse any other store."""
    if not store_exists(location):
        return False
    there = open_store(location).contents.slice
    if there is None or there.number != number:
        what = f"slice {there.number}/{there.total}" if there else "a whole store"
        raise StoreError(
            f"{location} holds {what}, which slice {number} must not replace. "
            f"Give each slice a path of its own, such as {location}-{number}."
        ) from None
    return True
