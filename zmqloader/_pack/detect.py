"""This module chooses the layout of the input, and opens the input with that layout.

`--layout` names the layout outright. Without it, every layout probes the input, and says how well
it fits and why. If one reading is likely and fits better than all others, `pack` goes on with it.
Otherwise it stops, and shows the readings with the command for each.
"""

import dataclasses
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._base.printing import printable
from zmqloader._pack.accounting import notes_on_files
from zmqloader._pack.files.access import is_file, is_folder, list_folder
from zmqloader._pack.files.archives import LMDB_FILE, MEMBER_ERRORS, is_archive
from zmqloader._pack.files.names import split_word
from zmqloader._pack.files.tar import is_shard, is_tar
from zmqloader._pack.files.tree import Tree, is_hidden, suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import Fit, Layout, Reading
from zmqloader._pack.source import PackOptions, PackSource, some
from zmqloader._pack.sources.array_files import ArrayFilesLayout
from zmqloader._pack.sources.array_rows import ArrayRowsLayout
from zmqloader._pack.sources.class_folders import ClassFoldersLayout
from zmqloader._pack.sources.clips import ClipsLayout
from zmqloader._pack.sources.coco import CocoLayout
from zmqloader._pack.sources.flat import FlatLayout
from zmqloader._pack.sources.hdf5 import Hdf5FilesLayout, Hdf5RowsLayout
from zmqloader._pack.sources.masks import MasksLayout
from zmqloader._pack.sources.pairs import PairsLayout
from zmqloader._pack.sources.parquet import ParquetLayout
from zmqloader._pack.sources.table import TableLayout
from zmqloader._pack.sources.transcripts import TranscriptsLayout
from zmqloader._pack.sources.webdataset import WebDatasetLayout
from zmqloader._pack.sources.yolo import YoloLayout
from zmqloader._store.store import open_store

# This is the order of --help and of the manual. It has no effect on the choice.
LAYOUTS: list[Layout] = [
    ClassFoldersLayout(), FlatLayout(), MasksLayout(), PairsLayout(), ClipsLayout(), YoloLayout(),
    CocoLayout(), TranscriptsLayout(), ArrayFilesLayout(), ArrayRowsLayout(), Hdf5FilesLayout(),
    Hdf5RowsLayout(), TableLayout(), ParquetLayout(), WebDatasetLayout(),
]  # fmt: skip

_SOURCES = (
    "a folder or an archive of images, sounds or videos, npz, npy or HDF5 files, a CSV, TSV, JSON "
    "Lines, parquet or Arrow table, COCO's JSON, or tar shards"
)
_REMEDIES = dict.fromkeys(["xlsx", "xls"], "Save it as CSV")
_REMEDIES |= dict.fromkeys(["7z", "rar"], "Extract it")
_FIT_ANY_FOLDER = "class-folders", "flat"  # These are mentioned only if they come close.
_MOST_READINGS = 12


def detect_source(
    path: Path, options: PackOptions, arguments: Sequence[str] = ()
) -> tuple[str, PackSource]:
    """Return the name of the layout of the input at `path`, and the input's samples.

    `arguments` are those of the command, which an error repeats for each reading.
    """
    try:
        found = _look_at(path, options)
        layout, notes = _choose_layout(path, found, options, arguments or [str(path), "STORE"])
        _check_options(layout, options)
        if isinstance(found, Folder) and found.lacks_split and not layout.reads_split_within:
            raise found.no_split_error()
        source = layout.open(found, options)
    except MEMBER_ERRORS as error:
        raise StoreError(f"{path} is a damaged archive: {error}") from None
    source.notes += notes
    if isinstance(found, Folder):
        found.check_split_is_used(source.files_used or ())
        source.notes += notes_on_files(found, source, layout.name)
    return layout.name, source


def _look_at(path: Path, options: PackOptions) -> Folder | Path:
    """Return the input as a Folder if it is one, or is an archive that is to be read as one."""
    is_packed = is_archive(path.name) and path.is_file()
    if is_packed and is_tar(path.name):
        is_packed = options.layout != "webdataset" if options.layout else not is_shard(path)
        if not is_packed:
            return path
    if not is_packed and not is_folder(path):
        if os.path.lexists(path) and not is_file(path):  # Reading a pipe would never end.
            raise StoreError(f"{path} is not an ordinary file")
        if not is_file(path):
            raise StoreError(f"{path} does not exist")
        return path
    if (path / LMDB_FILE).is_file() and _is_store(path):
        raise StoreError(f"{path} is a store already. To copy or join stores, use zmqloader merge.")
    folder = Folder(Tree(_only_folder(path, options) if is_packed else path), options)
    lmdbs = [name for name in folder.all_files if name.rpartition("/")[2] == LMDB_FILE]
    if lmdbs and not folder.data and not any(_is_store((path / n).parent) for n in lmdbs):
        folder = Folder(Tree(path, open_lmdbs=True), options)
        if not folder.data:
            raise StoreError(
                f"the values in {path / lmdbs[0]} are not image files. Write a Dataset for that "
                "LMDB, and use zmqloader.pack."
            )
    return folder


def _is_store(path: Path) -> bool:
    with suppress(StoreError):
        return bool(open_store(str(path)))
    return False


def _only_folder(archive: Path, options: PackOptions) -> Path:
    """Return the folder in which an archive wraps all its files, or else the archive."""
    with suppress(OSError):  # The Tree reports it.
        files, folders = ([n for n in names if not is_hidden(n)] for names in list_folder(archive))
        is_split = options.split and folders and split_word(folders[0]) == split_word(options.split)
        if len(folders) == 1 and not files and not is_split:
            return _only_folder(archive / folders[0], options)
    return archive


def _choose_layout(
    path: Path, found: Folder | Path, options: PackOptions, arguments: Sequence[str]
) -> tuple[Layout, list[str]]:
    """Return the layout, and notes on why it fits and on what else might."""
    if options.layout:
        return {layout.name: layout for layout in LAYOUTS}[options.layout], []
    readings = [(layout, one) for layout in LAYOUTS for one in layout.probe(found, options)]
    if not readings:
        raise _nothing_fits(found)
    readings.sort(key=lambda pair: -pair[1].fit)
    (layout, best), others = readings[0], readings[1:]
    is_clear = best.fit >= Fit.LIKELY and all(other.fit < best.fit for _, other in others)
    if not is_clear or best.is_suggestion:
        split = found.split_arguments if isinstance(found, Folder) else ()
        raise _ambiguity_error(path, readings, arguments, split)
    notes = [
        f"Another reading: {one.text} ({shlex.join(map(str, _choice_of(other, one)))})"
        for other, one in others
        if other is not layout
        if other.name not in _FIT_ANY_FOLDER or (best.fit, one.fit) == (Fit.STRONG, Fit.LIKELY)
    ]
    return layout, [f"Why: {best.text}", *notes[:3]]


def _choice_of(layout: Layout, reading: Reading) -> list[object]:
    """Return what the user must give to choose a reading: another source, or options."""
    if reading.is_suggestion:
        return [*filter(None, [reading.source]), *reading.arguments]
    return ["--layout", layout.name]


def _ambiguity_error(
    path: Path,
    readings: list[tuple[Layout, Reading]],
    arguments: Sequence[str],
    split: Sequence[str],
) -> StoreError:
    best = readings[0][1].fit
    leaders = [layout for layout, reading in readings if reading.fit == best]
    texts: dict[str, str] = {}  # by command
    for layout, reading in readings:
        if best <= Fit.LIKELY or layout in leaders:
            texts.setdefault(_command_for(path, layout, reading, arguments, split), reading.text)
    lines, last = [f"it is not clear how to read {path}. Run the command for what it holds."], ""
    for command, text in list(texts.items())[:_MOST_READINGS]:
        lines += [] if text == last else ["", f"{text}:"]
        lines.append(f"  {command}")
        last = text
    return StoreError("\n".join(map(printable, lines)))


def _command_for(
    path: Path, layout: Layout, reading: Reading, arguments: Sequence[str], split: Sequence[str]
) -> str:
    """Return the command for a reading. `split` chooses the split within another source."""
    words = list(arguments)
    if reading.source:
        words[[Path(word).absolute() for word in words].index(path.absolute())] = str(
            reading.source
        )
        pairs = zip(["", *words], words, strict=False)
        words = [w for before, w in pairs if "--split" not in (before, w.partition("=")[0])]
        is_one_split = is_file(reading.source) and split_word(reading.source.name)
        words += [] if is_one_split else split
    more = reading.arguments if reading.is_suggestion else ("--layout", layout.name)
    return shlex.join(["zmqloader", "pack", *words, *more])


def _nothing_fits(found: Folder | Path) -> StoreError:
    if isinstance(found, Folder):
        files = found.tree.files
        archives = [str(found.root / name) for name in files if is_archive(name)]
        has = f"Pack one of its archives, such as {archives[0]}" if archives else ""
        has = has or (f"It has {some(files)}" if files else "It has no files")
        return StoreError(
            f"found nothing to pack in {found.root}: the source must be {_SOURCES}. {has}."
        )
    remedy = _REMEDIES.get(suffix_of(found.name), f"The source must be {_SOURCES}")
    return StoreError(f"cannot pack {found}. {remedy}, or name its layout with --layout.")


def _check_options(layout: Layout, options: PackOptions) -> None:
    """Refuse an option that the layout would silently ignore."""
    for option in dataclasses.fields(options):
        if getattr(options, option.name) and option.name not in {
            "layout",
            "store_classes",
            *layout.options,
        }:
            flag = option.name.replace("_", "-")
            raise StoreError(f"--{flag} does not apply to the layout {layout.name}")
