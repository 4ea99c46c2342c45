"""This module has the layout `array-rows`, in which sample i is row i of each array.

The arrays are read a piece at a time, so they may be larger than memory.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.arrays import (
    ArrayReader,
    check_arrays,
    is_array_file,
    is_arrays,
    open_arrays,
)
from zmqloader._pack.files.names import are_fields
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import ARRAY_OPTIONS, Fit, Layout, Reading, need_files
from zmqloader._pack.probing.doubts import unless_splits
from zmqloader._pack.source import (
    BadFile,
    PackOptions,
    PackSource,
    PendingSample,
    overlaps,
    row_samples,
    select_keys,
    some,
)


class ArrayRowsLayout(Layout):
    """The input is one npz or npy file, or a folder of them, and each row is a sample."""

    name = "array-rows"
    options = ARRAY_OPTIONS

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        text = "Each row of its arrays is a sample"
        if isinstance(found, Path):
            return [Reading(Fit.STRONG, text)] if is_array_file(found) else []
        if not found.arrays_are_the_data() or not (
            len(found.arrays) == 1 or are_fields(found.arrays)
        ):
            return []
        if len(found.arrays) > 1 and list((options.keys or {}).values()) == ["data"]:
            return []
        readings = [Reading(Fit.STRONG, text)]
        if len(found.arrays) > 1 and not options.keys and _are_all_alike(found):
            why = "It has arrays that are all alike, so each file may be a sample"
            readings.append(Reading(Fit.STRONG, why, ("--layout", "array-files")))
        return unless_splits(found, found.arrays, readings)

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        root, names = need_files(found, options, is_arrays, "npz or npy files")
        return _open_rows(root, names, options)


def _are_all_alike(folder: Folder) -> bool:
    """Return True if the arrays have one dtype and shape, so that each could also be a sample."""
    with suppress(BadFile):  # `open` reports it
        kinds = set()
        for name in folder.arrays:
            with open_arrays(folder.tree.path(name), None) as arrays:
                kinds |= {(array.dtype, array.shape) for array in arrays.values()}
        return len(kinds) == 1
    return False


def _open_rows(root: Path, names: list[str], options: PackOptions) -> PackSource:
    """Read files such as x.npy and y.npy side by side as fields, and any others end to end."""
    groups = [names] if are_fields(names) else [[name] for name in names]
    lengths = []
    for group in groups:
        with _open_group(root, group, options, len(groups) == 1) as arrays:
            lengths.append(_shared_length(root, group, list(arrays.values())))
            check_arrays(list(arrays.values()), options.allow_pickle, axis=1)

    def samples(span: range, scratch: Path) -> Iterator[PendingSample]:
        for number, _, within in overlaps(span, lengths):
            group = groups[number]
            with _open_group(root, group, options, len(groups) == 1) as arrays:
                name = group[0] if len(group) == 1 else f"{next(iter(arrays.values())).key}.npy"
                columns = {field: array.rows(within, scratch) for field, array in arrays.items()}
                yield from row_samples(name, within, columns)

    def paths(span: range) -> Iterator[str]:
        return (str(root / n) for number, _, _ in overlaps(span, lengths) for n in groups[number])

    return PackSource(
        f"the rows of {some(names)}", sum(lengths), samples, paths,
        threaded=False, files_used=names, schema=lengths,
    )  # fmt: skip


@contextmanager
def _open_group(
    root: Path, group: list[str], options: PackOptions, alone: bool
) -> Iterator[dict[str, ArrayReader]]:
    """Open the files whose rows belong to the same samples, and yield their arrays by field.

    A bad file raises `StoreError`, because these files are the whole input, so none can be skipped.
    `alone` says that this is the only group, so that a lone npy file can name its field.
    """
    name = group[0]
    try:
        with ExitStack() as opened:
            if len(group) == 1:
                key = PurePath(name).stem if alone else "data"
                yield opened.enter_context(open_arrays(str(root / name), options.keys, key))
                return
            arrays = {}
            chosen = select_keys({PurePath(n).stem: n for n in group}, options.keys, "array")
            for field, name in chosen.items():
                file = opened.enter_context(
                    open_arrays(str(root / name), None, PurePath(name).stem)
                )
                arrays[field] = next(iter(file.values()))
            name = ""
            yield arrays
    except BadFile as error:
        raise StoreError(f"cannot pack {root / name}: {error}") from None


def _shared_length(root: Path, group: list[str], arrays: list[ArrayReader]) -> int:
    """Return the number of rows, which all the arrays must agree on."""
    lengths = {array.shape[:1] for array in arrays}
    if len(lengths) == 1 and () not in lengths:
        return arrays[0].shape[0]
    listing = "".join(f"  {a.key}: {a.dtype} {list(a.shape)}\n" for a in arrays)
    example = ",".join(a.key for a in arrays if a.shape[:1] == max(lengths))
    raise StoreError(
        f"the arrays in {root / group[0] if len(group) == 1 else root} do not share a leading "
        f"sample axis:\n{listing}Choose arrays of one length with --keys, such as --keys {example}"
        "\nIf each file is one sample, pass --layout array-files."
    )
