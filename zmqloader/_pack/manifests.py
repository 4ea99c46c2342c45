"""A table with a row per sample, whose cells may name files."""

import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from zmqloader._errors import StoreError
from zmqloader._pack.classes import canonical, label_map
from zmqloader._pack.columns import Column, decimal_mark_of
from zmqloader._pack.file_columns import FileColumn, find_file_columns
from zmqloader._pack.files import read_file
from zmqloader._pack.image_files import check_alignment, checked_image
from zmqloader._pack.source import BadFile, Choices, Entry, Source
from zmqloader._pack.tables import Row, column_name, names_media, open_table

_ROWS_SAMPLED = 200
_MASK_WORD = re.compile(r"(?<![a-z])(mask|seg|segmentation|label|annotation|gt|trimap)s?(?![a-z])")
_IMAGE_WORD = re.compile(r"(image|img)_?(path|name|file)?|(file_?)?(path|name)|file")


def manifest(path: Path, choices: Choices) -> Source:
    plan = _Plan(path, choices)

    def entries(_scratch: object) -> Iterator[Entry]:
        return itertools.starmap(plan.entry, enumerate(plan.rows()))

    notes = [*plan.table.notes, f"Fields: {plan.describe()}"]
    threaded = bool(plan.files)
    return Source(f"the manifest {path.name}", plan.count, entries, plan.classes, notes, threaded)


class _Plan:
    """What becomes of each column. The table is read several times, and never held."""

    def __init__(self, path: Path, choices: Choices) -> None:
        self.table = open_table(path, choices.encoding)
        self.count = 0
        self.classes: list[str] = []
        self._path, self._choices = path, choices
        self._names = list(dict.fromkeys(name for row in self.table.rows() for name in row.cells))
        self._split_column = self._column("split") if choices.split else None
        self._text = set(map(self._column, choices.text))
        chosen = {field: self._column(key) for field, key in (choices.keys or {}).items()}
        sample = list(itertools.islice(self.rows(), _ROWS_SAMPLED))
        samples = {
            name: [row.cells.get(name) for row in sample]
            for name in chosen.values() or self._names
            if name not in self._text
        }
        self.files = find_file_columns(path, samples, choices.root)
        self._fields = chosen or self._name_fields()  # the column of each
        self._masks = {f for f, name in self._fields.items() if self._is_mask(f, name)}
        images = (n for f, n in self._fields.items() if n in self.files and f not in self._masks)
        self._main = self._fields["image"] if self._fields.get("image") in self.files else None
        self._main = self._main or next(images, None)
        self._readers: dict[str, tuple[str, Callable[[Any], Any]]] = {}  # by field
        self._study_cells()

    def rows(self) -> Iterator[Row]:
        split, column = self._choices.split, self._split_column
        for row in self.table.rows():
            if column is None or row.fault or str(row.cells.get(column)) == split:
                yield row

    def describe(self) -> str:
        def describe_field(field: str, name: str) -> str:
            kind = self._readers[field][0] if field in self._readers else "as it is"
            if column := self.files.get(name):
                what = (
                    "masks" if field in self._masks else "images" if column.has_images else "files"
                )
                kind = f"{what} in {column.base}"
            return f"{field} ({kind})" if field == name else f"{field} (from {name}, {kind})"

        return ", ".join(itertools.starmap(describe_field, self._fields.items()))

    def entry(self, number: int, row: Row) -> Entry:
        where = f"{self._path.name}, line {row.line}"
        source = self.files[self._main].find(row.cells.get(self._main)) if self._main else None
        return Entry(source or f"row {number}", partial(self._load, row), where)

    def _column(self, given: str) -> str:
        matches = [n for n in self._names if n == given]
        matches += [n for n in self._names if column_name(n) == column_name(given)]
        if not matches:
            raise StoreError(
                f"{self._path} has no column {given!r}; it has {', '.join(self._names)}"
            )
        return matches[0]

    def _name_fields(self) -> dict[str, str]:
        images = [name for name, column in self.files.items() if column.has_images]
        masks = [name for name in images if len(images) > 1 and _MASK_WORD.search(name.lower())]
        images = [name for name in images if name not in masks]
        labels = [name for name in self._names if column_name(name) == "label"]
        if len(images) > 1:
            images = [name for name in images if _IMAGE_WORD.fullmatch(column_name(name))]
        renamed = {
            names[0]: field
            for field, names in {"label": labels, "image": images, "mask": masks}.items()
            if len(names) == 1
        }
        fields = {renamed.get(name, name): name for name in self._names}
        if len(fields) < len(self._names):
            name, field = next(p for p in renamed.items() if p[0] != p[1] and p[1] in self._names)
            raise StoreError(
                f"the column {name!r} of {self._path} would become {field!r}, which is another "
                f"column's name. Name the fields with --keys, such as --keys {field}={name},..."
            )
        return fields

    def _is_mask(self, field: str, name: str) -> bool:
        return name in self.files and self.files[name].has_images and bool(_MASK_WORD.search(field))

    def _study_cells(self) -> None:
        plain = {field: name for field, name in self._fields.items() if name not in self.files}
        columns = {} if self.table.typed else {field: Column(n) for field, n in plain.items()}
        labels: set[Any] = set()
        for row in self.rows():
            self.count += 1
            if self._is_a_sample(row):
                if "label" in plain:
                    label = row.cells.get(plain["label"])
                    labels.add(label if isinstance(label, str | None) else type(label))
                for field, column in columns.items():
                    if field != "label" or row.cells[column.name]:
                        column.observe(row.cells[column.name], row.line)
        typed = {field: c for field, c in columns.items() if c.name not in self._text}
        decimal = self._choices.decimal or decimal_mark_of(typed.values())
        self._readers = dict.fromkeys(columns, ("text", str))
        for field, column in typed.items():
            self._readers[field] = column.reader(decimal, self.table.usual_decimal)
            self.table.notes += filter(None, [column.warning()])
        self._choose_classes(labels - {None, ""})

    def _is_a_sample(self, row: Row) -> bool:
        """A footer must not turn a column of numbers into text, or add a class."""
        if row.fault or self._main is None:
            return not row.fault
        cell, column = row.cells.get(self._main), self.files[self._main]
        return (not column.implied and names_media(cell)) or column.find(cell) is not None

    def _choose_classes(self, labels: set[Any]) -> None:
        given = list(self._choices.classes or ())
        names = {label for label in labels if isinstance(label, str)}
        if names and len(names) < len(labels):
            raise StoreError(f"some labels in {self._path} are text and some are not")
        kind = self._readers.get("label", ("text",))[0]
        if kind == "float" and any(name.isalpha() for name in names):  # such as a class "none"
            kind = "text"
        if not names or (kind != "text" and not names.issubset(given)):
            if given and not labels:
                raise StoreError(f"--classes needs a `label`, and {self._path} has none")
            self.classes = given
            return
        self.classes = given or sorted(set(map(canonical, names)))
        if not given:
            _refuse_lookalikes(self._path, self.classes)
        self._readers["label"] = (
            f"{len(self.classes):,} classes",
            label_map(names, self.classes).get,
        )

    def _load(self, row: Row) -> dict[str, Any]:
        if row.fault:
            raise BadFile(row.fault)
        sample = {}
        by_files = sorted(self._fields.items(), key=lambda pair: pair[1] != self._main)
        for (
            field,
            name,
        ) in by_files:  # the main file first, as other cells count only if it is there
            cell = row.cells.get(name)
            if name in self.files:
                sample[field] = self._load_file(field, self.files[name], cell)
            elif field == "label" and cell in (None, ""):
                raise BadFile("it has no label")
            elif name in row.cells:
                sample[field] = self._readers[field][1](cell) if field in self._readers else cell
        check_alignment(sample.get("image"), sample.get("mask"))
        return {field: sample[field] for field in self._fields if field in sample}

    def _load_file(self, field: str, column: FileColumn, cell: Any) -> Any:
        if cell in (None, ""):
            if self._fields[field] == self._main:
                raise BadFile(f"it names no {field}")
            return None
        name = column.find(cell)
        if name is None:
            raise BadFile(f"{cell} is not a file in {column.base}")
        try:
            data = read_file(os.path.join(column.base, name))
            if column.has_images:
                return checked_image(data, self._choices, mask=field in self._masks)
        except BadFile as error:
            raise BadFile(f"{name}: {error}") from None
        return data


def _refuse_lookalikes(path: Path, classes: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        other = seen.setdefault(_essence(name), name)
        if other != name and len(name) > 1:  # single letters are likely to be meant
            raise StoreError(
                f"{path} has the labels {other!r} and {name!r}. Correct one. If they are two "
                "classes, list all the classes in a file, and pass it as --classes."
            )


def _essence(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
