"""This module loads a source's samples on several threads, and writes them in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeAlias

from zmqloader._base import descriptors
from zmqloader._base.errors import StoreError
from zmqloader._pack.recode import Recoder
from zmqloader._pack.source import BadFile, PackSource, PendingSample
from zmqloader._store.manifest import Manifest
from zmqloader._store.records import Encoded, encode_sample
from zmqloader._store.values import Unstorable
from zmqloader._store.writing.writer import Writer

Loaded: TypeAlias = Encoded | str  # a sample, or a message that says why it is bad

_GROUP_BYTES = 1 << 20
_LARGEST_GROUP = 32


def pack_source(
    source: PackSource,
    path: Path,
    recode: Recoder,
    *,
    workers: int,
    skip_bad: bool,
    overwrite: bool,
    advance: Callable[[], object],
) -> tuple[Manifest, list[str]]:
    """Write the store. Return its manifest, and a line for each bad sample that was skipped.

    Without `skip_bad`, it stops writing at the first bad sample but reads on, so that the error can
    list them all. It calls `advance` once for each sample.
    """
    bad: list[str] = []
    count = 0
    writer = Writer(path, source.classes, "overwrite" if overwrite else "new")
    try:
        samples = source.samples(writer.scratch)
        load, threads = partial(_load, recode), workers if source.threaded else 1
        with closing(_load_ahead(load, samples, threads)) as results:
            for result in results:
                count += 1
                if isinstance(result, str):
                    bad.append(result)
                elif skip_bad or not bad:
                    writer.append(result)
                advance()
        if bad and (not skip_bad or len(bad) == count):
            listing = "".join(f"\n  {line}" for line in bad)
            remedy = "" if skip_bad else "\nRepair them, or pass --skip-bad to leave them out."
            raise StoreError(f"{len(bad):,} of {count:,} samples are bad:{listing}{remedy}")
        return writer.finish(), bad
    finally:
        writer.abort()


def _load(recode: Recoder, sample: PendingSample) -> Loaded:
    try:
        return encode_sample(sample.source, recode(sample.load()))
    except (BadFile, Unstorable) as error:
        if descriptors.caused(error):  # The sample is not to blame, so it must not be skipped.
            raise
        return f"{sample.where or sample.source}: {error}"


def _load_ahead(
    load: Callable[[PendingSample], Loaded], samples: Iterable[PendingSample], workers: int
) -> Generator[Loaded, None, None]:
    """Yield the loaded samples in order, while threads load a limited number ahead."""
    if workers == 1:
        yield from map(load, samples)
        return
    # Use threads, because multiprocessing needs /dev/shm. Image codecs and zlib release the GIL.
    threads = ThreadPoolExecutor(workers)
    loading: deque[Future[list[Loaded]]] = deque()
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
                recent_size = max(recent_size // 2, *map(_size, results))
                yield from results
        loading.append(threads.submit(list, map(load, group)))
        while loading:
            yield from loading.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


def _size(loaded: Loaded) -> int:
    return 0 if isinstance(loaded, str) else sum(field.bytes for field in loaded.fields.values())
