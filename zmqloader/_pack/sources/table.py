"""This module has the layout for a table, which has one row for each sample.

Its cells may name files. `tables/` reads the table and decides what each column becomes.
"""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import read_start
from zmqloader._pack.files.names import split_word
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import IMAGE_OPTIONS, Fit, Layout, Reading
from zmqloader._pack.probing.siblings import compare_classes, training_siblings
from zmqloader._pack.source import PackOptions, PackSource, PendingSample
from zmqloader._pack.tables.file_columns import has_file_column
from zmqloader._pack.tables.plan import TablePlan
from zmqloader._pack.tables.reader import SUFFIXES

_READING_OPTIONS = {"root", "encoding", "text", "decimal", "delimiter", "header"}
_MOST_TABLES = 32  # With more in sub-folders, each belongs to a sample and none lists them.
_MOST_FOLDERS = 64


class TableLayout(Layout):
    """The input is a table, or a folder with a table that stands alone or names its files."""

    name = "manifest"  # users' scripts hold this value, though a manifest is something else
    options = IMAGE_OPTIONS | {"keys", "classes", "media"} | _READING_OPTIONS
    reads_split_within = True

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        if isinstance(found, Path):
            if suffix_of(found.name) == "json" and _is_one_document(found):
                return [Reading(Fit.POSSIBLE, "It is one JSON object, which would be one sample")]
            is_table = suffix_of(found.name) in (*SUFFIXES, "txt", "json", "tab")
            return [Reading(Fit.LIKELY, "Each row of it is a sample")] if is_table else []
        readings = _readings_of(found, options)
        if len(readings) == 1:
            return list(readings.values())
        return [
            Reading(one.fit, f"It has several tables. {one.text}", source=found.root / name)
            for name, one in readings.items()
        ]

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        if isinstance(found, Path):
            return _open_table(TablePlan(found, options), options)
        names = list(_readings_of(found, options)) or _top_tables(found)
        if len(names) != 1:
            raise StoreError(f"give the table itself as the source, and not {found.root}")
        # If --split has chosen files, it does not also choose among the rows.
        options = options if found.lacks_split else dataclasses.replace(options, split=None)
        # A table that is not the split's own may also have the rows of other splits.
        parts = names[0].split("/")
        is_own = found.tree.split in parts or any(map(split_word, parts))
        is_shared = found.options.split and not (found.lacks_split or is_own)
        among = set(found.tree.files) if is_shared else None
        plan = TablePlan(found.root / names[0], options, _data_folders(found), found.tree, among)
        source = _open_table(plan, options)
        source.files_used = found.tree.names_of(source.paths(range(source.length)))
        return source


def _is_one_document(path: Path) -> bool:
    """Return True for a file that is one JSON object, with lists of objects in it."""
    text = read_start(path, 1 << 24).replace(b"\0", b"").strip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    has_rows = re.search(rb"\}[ \t\r]*\n\s*\{", text)
    return text.startswith(b"{") and not has_rows and bool(re.search(rb":\s*[\[{]", text))


def _top_tables(folder: Folder) -> list[str]:
    tree = folder.tree
    return [n for n in tree.files if suffix_of(n) in SUFFIXES and len(tree.parts(n)) == 1]


def _data_folders(folder: Folder) -> list[Path]:
    names = sorted(set(map(os.path.dirname, folder.data)))
    return [folder.root / name for name in names] if len(names) <= _MOST_FOLDERS else []


def _readings_of(folder: Folder, options: PackOptions) -> dict[str, Reading]:
    """Return the tables that may list the folder's samples, each with how well it fits."""
    top = _top_tables(folder)
    if folder.split_arguments:  # The split's own table comes before one of all splits.
        top = list(filter(split_word, top)) or top
    if not folder.data:
        return {name: Reading(Fit.LIKELY, f"Each row of {name} is a sample") for name in top}
    others = [n for n in (*folder.tree.files, *folder.beside) if suffix_of(n) in SUFFIXES]
    others = [name for name in others if name not in top]
    has_classes, readings = len(folder.folders_of(folder.data)) > 1, {}
    for name in top or (others if len(others) <= _MOST_TABLES else []):
        # A competition's example of a submission names the test images, with made-up labels.
        if "submission" in name.lower() or not _mentions_files(folder, name):
            continue
        names_files = has_file_column(folder.root / name, options, _data_folders(folder))
        text = f"{name} names its {folder.kind} files"
        if names_files is False and name in top:
            why = f"{name} is a table without files. For a column of ids, add --keys image=COLUMN"
            readings[name] = Reading(Fit.LIKELY, why)
        elif name in top:
            is_open = has_classes and folder.kind == "image"
            readings[name] = Reading(Fit.LIKELY if is_open else Fit.STRONG, text)
        elif names_files:
            is_aside = Fit.POSSIBLE if folder.kind == "image" else Fit.LIKELY
            readings[name] = Reading(is_aside if has_classes else Fit.STRONG, text)
    return readings


def _mentions_files(folder: Folder, table: str) -> bool:
    """Return True if the table's first 64 KiB mention the stem of one of the folder's files."""
    text = read_start(folder.tree.path(table), 1 << 16).replace(b"\0", b"").decode(errors="replace")
    words = {os.path.splitext(word.strip())[0] for word in re.split(r'[,;|"/\\\t\r\n]', text)}
    return any(os.path.splitext(name.rpartition("/")[2])[0] in words for name in folder.data)


def _open_table(plan: TablePlan, options: PackOptions) -> PackSource:
    def samples(span: range, _scratch: object) -> Iterator[PendingSample]:
        rows = itertools.islice(enumerate(plan.rows()), span.start, span.stop)
        return itertools.starmap(plan.pending_sample, rows)

    def paths(span: range) -> Iterator[str]:
        yield str(plan.path)
        if plan.files:
            for row in itertools.islice(plan.rows(), span.start, span.stop, span.step):
                yield from plan.paths_in(row)

    notes = [*plan.table.notes, f"Fields: {plan.describe()}"]
    siblings = training_siblings(plan.path)
    notes += compare_classes(
        plan.classes, options, siblings, lambda p: TablePlan(p, options).classes
    )
    return PackSource(
        f"the table {plan.path.name}", plan.count, samples, paths, plan.classes, notes,
        threaded=bool(plan.files), schema=plan.schema(),
    )  # fmt: skip
