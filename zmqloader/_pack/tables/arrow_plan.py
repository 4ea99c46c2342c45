"""This module decides which field each column of a parquet or Arrow table becomes."""

import datetime
import decimal
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import read_file
from zmqloader._pack.files.images import (
    MASK_WORD,
    SURE_MASK_WORD,
    checked_file,
    looks_like_image,
)
from zmqloader._pack.files.likeness import look_at_files, seconds_are_photos
from zmqloader._pack.files.media import media_kind, require_library
from zmqloader._pack.files.names import canonical, label_map, refuse_similar_labels
from zmqloader._pack.source import BadFile, PackOptions, as_whole_input, select_keys
from zmqloader._pack.tables.arrow_files import ArrowFile, pyarrow
from zmqloader._store.images import open_image

_ROWS_SAMPLED = 7
_FILE_KINDS = "image", "audio", "video"


class ArrowPlan:
    """An ArrowPlan holds each field's column and kind, and the classes of the labels."""

    def __init__(self, files: Sequence[ArrowFile], options: PackOptions) -> None:
        self._options, first = options, next((file for file in files if file.rows), files[0])
        with as_whole_input(first.path):
            self.fields = select_keys(
                {name: name for name in first.columns}, options.keys, "column"
            )
        self.columns = list(dict.fromkeys(self.fields.values()))
        rows = [row for row, _ in first.read(self.columns, range(min(first.rows, _ROWS_SAMPLED)))]
        self._kinds = {
            n: _kind_of(first.columns[n].feature, [r[n] for r in rows]) for n in self.columns
        }
        self._find_masks(rows)
        if not options.keys:
            self._rename()
        for kind in set(self._kinds.values()):
            require_library(kind)
        self.has_files = any(kind in (*_FILE_KINDS, "mask") for kind in self._kinds.values())
        self._labels: dict[Any, int] = {}
        self.classes = self._choose_classes(files)
        self.notes = ["Fields: " + ", ".join(self._describe(field, first) for field in self.fields)]
        if unnamed := [
            n for f, n in self.fields.items() if self._kinds[n] == "class" and f != "label"
        ]:
            self.notes.append(
                f"The store keeps the class names of only one column. For {unnamed[0]}'s, name it "
                f"with --keys label={unnamed[0]},..."
            )

    def declared_classes(self, file: ArrowFile) -> list[str]:
        """Return the names that Hugging Face has saved for the labels' numbers."""
        column = file.columns.get(self.fields.get("label", ""))
        is_named = column and _kind_of(column.feature, []) == "class"
        return list(map(str, column.feature.get("names") or [])) if column and is_named else []

    def load(self, row: dict[str, Any], folder: Path) -> dict[str, Any]:
        sample = {}
        for field, name in self.fields.items():
            try:
                sample[field] = self._convert(field, self._kinds[name], row[name], folder)
            except BadFile as error:
                raise BadFile(f"its {name}: {error}") from None
        return sample

    def _convert(self, field: str, kind: str, cell: Any, folder: Path) -> Any:
        if cell is None and (kind in _FILE_KINDS or (field == "label" and self.classes)):
            raise BadFile("it is missing")
        if field == "label" and self._labels:
            return self._labels.get(cell, cell)  # A label of -1 means that it is withheld.
        if cell is None or kind not in (*_FILE_KINDS, "mask"):
            return _storable(cell)
        data = _bytes_in(cell)
        data = read_file(folder / (cell["path"] or "")) if data is None else data
        return checked_file(data, kind, self._options)

    def _find_masks(self, rows: list[dict[str, Any]]) -> None:
        """Among several columns of images, find those whose own values must be kept."""
        images = {f: n for f, n in self.fields.items() if self._kinds[n] == "image"}
        main = next((n for f, n in images.items() if not MASK_WORD.search(f)), None)
        for field, name in images.items() if main else ():
            pairs = [
                (_bytes_in(row[main or ""]) or b"", _bytes_in(row[name]) or b"") for row in rows
            ]
            may_be_mask = MASK_WORD.search(field) and not seconds_are_photos(look_at_files(pairs))
            has_values = name != main and any(_has_own_values(data) for _, data in pairs)
            if SURE_MASK_WORD.search(field) or may_be_mask or has_values:
                self._kinds[name] = "mask"

    def _rename(self) -> None:
        """Give the only column of a kind that kind's usual name, unless another column has it."""
        for kind, field in ("mask", "mask"), ("class", "label"), *((k, k) for k in _FILE_KINDS):
            names = [name for name in self.columns if self._kinds[name] == kind]
            is_plain = kind != "mask" or any(map(MASK_WORD.search, names))
            if len(names) == 1 and field not in self.fields and is_plain:
                self.fields = {field if n == names[0] else f: n for f, n in self.fields.items()}

    def _choose_classes(self, files: Sequence[ArrowFile]) -> list[str]:
        given = list(self._options.classes or ())
        if "label" not in self.fields:
            if given:
                raise StoreError(f"--classes needs a `label`, and {files[0].path} has none")
            return []
        if declared := self.declared_classes(files[0]):
            by_name = label_map(declared, given) if given else {}
            self._labels = {n: by_name[name] for n, name in enumerate(declared) if given}
            return given or declared
        names = _texts_in(files, self.fields["label"])
        classes = given or sorted(set(map(canonical, names)))
        if not given:
            refuse_similar_labels(files[0].path, classes)
        self._labels = label_map(names, classes)
        return classes

    def _describe(self, field: str, file: ArrowFile) -> str:
        name = self.fields[field]
        kind = self._kinds[name] or str(file.columns[name].type)[:60]
        kind = f"{len(self.classes):,} classes" if field == "label" and self.classes else kind
        return f"{field} ({kind})" if field == name else f"{field} (from {name}, {kind})"


def text_labels(files: Sequence[ArrowFile], column: str) -> list[str]:
    """Return the classes that a column of text would give."""
    return sorted(set(map(canonical, _texts_in(files, column))))


def _texts_in(files: Sequence[ArrowFile], column: str) -> set[str]:
    kind = files[0].columns[column].type if column in files[0].columns else None
    kind = kind.value_type if kind and pyarrow().types.is_dictionary(kind) else kind
    if str(kind) not in ("string", "large_string", "string_view"):
        return set()
    rows = (row for file in files for row, _ in file.read([column], range(file.rows)))
    return {row[column] for row in rows} - {None}


def _bytes_in(cell: Any) -> bytes | None:
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    return data if isinstance(data, bytes) else None


def _has_own_values(data: bytes) -> bool:
    with suppress(Exception), open_image(data) as image:
        return image.mode[0] in "IF"
    return False


def _kind_of(feature: Any, cells: list[Any]) -> str:
    """Return "class", the kind of file that a column holds, or "" for any other column."""
    declared = feature.get("_type") if isinstance(feature, dict) else None
    if declared in ("Image", "Audio", "Video", "ClassLabel"):
        return "class" if declared == "ClassLabel" else str(declared).lower()
    files = [
        c
        for c in cells
        if isinstance(c, bytes) or (isinstance(c, dict) and set(c) == {"bytes", "path"})
    ]
    if files and all(looks_like_image(_bytes_in(cell) or b"") for cell in files):
        return "image"
    kinds = {media_kind(cell["path"] or "") if isinstance(cell, dict) else None for cell in files}
    return (kinds.pop() or "") if len(kinds) == 1 else ""


def _storable(value: Any) -> Any:
    """Turn the types that a store lacks into text or numbers, at any depth."""
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_storable, value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return str(value) if isinstance(value, decimal.Decimal | uuid.UUID) else value
