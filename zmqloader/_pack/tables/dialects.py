"""This module works out how the lines of a CSV or TSV file divide into cells."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import open_text
from zmqloader._pack.files.images import SUFFIXES as IMAGE_SUFFIXES
from zmqloader._pack.files.tree import suffix_of

LINES_SAMPLED = 200
_MEDIA = IMAGE_SUFFIXES | set("wav flac mp3 ogg opus m4a mp4 avi mkv webm mov npy npz dcm".split())
_DELIMITERS = "\t", ";", "|", ","
_OFTEN_UNQUOTED = "\t", "|"
_LONGEST_CELL = 1 << 30


class Line(NamedTuple):
    """A Line is one row of the file, before its columns have names."""

    number: int
    cells: list[str]  # without the empty ones at the end
    width: int  # the number of cells, including those empty ones


class _BadQuotes(StoreError):
    """The csv module could not parse a row, which usually means an unmatched quotation mark."""


def names_media(cell: object) -> bool:
    """Return True if the cell looks like the name of an image, audio, video or array file."""
    return isinstance(cell, str) and suffix_of(cell.strip()) in _MEDIA and "\n" not in cell.strip()


class Dialect:
    """A Dialect finds a file's delimiter and whether it quotes cells, and splits its lines."""

    def __init__(self, path: Path, encoding: str, delimiter: str | None) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        self._path, self._encoding = path, encoding
        self.quotes = True
        self.delimiter = delimiter or self._choose_delimiter()
        self._check_quotes()

    def lines(self) -> Iterator[Line]:
        """Yield each row that is not blank."""
        return self._parse(self._text(), self.delimiter)

    def _text(self) -> Iterator[str]:
        """Yield the lines without byte order marks, and without DOS's end-of-file character."""
        with open_text(self._path, self._encoding, newline="") as file:
            yield from (line.lstrip("\ufeff").rstrip("\x1a") for line in file)

    def _parse(self, text: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[Line]:
        reader = csv.reader(
            text,
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )
        number = 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells and not (number == 1 and cells[0].startswith("sep=")):
                    yield Line(number, cells, len(row))
                number = reader.line_num + 1
        except csv.Error as error:
            raise _BadQuotes(f"{self._path}, line {number}: {error}") from None

    def _choose_delimiter(self) -> str:
        """Return the delimiter that splits the most lines and uncovers the most file names.

        It is a space only for a list whose lines each have a file name and one more word.
        """

        def score(delimiter: str) -> tuple[int, int]:
            first_lines = list(
                itertools.islice(self._parse(self._text(), delimiter), LINES_SAMPLED)
            )
            widths = Counter(line.width for line in first_lines if line.width > 1)
            # Commas in some cells of a lone column are not delimiters.
            if len(first_lines) - widths.total() > widths.total() + 5:
                return 0, 0
            media = sum(any(map(names_media, line.cells)) for line in first_lines)
            return media + widths.total(), max(widths.values(), default=0)

        best = max(_DELIMITERS, key=score)
        start = [line.split() for line in itertools.islice(self._text(), LINES_SAMPLED)]
        is_a_list = all(len(words) == 2 and names_media(words[0]) for words in start if words)
        return " " if is_a_list and not score(best)[1] else best

    def _check_quotes(self) -> None:
        """Decide whether quotation marks enclose cells, or are ordinary characters.

        An ordinary one that is taken to open a cell would join the following rows into that cell.
        """
        # Spaces may follow a quoted cell.
        padding = re.compile(rf'" +(?={re.escape(self.delimiter)}|\r|$)')
        text = (padding.sub('"', line) for line in self._text())
        try:
            rows = sum(1 for _ in self._parse(text, self.delimiter, strict=True))
        except _BadQuotes as error:
            if self.delimiter not in _OFTEN_UNQUOTED:
                raise StoreError(f"{error}. A quotation mark there is unmatched.") from None
            self.quotes = False
            return
        if self.delimiter in _OFTEN_UNQUOTED:
            self.quotes = False
            widths = Counter(line.width for line in self.lines())
            self.quotes = widths.total() == rows or len(widths) > 1 or 1 in widths
