"""Loads a source's entries in parallel and writes them in order."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from zmqloader._errors import StoreError
from zmqloader._pack.source import BadFile, Source
from zmqloader._store.manifest import Manifest
from zmqloader._store.writer import Sample, write_store


def pack_source(
    source: Source,
    path: Path,
    *,
    workers: int,
    skip_bad: bool,
    overwrite: bool,
    advance: Callable[[], object],
) -> tuple[Manifest, list[str]]:
    """Return the manifest, and a line for each bad file that was skipped."""
    bad: list[str] = []

    def good_samples() -> Iterator[Sample]:
        for name, result in _load_ahead(source, workers):
            try:
                sample = result()
            except BadFile as error:
                bad.append(f"{name}: {error}")
            else:
                if skip_bad or not bad:
                    yield name, sample
            advance()
        if bad and (not skip_bad or len(bad) == source.count):
            listing = "".join(f"\n  {line}" for line in bad)
            remedy = "" if skip_bad else "\nRepair them, or pass --skip-bad to leave them out."
            raise StoreError(f"{len(bad)} of {source.count} files are bad:{listing}{remedy}")

    return write_store(path, good_samples(), classes=source.classes, overwrite=overwrite), bad


def _load_ahead(
    source: Source, workers: int
) -> Iterator[tuple[str, Callable[[], Mapping[str, Any]]]]:
    if not source.threaded:
        yield from ((entry.source, entry.load) for entry in source.entries)
        return
    # Threads, as process pools need /dev/shm. Image codecs and zlib release the GIL.
    with ThreadPoolExecutor(workers) as threads:
        loading: deque[tuple[str, Future[Mapping[str, Any]]]] = deque()
        for entry in source.entries:
            loading.append((entry.source, threads.submit(entry.load)))
            if len(loading) > 2 * workers:
                name, future = loading.popleft()
                yield name, future.result
        yield from ((name, future.result) for name, future in loading)
