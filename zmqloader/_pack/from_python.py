"""This module has `pack` and `StoreWriter`, which store samples that Python code provides."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from zmqloader._base import descriptors
from zmqloader._base.errors import StoreError
from zmqloader._pack.objects.encoder import SampleEncoder
from zmqloader._pack.objects.processes import encode_in_processes
from zmqloader._pack.progress import progress_bar
from zmqloader._pack.recode import Recoder
from zmqloader._pack.source import enough_descriptors
from zmqloader._store.folders import absolute
from zmqloader._store.store import open_store, store_exists
from zmqloader._store.writing.destination import Mode
from zmqloader._store.writing.writer import Writer


class StoreWriter:
    """Writes a store one sample at a time. Use it in a `with` block, or call `close`.

    The store appears only then. After an exception in the block, `path` is as it was.

    Args:
        fields: names for the items of a tuple, so that it is read as a dict.
        images, masks: the fields that hold an image file's bytes or path. They are checked and
            stored as they are, and decoded when read.
        audio, videos: the same, for the fields that hold sound or video files.
        classes: the class names, by label. With `append`, they are matched with the store's by
            name, and without them the labels are the store's own.
        overwrite: replace a store that is at `path`.
        append: add the samples to the store at `path`, or make it if there is none.
        compress: compress the samples with zstd.
        tile, max_side, quality, decoded: for those files, as in `zmqloader pack`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        fields: Sequence[str] | None = None,
        images: Sequence[str] = (),
        masks: Sequence[str] = (),
        audio: Sequence[str] = (),
        videos: Sequence[str] = (),
        classes: Sequence[str] = (),
        overwrite: bool = False,
        append: bool = False,
        compress: bool = False,
        tile: bool = False,
        max_side: int | None = None,
        quality: int | None = None,
        decoded: bool = False,
    ) -> None:
        named = {"fields": fields or (), "images": images, "masks": masks, "classes": classes}
        for argument, names in (*named.items(), ("audio", audio), ("videos", videos)):
            if not _is_list_of_names(names):
                raise TypeError(f"{argument} must be a list of names, in order")
        if fields and len(set(fields)) < len(fields):
            raise ValueError("fields has a name twice")
        if (tile or max_side or quality) and not images:
            raise ValueError("tile, max_side and quality apply to the fields named in images=")
        if decoded and not (images or masks):
            raise ValueError("decoded applies to the fields named in images= and masks=")
        if append and overwrite:
            raise ValueError("pass append or overwrite, and not both")
        recoder = Recoder(tile, max_side, quality, decoded)
        self._encode = SampleEncoder(
            fields, images, masks, recoder, {"audio": audio, "video": videos}
        )
        mode: Mode = "append" if append else "overwrite" if overwrite else "new"
        own_classes = list(map(str, classes)) or (None if append else [])
        location = absolute(path)
        with enough_descriptors(1):
            has_samples = append and store_exists(location)
            self._first = open_store(location).manifest.count if has_samples else 0
            self._writer = Writer(location, own_classes, mode, compress=compress)
        self._finished = False

    def write(self, sample: Any, source: str | os.PathLike[str] | None = None) -> None:
        """Add a dict, a tuple or one value. If it is refused, you can go on with the next.

        `StoreDataset.source` will return `source` for this sample. The default is its index in the
        whole store.
        """
        if self._writer.closed:
            raise StoreError("this StoreWriter is closed")
        index = self._first + self._writer.count
        self._writer.append(
            self._encode(sample, str(index) if source is None else os.fspath(source))
        )

    def close(self) -> None:
        """Complete the store."""
        if not self._finished:
            if self._writer.closed:
                raise StoreError("the store was not written, because of an earlier error")
            self._writer.finish()
            self._finished = True

    def __enter__(self) -> "StoreWriter":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._writer.abort()


def pack(
    data: Any,
    path: str | os.PathLike[str],
    *,
    fields: Sequence[str] | None = None,
    images: Sequence[str] = (),
    masks: Sequence[str] = (),
    audio: Sequence[str] = (),
    videos: Sequence[str] = (),
    classes: Sequence[str] | None = None,
    overwrite: bool = False,
    append: bool = False,
    compress: bool = False,
    tile: bool = False,
    max_side: int | None = None,
    quality: int | None = None,
    decoded: bool = False,
    workers: int = 1,
    processes: int = 0,
) -> None:
    """Write every sample of a Dataset or an iterable to a store.

    It takes StoreWriter's arguments. `classes` defaults to the dataset's own `classes`.
    With `workers` above 1, that many threads call a map-style dataset's `__getitem__`.
    With `processes`, that many processes do, which is faster for a dataset that holds the GIL.
    """
    if isinstance(data, str | bytes | os.PathLike | Mapping):
        raise TypeError(
            f"pack takes a Dataset or an iterable of samples, not a {type(data).__name__}. "
            "For files, run `zmqloader pack SRC STORE`."
        )
    if classes is None:
        own = getattr(data, "classes", None)
        classes = own if own is not None and _is_list_of_names(own) else ()
    total = _length_if_indexed(data)
    if type(processes) is not int or processes < 0:
        raise ValueError(f"processes must be a whole number, not {processes!r}")
    if processes and workers > 1:
        raise ValueError("pass workers for threads or processes for processes, and not both")
    if processes and total is None:
        raise ValueError("processes needs a dataset with __len__ and __getitem__, not an iterable")
    writer = StoreWriter(
        path, fields=fields, images=images, masks=masks, classes=classes, overwrite=overwrite,
        append=append, compress=compress, tile=tile, max_side=max_side, quality=quality,
        decoded=decoded, audio=audio, videos=videos,
    )  # fmt: skip
    with writer, descriptors.explained(StoreError), progress_bar(total) as progress:
        if processes and total:
            encoded = encode_in_processes(data, total, writer._encode, writer._first, processes)
            with closing(encoded):
                for sample in encoded:
                    writer._writer.append(sample)
                    progress.update()
        else:
            for sample in data if total is None else _read_ahead(data, total, workers):
                writer.write(sample)
                progress.update()


def _is_list_of_names(names: Any) -> bool:
    ordered = isinstance(names, Sequence | np.ndarray) and not isinstance(names, str)
    return ordered and all(isinstance(name, str) for name in names)


def _length_if_indexed(data: Any) -> int | None:
    """Return the length of a map-style dataset, or None for an iterable.

    It checks for torch's IterableDataset, because that inherits a `__getitem__` that only raises.
    """
    kinds = {kind.__name__ for kind in type(data).__mro__}
    if isinstance(data, Sized) and hasattr(data, "__getitem__") and "IterableDataset" not in kinds:
        return len(data)
    if not isinstance(data, Iterable):
        raise TypeError(f"a {type(data).__name__} is neither a Dataset with a length nor iterable")
    return None


def _read_ahead(dataset: Any, total: int, workers: int) -> Iterator[Any]:
    """Yield the dataset's samples in order, while `workers` threads read ahead."""
    if workers <= 1:
        for index in range(total):
            yield dataset[index]
        return
    with ThreadPoolExecutor(workers) as threads:
        reading = deque(
            threads.submit(dataset.__getitem__, i) for i in range(min(2 * workers, total))
        )
        for index in range(total):
            if index + 2 * workers < total:
                reading.append(threads.submit(dataset.__getitem__, index + 2 * workers))
            yield reading.popleft().result()
