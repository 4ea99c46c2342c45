"""Reads CSV, TSV and JSON Lines as rows of named cells, however a spreadsheet saved them."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zmqloader._errors import StoreError
from zmqloader._pack.classes import canonical
from zmqloader._pack.files import suffix_of
from zmqloader._pack.image_files import SUFFIXES as IMAGE_SUFFIXES
from zmqloader._pack.text import LEGACY, detect_encoding

SUFFIXES = "csv", "tsv", "jsonl", "ndjson"
_MEDIA = IMAGE_SUFFIXES | set("wav flac mp3 ogg opus m4a mp4 avi mkv webm mov npy npz dcm".split())
_DELIMITERS = "\t", ";", "|", ","
_KNOWN_NAMES = re.compile(r"(image|img|file|audio)_?(path|name|file|id)?|path|label|class|id")
_ROWS_SAMPLED = 200
_LONGEST_CELL = 1 << 30


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]
    fault: str = ""


def column_name(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", canonical(text).casefold().strip("\ufeff#").strip()).strip("_")


def names_media(cell: object) -> bool:
    return isinstance(cell, str) and suffix_of(cell.strip()) in _MEDIA and "\n" not in cell.strip()


def open_table(path: Path, encoding: str | None) -> "JsonLines | Delimited":
    detected = detect_encoding(path, encoding)
    with path.open(encoding=detected) as file:
        start = file.read(4096).lstrip("\ufeff \t\r\n")
    if "\0" in start:
        raise StoreError(f"{path} is not a text file. Save it as CSV.")
    is_json = suffix_of(path.name) in ("jsonl", "ndjson") or re.match(r'\[?\s*\{\s*"', start)
    table = JsonLines(path, detected, start[:1] == "[") if is_json else Delimited(path, detected)
    if detected == LEGACY and not encoding:
        table.notes.append("Reading it as Windows-1252. If that is wrong, pass --encoding")
    return table


class JsonLines:
    typed = True
    usual_decimal: str | None = "."

    def __init__(self, path: Path, encoding: str, is_array: bool) -> None:
        self.notes: list[str] = []
        self._path, self._encoding, self._is_array = path, encoding, is_array

    def rows(self) -> Iterator[Row]:
        with self._path.open(encoding=self._encoding) as file:
            texts = [file.read()] if self._is_array else file
            for line, text in enumerate(texts, 1):
                if not (text := text.strip("\ufeff\x1a \t\r\n")):
                    continue
                try:
                    value = json.loads(text)
                except (ValueError, RecursionError) as error:
                    yield Row(line, {}, f"it is not JSON ({error})")
                    continue
                for number, item in enumerate(value if self._is_array else [value]):
                    if isinstance(item, dict):
                        yield Row(line + number, item)
                    else:
                        yield Row(line + number, {}, "it is not a JSON object")


class Delimited:
    typed = False

    def __init__(self, path: Path, encoding: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        self.notes: list[str] = []
        self._path, self._encoding = path, encoding
        self._quoting: Any = csv.QUOTE_MINIMAL
        self._delimiter = self._choose_delimiter()
        self.usual_decimal = None if self._delimiter == ";" else "."
        self._check_quotes()
        sample = list(itertools.islice(self._read(self._delimiter), _ROWS_SAMPLED))
        if not sample:
            raise StoreError(f"{path} is empty")
        self._start, self._header = self._find_header(sample)
        width = max(len(self._header), _usual_width([cells for _, cells in sample]))
        self._names = self._name_columns(width, [cells for n, cells in sample if n >= self._start])

    def rows(self) -> Iterator[Row]:
        names = self._names
        for line, cells in self._read(self._delimiter):
            if line >= self._start and cells != self._header:  # files that were joined repeat it
                fault = ""
                if len(cells) > len(names):
                    fault = f"it has {len(cells)} cells for {len(names)} columns"
                pairs = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
                yield Row(line, {name: cell for name, cell in pairs if name}, fault)

    def _read(self, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with its line, and without empty cells at its end."""
        with self._path.open(encoding=self._encoding, newline="") as file:
            lines = (line.lstrip("\ufeff").rstrip("\x1a") for line in file)
            reader = csv.reader(
                lines,
                delimiter=delimiter,
                quoting=self._quoting,
                skipinitialspace=True,
                strict=strict,
            )
            line = 1
            try:
                for row in reader:
                    cells = [cell.strip() for cell in row]
                    while cells and not cells[-1]:
                        cells.pop()
                    if cells and not (line == 1 and cells[0].startswith("sep=")):
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise _BadQuotes(f"{self._path}, line {line}: {error}") from None

    def _choose_delimiter(self) -> str:
        def score(delimiter: str) -> tuple[int, int]:
            sample = [cells for _, cells in itertools.islice(self._read(delimiter), _ROWS_SAMPLED)]
            widths = Counter(len(cells) for cells in sample if len(cells) > 1)
            # Commas in the names of a lone column's files are not delimiters.
            if sample and len(sample) - widths.total() > widths.total() + 5:
                return 0, 0
            media = sum(any(map(names_media, cells)) for cells in sample)
            return media + widths.total(), max(widths.values(), default=0)

        scores = {delimiter: score(delimiter) for delimiter in _DELIMITERS}
        return max(_DELIMITERS, key=scores.__getitem__)

    def _check_quotes(self) -> None:
        """A quote that is never closed would swallow the rows after it."""
        try:
            for _ in self._read(self._delimiter, strict=True):
                pass
        except _BadQuotes as error:
            if self._delimiter == "\t":  # such files often have no quoting at all
                self._quoting = csv.QUOTE_NONE
            elif not self._has_only_padded_quotes():
                raise StoreError(f"{error}. A quotation mark there is unmatched.") from None

    def _has_only_padded_quotes(self) -> bool:
        """As in: "a" , "b"."""
        with self._path.open(encoding=self._encoding) as file:
            lines = (re.sub(rf'" +(?=[{self._delimiter}]|$)', '"', line) for line in file)
            try:
                for _ in csv.reader(
                    lines, delimiter=self._delimiter, skipinitialspace=True, strict=True
                ):
                    pass
            except csv.Error:
                return False
        return True

    def _find_header(self, sample: list[tuple[int, list[str]]]) -> tuple[int, list[str]]:
        """Return the line of the first row of data, and the header's cells if there is one."""
        width = _usual_width([cells for _, cells in sample])
        first_data = next((i for i, (_, c) in enumerate(sample) if any(map(names_media, c))), None)
        above = sample[:first_data]
        full = [
            (n, cells) for n, cells in above if len(cells) >= width and _filled(cells) * 2 > width
        ]
        full = full or [(n, cells) for n, cells in above if len(cells) >= width and not cells[0]]
        known = [(n, c) for n, c in full if any(_KNOWN_NAMES.fullmatch(column_name(x)) for x in c)]
        if not full:
            start = sample[first_data or 0][0]
            self.notes.append(f"It has no header, so line {start} is the first sample")
            return start, []
        line, header = known[0] if known else full[0 if first_data is None else -1]
        if skipped := sum(n < line for n, _ in sample):
            self.notes.append(f"Taking line {line} for the header, below {skipped} of title")
        return line + 1, header

    def _name_columns(self, width: int, data: list[list[str]]) -> list[str]:
        """A column without a name or any data gets the name ""."""
        if not self._header and width == 2 and names_media(data[0][0]):
            return ["column_1", "label"]
        names = [column_name(cell) for cell in self._header] + [""] * (width - len(self._header))
        for position, name in enumerate(names):
            if not name and any(cells[position : position + 1] not in ([], [""]) for cells in data):
                names[position] = f"column_{position + 1}"
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise StoreError(f"{self._path} has two columns named {twice[0]!r}. Rename one.")
        return names


class _BadQuotes(StoreError):
    pass


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _usual_width(rows: list[list[str]]) -> int:
    """The commonest, among the rows that name a file if any do. A tie goes to the wider."""
    widths = Counter(map(len, [cells for cells in rows if any(map(names_media, cells))] or rows))
    return max(widths, key=lambda width: (widths[width], width))
