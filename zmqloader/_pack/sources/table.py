"""This module has the layout for a table, which has one row for each sample.

Its cells may name files. `tables/` reads the table and decides what each column becomes.
"""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import IMAGE_OPTIONS
from zmqloader._pack.refusals import ambiguity_error
from zmqloader._pack.source import PackOptions, PackSource, PendingSample, some
from zmqloader._pack.tables.plan import TablePlan
from zmqloader._pack.tables.reader import SUFFIXES

_READING_OPTIONS = {"root", "encoding", "text", "decimal", "delimiter", "header"}


class TableLayout:
    """The input is a table, or a folder with a table at its top level."""

    name = "manifest"  # users' scripts hold this value, though a manifest is something else
    options = IMAGE_OPTIONS | {"keys", "classes"} | _READING_OPTIONS

    def probe(self, found: Folder | Path, options: PackOptions) -> bool:
        if isinstance(found, Path):
            return suffix_of(found.name) in (*SUFFIXES, "txt", "json", "tab")
        tables = _tables_that_name_images(found) if found.images else _tables_in(found)
        if len(tables) > 1:
            raise StoreError(f"{found.root} has several tables. Pack one: {some(tables)}")
        if tables and len(found.folders_of(found.images)) > 1:
            why = f"has folders, and also {tables[0]}"
            raise ambiguity_error(found, why, self.name, "class-folders")
        return bool(tables)

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        if isinstance(found, Path):
            return _open_table(found, options)
        naming = _tables_that_name_images(found) or _tables_in(found)
        if len(naming) != 1:
            raise StoreError(f"give the table itself as the source, and not {found.root}")
        # If --split has chosen a folder, it does not also choose among the rows.
        in_split = dataclasses.replace(options, split=None) if found.tree.split else options
        return _open_table(found.root / naming[0], in_split)


def _tables_in(folder: Folder) -> list[str]:
    """Return the tables at the folder's top level."""
    tree = folder.tree
    return [n for n in tree.files if suffix_of(n) in SUFFIXES and len(tree.parts(n)) == 1]


def _tables_that_name_images(folder: Folder) -> list[str]:
    """Return the tables whose first 64 KiB mention the stem of one of the folder's images."""

    def names_images(table: str) -> bool:
        with suppress(OSError), open(folder.tree.path(table), "rb") as file:
            text = file.read(1 << 16).replace(b"\0", b"").decode(errors="replace")
            words = {os.path.splitext(w.strip())[0] for w in re.split(r'[,;|"/\\\t\r\n]', text)}
            return any(os.path.splitext(n.rpartition("/")[2])[0] in words for n in folder.images)
        return False

    return [
        n for n in _tables_in(folder) if os.path.isfile(folder.tree.path(n)) and names_images(n)
    ]


def _open_table(path: Path, options: PackOptions) -> PackSource:
    plan = TablePlan(path, options)

    def samples(span: range, _scratch: object) -> Iterator[PendingSample]:
        rows = itertools.islice(enumerate(plan.rows()), span.start, span.stop)
        return itertools.starmap(plan.pending_sample, rows)

    def paths(span: range) -> Iterator[str]:
        yield str(path)
        if plan.files:
            for row in itertools.islice(plan.rows(), span.start, span.stop, span.step):
                yield from plan.paths_in(row)

    notes = [*plan.table.notes, f"Fields: {plan.describe()}"]
    return PackSource(
        f"the table {path.name}", plan.count, samples, paths, plan.classes, notes,
        threaded=bool(plan.files), schema=plan.schema(),
    )  # fmt: skip
