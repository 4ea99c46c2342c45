"""This module finds a table's header, which may lie below a title, and names the columns."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.names import canonical
from zmqloader._pack.tables.columns import MISSING
from zmqloader._pack.tables.dialects import Line, names_media

_KNOWN_NAMES = re.compile(r"(image|img|file|audio)_?(path|name|file|id)?|path|label|class|id")
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_LONG_ID = re.compile(r"(?=.*\d{3})[\w./:-]+")
_FEWEST_WORDS = 4  # of a sentence
_LONGEST_TITLE = 12  # rows


def column_name(text: str) -> str:
    """Return a header's cell in lower case, with underscores between the words."""
    return re.sub(r"[\s_-]+", "_", canonical(text).casefold().strip("\ufeff#").strip()).strip("_")


def find_header(path: Path, first_lines: list[Line]) -> Line | None:
    """Return the line that is the header, or None if the table has none.

    Among several, it chooses the earlier line. If that line may as well be data, it raises
    `StoreError`, because data that is taken for a header would be lost silently.
    """
    width = usual_width(first_lines)
    above = []
    for line in first_lines[:_LONGEST_TITLE]:
        if any(names_media(cell.partition("#")[0]) for cell in line.cells):
            break
        above.append(line)
    full = [line for line in above if _is_full(line, width)]
    for line in above:
        is_known = any(_KNOWN_NAMES.fullmatch(column_name(cell)) for cell in line.cells)
        # A line below a full row is the header only if it follows a blank row, or if the first
        # row that names a file comes next.
        stands_out = not full or line.number <= full[0].number or _follows_a_blank_row(line, above)
        is_last = line is above[-1] and len(above) < min(len(first_lines), _LONGEST_TITLE)
        if is_known and (stands_out or is_last) and len(line.cells) >= min(2, width):
            return line
    if len(full) > 1 and _follows_a_blank_row(full[1], above) and len(full[1].cells) >= width:
        is_titled = full[-1] is full[1] and len(above) < min(len(first_lines), _LONGEST_TITLE)
        full = full[1:] if is_titled else full
    if not full:
        return None
    below = [x.cells for x in first_lines if x.number > full[0].number and x.cells != full[0].cells]
    verdict = _is_header(full[0].cells, below)
    if verdict is None:
        raise StoreError(
            f"line {full[0].number} of {path} may be a header, or a row like those below it. "
            f"Pass --header {full[0].number} if it names the columns, and --header 0 if it is data."
        )
    return full[0] if verdict else None


def _is_header(cells: list[str], below: list[list[str]]) -> bool | None:
    """Compare each cell with its column. Return None if the line may be a header or data."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    is_counting = len(numbers) > 1 and numbers in (
        [str(n) for n in range(start, start + len(numbers))] for start in (0, 1)
    )
    columns = [[row[at] for row in below if at < len(row) and row[at]] for at in range(len(cells))]
    pairs = [(cell, column) for cell, column in zip(cells, columns, strict=True) if column]
    if len(numbers) == len(cells):  # pandas numbers the columns that have no names.
        is_unlike = not all(_is_usual(_shape(cell), [*map(_shape, own)]) for cell, own in pairs)
        return None if is_counting and is_unlike else False
    for cell, column in pairs:
        is_word = not _NUMBER.fullmatch(cell) and cell.lower() not in MISSING
        if is_word and _is_usual(
            True, [bool(_NUMBER.fullmatch(x) or names_media(x)) for x in column]
        ):
            return True
    alike = [cell for cell, own in pairs if _is_usual(_shape(cell), [*map(_shape, own)])]
    if any(_LONG_ID.fullmatch(cell) and not _NUMBER.fullmatch(cell) for cell in alike):
        return False
    has_numbers = not is_counting and any(re.search(r"\d", cell) for cell in alike)
    recurs = any(cell in column for cell, column in pairs)
    is_prose = any(
        len(cell.split()) >= _FEWEST_WORDS
        and _is_usual(True, [" " in x and x.endswith("?") == cell.endswith("?") for x in own])
        for cell, own in pairs
    )
    return None if has_numbers or recurs or is_prose else True


def _shape(cell: str) -> str:
    """Return what ids or numbers of one kind have in common."""
    return re.sub(r"\d+", "0", cell.lstrip("+-"))


def _is_usual(value: object, values: list[Any]) -> bool:
    return 2 * values.count(value) > len(values)


def usual_width(first_lines: list[Line]) -> int:
    """Return the commonest number of cells, counting only rows that name a file if any do.

    In a tie, the larger number wins.
    """
    naming = [line for line in first_lines if any(map(names_media, line.cells))]
    widths = Counter(len(line.cells) for line in naming or first_lines)
    return max(widths, key=lambda width: (widths[width], width))


def name_columns(header: Line | None, data: list[Line]) -> list[str]:
    """Return the columns' names. A column that has neither a name nor data gets the name ""."""
    if header is None and usual_width(data) == 2 and names_media(data[0].cells[0]):
        return ["column_1", "label"]
    names = [column_name(cell) for cell in header.cells] if header else []
    names += [""] * ((header.width if header else max(line.width for line in data)) - len(names))
    for position, name in enumerate(names):
        if not name and any(any(line.cells[position : position + 1]) for line in data):
            names[position] = f"column_{position + 1}"
    return names


def _is_full(line: Line, width: int) -> bool:
    """Return True if the line has enough cells to be a header or data, and not a title."""
    filled = sum(map(bool, line.cells))
    return len(line.cells) >= width and (2 * filled > width or not line.cells[0])


def _follows_a_blank_row(line: Line, lines: list[Line]) -> bool:
    return all(other.number != line.number - 1 for other in lines)
