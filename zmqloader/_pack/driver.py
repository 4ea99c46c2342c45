"""This module loads a source's samples on several threads, and writes them in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeAlias

from zmqloader._base import descriptors
from zmqloader._base.errors import StoreUnavailable
from zmqloader._base.printing import printable
from zmqloader._pack.job import PackJob
from zmqloader._pack.progress import progress_bar
from zmqloader._pack.recode import Recoder
from zmqloader._pack.source import BadFile, PendingSample
from zmqloader._pack.tally import BadSamples, SavedTally, Tally
from zmqloader._store.manifest import Manifest, Slice
from zmqloader._store.records import Encoded, encode_sample
from zmqloader._store.values import Unstorable
from zmqloader._store.writing.destination import Mode
from zmqloader._store.writing.writer import Writer

Say: TypeAlias = Callable[[str], object]  # prints a line for the user

_GROUP_BYTES = 1 << 20
_LARGEST_GROUP = 32


class Outcome(NamedTuple):
    """An Outcome has the whole store's manifest, and what was read for it."""

    manifest: Manifest
    tally: Tally
    repeated: bool  # whether an earlier append had added these very samples


class _Loaded(NamedTuple):
    """This is a sample that has been read. Its `result` is a message if it is bad."""

    result: Encoded | str
    position: int | None
    counts: dict[str, int]

    @property
    def size(self) -> int:
        return 0 if isinstance(self.result, str) else self.result.size


def pack_span(
    job: PackJob,
    span: range,
    location: str,
    mode: Mode,
    *,
    key: str,
    slice: Slice | None,
    workers: int,
    say: Say | None,
) -> Outcome:
    """Write the samples at these positions, going on from a stopped pack with the same `key`.

    Without `skip_bad`, it stops writing at the first bad sample but reads on, so that the error can
    list them all. Without `say`, it shows no progress either.
    """
    # An input without classes has the labels of the store that it, or its slice, is appended to.
    classes = job.source.classes or (None if mode == "append" else job.options.store_classes)
    writer = Writer(
        location, classes, mode, compress=job.compress, resume_key=key.encode(), slice=slice,
        once=True,
    )  # fmt: skip
    try:
        if say and writer.resumed_note:
            say(f"Going on with an earlier pack, which had written {writer.count:,} samples")
        tally = _write(job, span, writer, workers, shows_progress=say is not None)
        if tally.bad and not (job.skip_bad and (writer.count or slice)):
            raise BadSamples(tally, job.skip_bad)
        return Outcome(writer.finish(), tally, writer.repeated)
    except (KeyboardInterrupt, SystemExit, StoreUnavailable):
        writer.suspend()
        raise
    except BaseException:
        writer.abort()
        raise


def _write(job: PackJob, span: range, writer: Writer, workers: int, shows_progress: bool) -> Tally:
    source, saved = job.source, SavedTally(writer.scratch, writer.resumed_note)
    tally, position = saved.tally, max(span.start, saved.position)
    samples = source.samples(range(position, span.stop), writer.scratch)
    load, threads = partial(_load, job.recoder()), workers if source.threaded else 1
    total = len(span) if source.is_counted else None
    with (
        closing(_load_ahead(load, samples, threads)) as results,
        progress_bar(total, tally.seen, shows_progress) as progress,
    ):
        for result, own_position, counts in results:
            position = 1 + (position if own_position is None else own_position)
            tally.seen += 1
            if counts:
                tally.counts.update(counts)
            if isinstance(result, str):
                saved.add_bad(result)
            elif job.skip_bad or not tally.bad:
                writer.note = saved.note(position)
                writer.append(result)
            if not source.is_counted and tally.seen > 1:
                progress.total = 1 + (tally.seen - 1) * len(span) // (position - span.start)
            progress.update()
    return tally


def _load(recode: Recoder, sample: PendingSample) -> _Loaded:
    counts = dict(sample.counts or ())
    try:
        encoded = encode_sample(sample.source, recode(sample.load(), counts))
    except (BadFile, Unstorable) as error:
        if descriptors.caused(error):  # The sample is not to blame, so it must not be skipped.
            raise
        message = printable(f"{sample.where or sample.source}: {error}")
        return _Loaded(message, sample.position, dict(sample.counts or ()))
    return _Loaded(encoded, sample.position, counts)


def _load_ahead(
    load: Callable[[PendingSample], _Loaded], samples: Iterable[PendingSample], workers: int
) -> Generator[_Loaded, None, None]:
    """Yield the loaded samples in order, while threads load a limited number ahead."""
    if workers == 1:
        yield from map(load, samples)
        return
    # Use threads, because multiprocessing needs /dev/shm. Image codecs and zlib release the GIL.
    threads = ThreadPoolExecutor(workers)
    loading: deque[Future[list[_Loaded]]] = deque()
    # Submit small samples in groups, because submitting one costs more than loading it.
    group: list[PendingSample] = []
    recent_size = _GROUP_BYTES
    try:
        for sample in samples:
            group.append(sample)
            if len(group) >= min(_LARGEST_GROUP, _GROUP_BYTES // max(1, recent_size, sample.size)):
                loading.append(threads.submit(list, map(load, group)))
                group = []
            if len(loading) > 2 * workers:
                results = loading.popleft().result()
                recent_size = max(recent_size // 2, *(loaded.size for loaded in results))
                yield from results
        loading.append(threads.submit(list, map(load, group)))
        while loading:
            yield from loading.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
