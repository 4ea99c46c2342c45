"""This module has the layout `parquet`, for parquet and Arrow files as Hugging Face saves them."""

import dataclasses
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.names import rival_splits
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import IMAGE_OPTIONS, Fit, Layout, Reading, need_files
from zmqloader._pack.probing.doubts import unless_splits
from zmqloader._pack.probing.siblings import compare_classes, training_siblings
from zmqloader._pack.source import PackOptions, PackSource, PendingSample, overlaps, some
from zmqloader._pack.tables.arrow_files import ArrowFile
from zmqloader._pack.tables.arrow_plan import ArrowPlan, text_labels

_COMPANIONS = "state.json", "dataset_info.json", "dataset_dict.json"  # `save_to_disk` writes these.


class ParquetLayout(Layout):
    """The input is a parquet or Arrow file, or a folder of them, and each row is a sample."""

    name = "parquet"
    options = IMAGE_OPTIONS | {"keys", "classes"}
    reads_split_within = True

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        reading = Reading(Fit.LIKELY, "Each row of its parquet or Arrow files is a sample")
        if isinstance(found, Path):
            return [reading] if _is_table(found.name) else []
        names = list(filter(_is_table, found.tree.files))
        if len(names) < max(1, len(found.data), len(found.arrays)):
            return []
        folders = [name for name in found.folders_of(names) if "=" not in name]
        why = f"Its folders ({some(folders)}) may be different datasets"
        each = [Reading(Fit.LIKELY, why, source=found.root / found.tree.outer(n)) for n in folders]
        readings = [*each, reading._replace(fit=Fit.POSSIBLE)] if len(folders) > 1 else [reading]
        return unless_splits(found, names, readings, rival_splits(names))

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        split = options.split if isinstance(found, Path) or found.lacks_split else None
        whole = dataclasses.replace(options, split=None)
        root, names = need_files(found, whole, _is_table, "parquet or Arrow files")
        files = [ArrowFile(root, name) for name in names]
        for file in files[1:]:
            if file.columns != files[0].columns:
                raise StoreError(
                    f"{file.path} has other columns or classes than {files[0].path}. Pack each to "
                    "a store of its own."
                )
        plan, lengths = ArrowPlan(files, options), [file.rows for file in files]
        if split and "split" not in files[0].columns:
            raise StoreError(f"{files[0].path} has no split {split!r}, and no column called split")
        columns = list(dict.fromkeys([*plan.columns, *["split"] * bool(split)]))

        def samples(span: range, _scratch: Path) -> Iterator[PendingSample]:
            for number, start, within in overlaps(span, lengths):
                file = files[number]
                for index, (row, size) in zip(within, file.read(columns, within), strict=True):
                    if not split or str(row["split"]).lower() == split.lower():
                        load = partial(plan.load, row, file.path.parent)
                        yield PendingSample(
                            f"{names[number]}[{index}]", load, size=size, position=start + index
                        )

        def paths(span: range) -> Iterator[str]:
            return (str(files[number].path) for number, _, _ in overlaps(span, lengths))

        siblings = training_siblings(files[0].path)

        def classes_of(_: Path) -> list[str]:
            others = [ArrowFile(path.parent, path.name) for path in siblings]
            return plan.declared_classes(others[0]) or text_labels(others, plan.fields["label"])

        notes = [*plan.notes, *compare_classes(plan.classes, options, siblings[:1], classes_of)]
        notes += [f"Of its {sum(lengths):,} rows, leaving out those of other splits"] * bool(split)
        others = found.tree.files if isinstance(found, Folder) else []
        return PackSource(
            f"the rows of {some(names)}", sum(lengths), samples, paths, plan.classes, notes,
            threaded=plan.has_files, schema=(lengths, plan.notes), is_counted=not split,
            files_used=names + [name for name in others if os.path.basename(name) in _COMPANIONS],
        )  # fmt: skip


def _is_table(name: str) -> bool:
    # Hugging Face keeps the results of `map` and `filter` beside the data, under such names.
    is_cache = os.path.basename(name).startswith(("cache-", "tmp")) and name.endswith(".arrow")
    return suffix_of(name) in ("parquet", "pq", "arrow", "feather") and not is_cache
