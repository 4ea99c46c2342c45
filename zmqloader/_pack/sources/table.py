"""A table with a row per sample, whose cells may name files."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import IMAGE_OPTIONS
from zmqloader._pack.source import PackOptions, PackSource, PendingSample
from zmqloader._pack.tables.plan import TablePlan

_READING_OPTIONS = {"root", "encoding", "text", "decimal", "delimiter", "header"}


class TableLayout:
    """The input is a table, or a folder with a table at its top level."""

    name = "manifest"  # users' scripts hold this value, though a manifest is something else
    options = IMAGE_OPTIONS | {"keys", "classes"} | _READING_OPTIONS

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        if isinstance(found, Path):
            return _open_table(found, options)
        naming = found.tables_that_name_files() or found.tables
        if len(naming) != 1:
            raise StoreError(f"give the table itself as the source, and not {found.root}")
        # If --split has chosen a folder, it does not also choose among the rows.
        in_split = dataclasses.replace(options, split=None) if found.tree.split else options
        return _open_table(found.root / naming[0], in_split)


def _open_table(path: Path, options: PackOptions) -> PackSource:
    plan = TablePlan(path, options)

    def samples(_scratch: object) -> Iterator[PendingSample]:
        return itertools.starmap(plan.pending_sample, enumerate(plan.rows()))

    notes = [*plan.table.notes, f"Fields: {plan.describe()}"]
    threaded = bool(plan.files)
    return PackSource(f"the table {path.name}", plan.count, samples, plan.classes, notes, threaded)
