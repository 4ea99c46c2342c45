"""A table with a row per sample, whose cells may name files."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from zmqloader._pack.source import PackOptions, PackSource, PendingSample
from zmqloader._pack.tables.plan import TablePlan


def table_source(path: Path, options: PackOptions) -> PackSource:
    plan = TablePlan(path, options)

    def samples(_scratch: object) -> Iterator[PendingSample]:
        return itertools.starmap(plan.pending_sample, enumerate(plan.rows()))

    notes = [*plan.table.notes, f"Fields: {plan.describe()}"]
    threaded = bool(plan.files)
    return PackSource(f"the table {path.name}", plan.count, samples, plan.classes, notes, threaded)
