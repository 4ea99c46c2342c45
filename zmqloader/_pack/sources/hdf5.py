"""This module has the layouts for HDF5 files, whose datasets are read as npz files' arrays are.

In `hdf5-rows`, sample i is row i of each dataset. In `hdf5-files`, each file is one sample.
"""

import math
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from zmqloader._base.extras import import_extra
from zmqloader._pack.files.access import open_file
from zmqloader._pack.files.names import rival_splits, split_in_name, split_word
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import Fit, Layout, Reading, need_files
from zmqloader._pack.probing.doubts import unless_splits
from zmqloader._pack.source import (
    BadFile,
    PackOptions,
    PackSource,
    PendingSample,
    as_whole_input,
    overlaps,
    refuse_if_large,
    row_samples,
    select_keys,
    some,
)

_BLOCK_BYTES = 1 << 20
_LARGEST_HELD = 8 << 20  # A larger block of rows goes through a temporary file.
_MOST_SIDE_BY_SIDE = 8


class Hdf5RowsLayout(Layout):
    """The input is an HDF5 file, or a folder of them, and each row is a sample."""

    name = "hdf5-rows"
    options = frozenset({"split", "keys"})
    reads_split_within = True

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        text = "Each row of its datasets is a sample"
        if isinstance(found, Path):
            return [Reading(Fit.LIKELY, text)] if _is_hdf5(found.name) else []
        if not (names := _hdf5_files(found)):
            return []
        if splits := rival_splits(names):
            return unless_splits(found, names, [Reading(Fit.LIKELY, text)], splits)
        is_clear = len(names) == 1 or _are_side_by_side(found.root, names)
        return unless_splits(
            found, names, [Reading(Fit.LIKELY if is_clear else Fit.POSSIBLE, text)]
        )

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        if isinstance(found, Path):
            return _open_rows(found.parent, [found.name], options, options.split)
        root, names = need_files(found, options, _is_hdf5, "HDF5 files")
        return _open_rows(root, names, options, options.split if found.lacks_split else None)


class Hdf5FilesLayout(Layout):
    """The input is a folder of HDF5 files, and each file is a sample."""

    name = "hdf5-files"
    options = frozenset({"split", "keys"})

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        has_several = isinstance(found, Folder) and len(_hdf5_files(found)) > 1
        return [Reading(Fit.POSSIBLE, "Each of its HDF5 files is a sample")] if has_several else []

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        root, names = need_files(found, options, _is_hdf5, "HDF5 files")
        _h5py()

        def load(position: int) -> dict[str, Any]:
            with _datasets(root, [names[position]]) as datasets:
                chosen = select_keys(datasets, options.keys, "dataset")
                refuse_if_large(sum(dataset.nbytes for dataset in chosen.values()))
                return {field: _read(dataset, ()) for field, dataset in chosen.items()}

        return PackSource.of_files("one HDF5 file per sample", root, names, load)


def _h5py() -> Any:
    return import_extra("h5py", "hdf5", "packing HDF5 files")


def _is_hdf5(name: str) -> bool:
    return suffix_of(name) in ("h5", "hdf5", "hdf", "he5")


def _hdf5_files(folder: Folder) -> list[str]:
    """Return the HDF5 files, unless they are fewer than other data, as a model's weights are."""
    names = list(filter(_is_hdf5, folder.tree.files))
    return names if len(names) > max(len(folder.data), len(folder.arrays)) else []


def _are_side_by_side(root: Path, names: list[str]) -> bool:
    """Return True for a few files whose datasets all have different names, such as x and y."""
    if not 1 < len(names) <= _MOST_SIDE_BY_SIDE:
        return False
    keys = []
    for name in names:
        with as_whole_input(root / name), _datasets(root, [name]) as datasets:
            keys += list(datasets)
    return len(set(keys)) == len(keys)


@contextmanager
def _datasets(root: Path, names: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the datasets of these files by their paths. Any error of h5py becomes `BadFile`."""
    h5py, found = _h5py(), {}

    def add(key: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape is not None:
            found[key] = item

    try:
        with ExitStack() as opened:
            for path in (root / name for name in names):
                file = path if os.path.isfile(path) else opened.enter_context(open_file(path))
                opened.enter_context(h5py.File(file, "r", locking=False)).visititems(add)
            if not found:
                raise BadFile("it holds no datasets")
            yield found
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise BadFile(f"not a readable HDF5 file ({error})") from None


def _read(dataset: Any, rows: Any) -> Any:
    """Read some of a dataset. Text becomes str, and rows that differ in length become a list."""
    if _h5py().check_string_dtype(dataset.dtype):
        texts = dataset.asstr("utf-8", "surrogateescape")[rows]
        return texts if isinstance(texts, str) else texts.tolist()
    values = dataset[rows]
    return values.tolist() if dataset.dtype.hasobject and dataset.shape else values


def _open_rows(root: Path, names: list[str], options: PackOptions, split: str | None) -> PackSource:
    groups = [names] if _are_side_by_side(root, names) else [[name] for name in names]
    lengths, keys, notes = [], options.keys, list[str]()
    for group in groups:
        with as_whole_input(root / group[0]), _datasets(root, group) as datasets:
            keys = keys or _choose_datasets(datasets, split)
            chosen = select_keys(datasets, keys, "dataset")
            lengths.append(_shared_length(chosen))
            if not notes and (others := [key for key in datasets if key not in keys.values()]):
                notes.append(f"Leaving out {len(others):,} dataset(s) not chosen: {some(others)}")

    def samples(span: range, scratch: Path) -> Iterator[PendingSample]:
        for number, _, within in overlaps(span, lengths):
            name = groups[number][0]
            with as_whole_input(root / name), _datasets(root, groups[number]) as datasets:
                chosen = select_keys(datasets, keys, "dataset")
                columns = {field: _rows(one, within, scratch) for field, one in chosen.items()}
                yield from row_samples(name, within, columns)

    def paths(span: range) -> Iterator[str]:
        return (str(root / n) for number, _, _ in overlaps(span, lengths) for n in groups[number])

    return PackSource(
        f"the rows of {some(names)}", sum(lengths), samples, paths, notes=notes,
        threaded=False, files_used=names, schema=(lengths, keys),
    )  # fmt: skip


def _choose_datasets(datasets: dict[str, Any], split: str | None) -> dict[str, str]:
    """Return each field's dataset. A split's own name is left out of its fields' names."""
    words = {key: split_in_name(key.replace("/", " ")) for key in datasets}
    splits = sorted(set(filter(None, words.values())))
    if split:
        own = {k: w for k, w in words.items() if w and split_word(w) == split_word(split)}
        if not own:
            raise BadFile(f"it has no split {split!r}; it has {some(list(datasets), 9)}")
        return {re.sub(rf"{w}(_set)?[-_/]?", "", k).strip("-_/") or k: k for k, w in own.items()}
    if len(splits) > 1:
        raise BadFile(
            f"it holds splits ({', '.join(splits)}). Pack each to a store of its own, as with "
            f"--split {splits[-1]}, or choose datasets with --keys."
        )
    series = {re.sub(r"\d+", "", key) for key in datasets}
    members = {key.rpartition("/")[2] for key in datasets}
    if len(datasets) > 2 * min(len(series), len(members)):
        raise BadFile(
            f"its datasets ({some(list(datasets))}) look like one for each sample, and not like "
            "fields. Write a Dataset for it and use zmqloader.pack, or choose fields with --keys."
        )
    return {key: key for key in datasets}


def _shared_length(datasets: dict[str, Any]) -> int:
    lengths = [dataset.shape[:1] for dataset in datasets.values()]
    if len(set(lengths)) == 1 and lengths[0]:
        refuse_if_large(sum(map(_row_bytes, datasets.values())), "a row")
        return int(lengths[0][0])
    names = [dataset.name[1:] for dataset in datasets.values()]
    listing = "".join(f"  {d.name[1:]}: {d.dtype} {list(d.shape)}\n" for d in datasets.values())
    example = ",".join(
        n for n, length in zip(names, lengths, strict=True) if length == max(lengths)
    )
    raise BadFile(
        f"its datasets do not share a leading sample axis:\n{listing}Choose some of one length "
        f"with --keys, such as --keys {example}\n"
        "If each file is a sample, pass --layout hdf5-files."
    )


def _row_bytes(dataset: Any) -> int:
    itemsize = 1024 if dataset.dtype.hasobject else dataset.dtype.itemsize  # a guess, if it varies
    return max(1, math.prod(dataset.shape[1:], start=int(itemsize)))


def _rows(dataset: Any, span: range, scratch: Path) -> Iterator[Any]:
    """Yield these rows. They are read in blocks of whole chunks, so each is decompressed once."""
    size, chunk = _row_bytes(dataset), (dataset.chunks or [1])[0]
    step = chunk * max(1, _BLOCK_BYTES // (chunk * size))
    for start in range(span.start - span.start % step, span.stop, step):
        block = slice(max(start, span.start), min(start + step, span.stop))
        if step == 1 or step * size <= _LARGEST_HELD or dataset.dtype.kind in "OS":
            yield from _read(dataset, block)
            continue
        # h5py's own choice of chunks spans a share of all the rows, so it grows with the file.
        with tempfile.TemporaryFile(dir=scratch) as file:
            shape = block.stop - block.start, *dataset.shape[1:]
            rows = np.memmap(file, dataset.dtype, "w+", shape=shape)
            for piece in dataset.iter_chunks((block, *(slice(0, n) for n in shape[1:]))):
                rows[(slice(None), *piece[1:])] = dataset[piece]
            yield from (np.array(row)[()] for row in rows)
