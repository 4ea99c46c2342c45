"""This module has `pack` and `StoreWriter`, which store samples that Python code provides."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from zmqloader._base import descriptors
from zmqloader._base.errors import StoreError
from zmqloader._pack.files.images import checked_image
from zmqloader._pack.files.tree import read_file
from zmqloader._pack.progress import progress_bar
from zmqloader._pack.recode import Recoder
from zmqloader._pack.source import BadFile, PackOptions, enough_descriptors
from zmqloader._store.records import Form, encode_sample
from zmqloader._store.values import Unstorable
from zmqloader._store.writing.writer import Writer


class StoreWriter:
    """Writes a store one sample at a time. Use it in a `with` block, or call `close`.

    The store appears only then. After an exception in the block, `path` is as it was.

    Args:
        fields: names for the items of a tuple, so that it is read as a dict.
        images, masks: the fields that hold an image file's bytes or path. They are checked and
            stored as they are, and decoded when read.
        classes: the class names, by label.
        overwrite: replace a store that is at `path`.
        tile, max_side, quality: for those files, as in `zmqloader pack`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        fields: Sequence[str] | None = None,
        images: Sequence[str] = (),
        masks: Sequence[str] = (),
        classes: Sequence[str] = (),
        overwrite: bool = False,
        tile: bool = False,
        max_side: int | None = None,
        quality: int | None = None,
    ) -> None:
        named = {"fields": fields or (), "images": images, "masks": masks, "classes": classes}
        for argument, names in named.items():
            if not _is_list_of_names(names):
                raise TypeError(f"{argument} must be a list of names, in order")
        if fields and len(set(fields)) < len(fields):
            raise ValueError("fields has a name twice")
        if (tile or max_side or quality) and not images:
            raise ValueError("tile, max_side and quality apply to the fields named in images=")
        self._recode = Recoder(tile, max_side, quality)
        self._fields = fields
        self._is_mask = dict.fromkeys(images, False) | dict.fromkeys(masks, True)
        with enough_descriptors(1):
            self._writer = Writer(
                Path(path), list(map(str, classes)), "overwrite" if overwrite else "new"
            )
        self._finished = False

    def write(self, sample: Any, source: str | os.PathLike[str] | None = None) -> None:
        """Add a dict, a tuple or one value. If it is refused, you can go on with the next.

        `StoreDataset.source` will return `source` for this sample. The default is its index.
        """
        if self._writer.closed:
            raise StoreError("this StoreWriter is closed")
        name = str(self._writer.count) if source is None else os.fspath(source)
        try:
            fields, form = self._split_into_fields(sample)
            for field, is_mask in self._is_mask.items():
                fields[field] = _checked_file(field, fields, is_mask)
            encoded = encode_sample(name, self._recode(fields), form)
        except (BadFile, Unstorable) as error:
            advice = f". {descriptors.advice()}" if descriptors.caused(error) else ""
            raise StoreError(f"cannot store sample {name}: {error}{advice}") from None
        self._writer.append(encoded)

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

    def _split_into_fields(self, sample: Any) -> tuple[dict[str, Any], Form]:
        """Return the sample's values by field name, and the form in which to read it back."""
        if isinstance(sample, Mapping):
            if self._fields:
                raise Unstorable("it is a dict, and fields= names the items of a tuple")
            if not all(isinstance(name, str) for name in sample):
                return {"0": sample}, "value"
            return {str(name): value for name, value in sample.items()}, "dict"
        # A list is a sample's fields only if they have been named, as it may be a row of numbers.
        is_several = isinstance(sample, tuple) or (isinstance(sample, list) and self._fields)
        items = list(sample) if is_several else [sample]
        if self._fields:
            if len(items) != len(self._fields):
                raise Unstorable(f"it has {len(items)} items for {len(self._fields)} fields")
            return dict(zip(self._fields, items, strict=True)), "dict"
        names = getattr(sample, "_fields", None) if is_several else None
        names = names or [str(position) for position in range(len(items))]
        return dict(zip(names, items, strict=True)), "tuple" if is_several else "value"


def _is_list_of_names(names: Any) -> bool:
    ordered = isinstance(names, Sequence | np.ndarray) and not isinstance(names, str)
    return ordered and all(isinstance(name, str) for name in names)


def _checked_file(field: str, fields: dict[str, Any], is_mask: bool) -> Any:
    """Return the image that the field gives as bytes or as a path, after checking it."""
    value = fields.get(field)
    if not isinstance(value, bytes | str | os.PathLike):
        raise Unstorable(f"it has no field {field!r} with an image file's bytes or path")
    try:
        return checked_image(
            value if isinstance(value, bytes) else read_file(value), PackOptions(), is_mask
        )
    except BadFile as error:
        what = "" if isinstance(value, bytes) else f", {value}"
        raise Unstorable(f"the field {field!r}{what}: {error}") from None


def pack(
    data: Any,
    path: str | os.PathLike[str],
    *,
    fields: Sequence[str] | None = None,
    images: Sequence[str] = (),
    masks: Sequence[str] = (),
    classes: Sequence[str] | None = None,
    overwrite: bool = False,
    tile: bool = False,
    max_side: int | None = None,
    quality: int | None = None,
    workers: int = 1,
) -> None:
    """Write every sample of a Dataset or an iterable to a new store.

    It takes StoreWriter's arguments. `classes` defaults to the dataset's own `classes`.
    With `workers` above 1, that many threads call a map-style dataset's `__getitem__`.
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
    samples = data if total is None else _read_ahead(data, total, workers)
    writer = StoreWriter(
        path, fields=fields, images=images, masks=masks, classes=classes, overwrite=overwrite,
        tile=tile, max_side=max_side, quality=quality,
    )  # fmt: skip
    with writer, descriptors.explained(StoreError), progress_bar(total) as progress:
        for sample in samples:
            writer.write(sample)
            progress.update()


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
