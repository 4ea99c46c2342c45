"""This module reads a table as rows of named cells, however a spreadsheet saved it."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import open_text, read_start
from zmqloader._pack.files.text import WESTERN_ENCODING, detect_encoding, refuse_long_lines
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.source import PackOptions
from zmqloader._pack.tables.dialects import LINES_SAMPLED, Dialect
from zmqloader._pack.tables.headers import find_header, name_columns

SUFFIXES = "csv", "tsv", "jsonl", "ndjson"


class Row(NamedTuple):
    """A Row has its line number and its cells by column. If it is bad, `fault` says why."""

    line: int
    cells: dict[str, Any]
    fault: str = ""


def open_table(path: Path, options: PackOptions) -> "JsonLinesTable | DelimitedTable":
    """Detect the table's encoding and format, and return the reader for that format."""
    # A JSON array is read whole in any case, and often has no line breaks.
    if not read_start(path, 64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"["):
        refuse_long_lines(path)
    detected = detect_encoding(path, options.encoding)
    with open_text(path, detected) as file:
        start = file.read(4096).lstrip("\ufeff \t\r\n")
    if "\0" in start:
        raise StoreError(f"{path} is not a text file. Save it as CSV.")
    is_json = suffix_of(path.name) in ("jsonl", "ndjson") or re.match(r'\[?\s*\{\s*"', start)
    table = (
        JsonLinesTable(path, detected, start[:1] == "[")
        if is_json
        else DelimitedTable(path, detected, options)
    )
    if detected == WESTERN_ENCODING and not options.encoding:
        table.notes.append("Reading it as Windows-1252. If that is wrong, pass --encoding")
    return table


class JsonLinesTable:
    """This reads a file with a JSON object on each line, or with one JSON array of objects."""

    typed = True  # the cells have their own types
    has_names = True  # for its columns
    usual_decimal: str | None = "."

    def __init__(self, path: Path, encoding: str, is_array: bool) -> None:
        self.notes: list[str] = []
        self._path, self._encoding, self._is_array = path, encoding, is_array

    def rows(self) -> Iterator[Row]:
        with open_text(self._path, self._encoding) as file:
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


class DelimitedTable:
    """This reads a CSV or TSV file, whose cells are all text."""

    typed = False

    def __init__(self, path: Path, encoding: str, options: PackOptions) -> None:
        self._dialect = dialect = Dialect(path, encoding, options.delimiter)
        self.usual_decimal = None if dialect.delimiter == ";" else "."
        self.notes = [] if dialect.quotes else ["Taking its quotation marks for plain characters"]
        lines = (line for line in dialect.lines() if line.number >= (options.header or 0))
        first_lines = list(itertools.islice(lines, LINES_SAMPLED))
        if not first_lines:
            raise StoreError(f"{path} is empty")
        if options.header is not None:
            self._header = first_lines[0] if options.header else None
        else:
            self._header = find_header(path, first_lines)
            if self._header is not first_lines[0]:
                found = f"line {self._header.number} for its" if self._header else "it to have no"
                self.notes.append(f"Taking {found} header. If that is wrong, pass --header")
        self.has_names = self._header is not None
        self._start = self._header.number + 1 if self._header else 0
        self._names = name_columns(
            self._header, [x for x in first_lines if x.number >= self._start]
        )
        if twice := [name for name, count in Counter(self._names).items() if name and count > 1]:
            raise StoreError(f"{path} has two columns named {twice[0]!r}. Rename one.")

    def rows(self) -> Iterator[Row]:
        # A table that was joined from several files repeats its header.
        repeated = self._header and self._header.cells
        for number, cells, _ in self._dialect.lines():
            if number >= self._start and cells != repeated:
                pairs = list(itertools.zip_longest(self._names, cells, fillvalue=""))
                stray = [cell for name, cell in pairs if cell and not name]
                fault = f"its cell {stray[0][:40]!r} is in no column" if stray else ""
                yield Row(number, {name: cell for name, cell in pairs if name}, fault)
