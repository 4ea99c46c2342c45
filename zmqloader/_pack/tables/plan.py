"""This module decides which field each column of a table becomes, and loads rows as samples."""

import itertools
import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import open_file, read_file
from zmqloader._pack.files.images import MASK_WORD, SURE_MASK_WORD, check_alignment, checked_image
from zmqloader._pack.files.likeness import look_at_pairs, seconds_are_photos, spread
from zmqloader._pack.files.media import checked_media, require_library
from zmqloader._pack.files.names import canonical, label_map, refuse_similar_labels
from zmqloader._pack.files.tree import Tree
from zmqloader._pack.source import BadFile, PackOptions, PendingSample
from zmqloader._pack.tables.columns import MISSING, Column, decimal_mark_of
from zmqloader._pack.tables.dialects import LINES_SAMPLED, names_media
from zmqloader._pack.tables.file_columns import FileColumn, find_file_columns, sample_cells
from zmqloader._pack.tables.headers import column_name
from zmqloader._pack.tables.reader import Row, open_table

_IMAGE_WORD = re.compile(r"(image|img)_?(path|name|file)?|(file_?)?(path|name)|file")


class TablePlan:
    """A TablePlan holds each field's column and type, and the classes of the labels.

    It reads the table several times, so that it never has to hold the rows in memory. The main
    column is the one that names each sample's file, usually its image.
    """

    def __init__(
        self,
        path: Path,
        options: PackOptions,
        near: Sequence[Path] = (),
        tree: Tree | None = None,
        among: Container[str] | None = None,
    ) -> None:
        """`near` has more folders in which to look for files.

        With `among`, a row whose file is in the tree but not among these belongs to another split.
        """
        self.table = open_table(path, options)
        self.count = 0
        self._missing_labels: set[str] = set()  # texts such as "NA" among numeric labels
        self.classes: list[str] = []
        self.path, self._options = path, options
        self._tree, self._among = tree, among
        samplers = sample_cells(self.table.rows())
        self._names = list(samplers)
        self._split_column = self._column("split") if options.split else None
        self._text_columns = set(map(self._column, options.text))
        chosen = {field: self._column(key) for field, key in (options.keys or {}).items()}
        kept = (name for name in chosen.values() or self._names if name not in self._text_columns)
        sampled = {name: samplers[name].cells for name in kept}
        self.files = find_file_columns(path, sampled, options.root, chosen, near)
        self._choose_media(chosen)
        self._photos = self._photo_columns()
        self._fields = chosen or self._name_fields()  # maps each field to its column
        self._masks = {f for f, name in self._fields.items() if self._is_mask(f, name)}
        images = (n for f, n in self._fields.items() if n in self.files and f not in self._masks)
        self._main_column = (
            self._fields["image"] if self._fields.get("image") in self.files else None
        )
        self._main_column = self._main_column or next(images, None)
        # For each field, this has the name of its type and the function that converts a cell.
        self._converters: dict[str, tuple[str, Callable[[Any], Any]]] = {}
        self._choose_types()

    def rows(self) -> Iterator[Row]:
        """Return the rows to pack, which are those of the chosen split."""
        return filter(self._is_chosen, self.table.rows())

    def _choose_media(self, chosen: dict[str, str]) -> None:
        """Decide whether sounds and videos are decoded.

        Programs rely on getting such a column as the files' bytes, and a column of ids as text. So
        that changes only with --media, or where nothing but an id could have been meant.
        """
        for name, column in list(self.files.items()):
            is_meant = (
                name in (chosen.get("audio"), chosen.get("video")) or not self.table.has_names
            )
            if column.media and (self._options.media or (column.implied and is_meant)):
                kind = "audio" if name == chosen.get("audio") else column.media
                self.files[name] = column._replace(media=kind)
                require_library(kind)
            elif column.media:
                self.files[name] = column._replace(media=None)
                if column.implied:
                    del self.files[name]
                self.table.notes.append(
                    f"The column {name!r} names {column.media} files, and is stored as "
                    f"{'it is' if column.implied else 'their bytes'}. "
                    "To have them decoded, pass --media"
                )

    def _photo_columns(self) -> set[str]:
        """Return the columns of images that hold photographs, if there are several."""
        images = {name: column for name, column in self.files.items() if column.has_images}
        main = next((name for name in images if not MASK_WORD.search(name.lower())), None)
        rows = spread(list(itertools.islice(self.table.rows(), LINES_SAMPLED)))

        def paths(name: str) -> list[str]:
            return [(images[name].find(row.cells.get(name)) or ("", ""))[1] for row in rows]

        others = [name for name in images if name != main] if len(images) > 1 else []
        looks = {n: look_at_pairs(zip(paths(main or n), paths(n), strict=True)) for n in others}
        return {name for name in others if seconds_are_photos(looks[name])}

    def describe(self) -> str:
        """Return a line that tells the user each field's column and type."""

        def describe_field(field: str, name: str) -> str:
            kind = self._converters[field][0] if field in self._converters else "as it is"
            if column := self.files.get(name):
                what = (
                    "masks"
                    if field in self._masks
                    else "images"
                    if column.has_images
                    else column.media or "files"
                )
                kind = f"{what} in {column}"
            return f"{field} ({kind})" if field == name else f"{field} (from {name}, {kind})"

        return ", ".join(itertools.starmap(describe_field, self._fields.items()))

    def schema(self) -> object:
        """Return a hash of the table, and what was decided with the help of the files it names."""
        digest = xxhash.xxh3_128()
        with open_file(self.path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
        kinds = {field: kind for field, (kind, _) in self._converters.items()}
        files = {name: column[1:] for name, column in self.files.items()}
        return digest.hexdigest(), self._fields, kinds, files, self._marks, sorted(self._masks)

    def paths_in(self, row: Row) -> Iterator[str]:
        """Yield the path of each file that the row names, or "" if it is not there."""
        for name, column in self.files.items():
            yield found[1] if (found := column.find(row.cells.get(name))) else ""

    def pending_sample(self, number: int, row: Row) -> PendingSample:
        where = f"{self.path.name}, line {row.line}"
        found = (
            self.files[self._main_column].find(row.cells.get(self._main_column))
            if self._main_column
            else None
        )
        return PendingSample(
            found[0] if found else f"row {number}", partial(self._load, row), where
        )

    def _is_chosen(self, row: Row) -> bool:
        """Return True for a row of the chosen split, and for a bad row, which must be reported."""
        if self._tree and self._among is not None and self._main_column:
            found = self.files[self._main_column].find(row.cells.get(self._main_column))
            name = self._tree.name_of(found[1]) if found else "../"
            return name in self._among or name.startswith("../")
        if self._split_column is None or row.fault:
            return True
        return str(row.cells.get(self._split_column)).lower() == str(self._options.split).lower()

    def _column(self, given: str) -> str:
        """Return the column that the user means by `given`, whose case and spacing may differ."""
        matches = [n for n in self._names if n == given]
        matches += [n for n in self._names if column_name(n) == column_name(given)]
        if not matches:
            raise StoreError(
                f"{self.path} has no column {given!r}; it has {', '.join(self._names)}"
            )
        return matches[0]

    def _name_fields(self) -> dict[str, str]:
        """Map each field to its column, renaming the obvious ones to image, mask and label."""
        images = [name for name, column in self.files.items() if column.has_images]
        masks = [name for name in images if len(images) > 1 and self._is_mask(name.lower(), name)]
        images = [name for name in images if name not in masks]
        labels = [name for name in self._names if column_name(name) == "label"]
        if len(images) > 1:
            images = [name for name in images if _IMAGE_WORD.fullmatch(column_name(name))]
        kinds = {"label": labels, "image": images, "mask": masks}
        kinds |= {k: [n for n, c in self.files.items() if c.media == k] for k in ("audio", "video")}
        renamed = {names[0]: field for field, names in kinds.items() if len(names) == 1}
        fields = {renamed.get(name, name): name for name in self._names}
        if len(fields) < len(self._names):
            name, field = next(p for p in renamed.items() if p[0] != p[1] and p[1] in self._names)
            raise StoreError(
                f"the column {name!r} of {self.path} would become {field!r}, which is another "
                f"column's name. Name the fields with --keys, such as --keys {field}={name},..."
            )
        return fields

    def _is_mask(self, field: str, name: str) -> bool:
        word = SURE_MASK_WORD if name in self._photos else MASK_WORD
        is_named = MASK_WORD.search(field) and word.search(field)
        return name in self.files and self.files[name].has_images and bool(is_named)

    def _choose_types(self) -> None:
        """Read every row to count the samples, and to choose the types and the classes."""
        plain = {field: name for field, name in self._fields.items() if name not in self.files}
        columns = {} if self.table.typed else {field: Column(n) for field, n in plain.items()}
        labels: set[Any] = set()
        # Read the rows of all splits, so that their stores agree on labels and types.
        others = 0
        for row in self.table.rows():
            self.count += (is_chosen := self._is_chosen(row))
            others += not is_chosen
            if self._is_a_sample(row):
                if "label" in plain and not _is_empty(label := row.cells.get(plain["label"])):
                    labels.add(label if isinstance(label, str) else type(label))
                for field, column in columns.items():
                    cell = row.cells[column.name]
                    if field == "label" and ("," in cell or cell.lower() == "none"):
                        self._text_columns |= set() if self._options.decimal else {column.name}
                    if field != "label" or cell.lower() not in MISSING:
                        column.observe(cell, row.line)
        self.table.notes += [f"Leaving out {others:,} row(s) of other splits"] * bool(others)
        typed = {field: c for field, c in columns.items() if c.name not in self._text_columns}
        decimal = self._options.decimal or decimal_mark_of(typed.values())
        self._marks = decimal, [column.marks for column in typed.values()]
        self._converters = dict.fromkeys(columns, ("text", str))
        for field, column in typed.items():
            self._converters[field] = column.converter(
                decimal, self.table.usual_decimal, bool(self._options.decimal)
            )
            self.table.notes += filter(None, [column.warning()])
        self._choose_classes(labels)

    def _is_a_sample(self, row: Row) -> bool:
        """Return False for a row such as a footer, which must not affect types or classes."""
        if row.fault or self._main_column is None:
            return not row.fault
        cell, column = row.cells.get(self._main_column), self.files[self._main_column]
        return (not column.implied and names_media(cell)) or column.find(cell) is not None

    def _choose_classes(self, labels: set[Any]) -> None:
        """Make class names of text labels. `labels` has each text, and the type of the rest."""
        given = list(self._options.classes or ())
        names = {label for label in labels if isinstance(label, str)}
        if names and len(names) < len(labels):
            raise StoreError(f"some labels in {self.path} are text and some are not")
        kind = self._converters.get("label", ("text",))[0]
        if kind != "text":
            self._missing_labels = {name for name in names if name.lower() in MISSING}
            names -= self._missing_labels
            if names and not given:
                _refuse_numbers_as_names(self.path, self._options.store_classes)
        if not names or (kind != "text" and not names.issubset(given)):
            if given and not labels:
                raise StoreError(f"--classes needs a `label`, and {self.path} has none")
            self.classes = given
            return
        self.classes = given or sorted(set(map(canonical, names)))
        if not given:
            refuse_similar_labels(self.path, self.classes)
        self._converters["label"] = (
            f"{len(self.classes):,} classes",
            label_map(names, self.classes).get,
        )

    def _load(self, row: Row) -> dict[str, Any]:
        if row.fault:
            raise BadFile(row.fault)
        sample = {}
        main_first = sorted(self._fields.items(), key=lambda pair: pair[1] != self._main_column)
        # Load the main file first, because the other cells matter only if that file is there.
        for field, name in main_first:
            cell = row.cells.get(name)
            if name in self.files:
                sample[field] = self._load_file(field, self.files[name], cell)
            elif field == "label" and (_is_empty(cell) or str(cell) in self._missing_labels):
                raise BadFile("it has no label")
            elif name in row.cells:
                sample[field] = (
                    self._converters[field][1](cell) if field in self._converters else cell
                )
        if self._fields.get("image") in self.files and "mask" in self._masks:
            names = self._fields["image"], self._fields["mask"]
            if len({self.files[name].find(row.cells.get(name)) for name in names}) == 1:
                raise BadFile("its image and its mask are the same file")
        check_alignment(sample.get("image"), sample.get("mask"))
        return {field: sample[field] for field in self._fields if field in sample}

    def _load_file(self, field: str, column: FileColumn, cell: Any) -> Any:
        if cell in (None, ""):
            if self._fields[field] == self._main_column:
                raise BadFile(f"it names no {field}")
            return None
        if (found := column.find(cell)) is None:
            raise BadFile(f"{cell} is not a file in {column}")
        name, path = found
        try:
            data = read_file(path)
            if column.has_images:
                return checked_image(data, self._options, mask=field in self._masks)
            if column.media:
                return checked_media(data, column.media)
        except BadFile as error:
            raise BadFile(f"{name}: {error}") from None
        return data


def _is_empty(cell: Any) -> bool:
    return cell in (None, "") or (isinstance(cell, float) and math.isnan(cell))


def _refuse_numbers_as_names(path: Path, store_classes: Sequence[str]) -> None:
    """Refuse to append numeric labels to a store with classes such as 1, 10 and 2."""
    for label, name in enumerate(store_classes):
        if name.isdecimal() and name != str(label):
            raise StoreError(
                f"the store's class {name!r} has the label {label}, so the numbers in {path} may "
                "be names or labels. If they are names, list them all in a file, and pass it as "
                "--classes. If they are labels, pack the table from Python."
            )
