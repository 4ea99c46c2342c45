"""This module finds a table's header, which may lie below a title, and names the columns."""

import re
from collections import Counter

from zmqloader._pack.files.names import canonical
from zmqloader._pack.tables.dialects import Line, names_media

_KNOWN_NAMES = re.compile(r"(image|img|file|audio)_?(path|name|file|id)?|path|label|class|id")
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_LONGEST_TITLE = 12  # rows


def column_name(text: str) -> str:
    """Return a header's cell in lower case, with underscores between the words."""
    return re.sub(r"[\s_-]+", "_", canonical(text).casefold().strip("\ufeff#").strip()).strip("_")


def find_header(first_lines: list[Line]) -> Line | None:
    """Return the line that is the header, or None if the table has none.

    In doubt it chooses the earlier line. A header that is taken for data is reported as a bad row,
    but data that is taken for a header would be lost silently.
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
    if not full or all(_NUMBER.fullmatch(cell) for cell in full[0].cells):
        return None
    return full[0]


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
