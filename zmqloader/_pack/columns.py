"""Gives a column of text one type, from all its cells."""

import math
import re
from collections.abc import Callable
from typing import Any

from zmqloader._errors import StoreError

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_BOOLEANS = {"true": True, "false": False}
_WHOLE = r"[-+]?(0|[1-9]\d*)"
_INTEGER = re.compile(r"-?(0|[1-9]\d*)", re.ASCII)  # a leading zero or plus marks an id
_EXPONENT = r"([eE][-+]?\d{1,3})"
_FRACTION = {
    mark: re.compile(rf"({_WHOLE}|-?)[{mark}]\d+{_EXPONENT}?|{_WHOLE}[eE][-+]\d{{1,3}}|-?inf", re.A)
    for mark in ".,"
}
_GROUPED = {
    mark: re.compile(rf"-?[1-9]\d{{0,2}}([{other} \xa0\u202f]\d{{3}})+([{mark}]\d+)?", re.ASCII)
    for mark, other in (".,", ",.")
}
_EXACT_IN_A_FLOAT = 2**53


class Column:
    def __init__(self, name: str) -> None:
        self.name = name
        self._kinds = {"bool", "int", ".", ","}  # that every cell so far fits
        self._has_value = self._has_gap = self._is_huge = False
        self._has_fraction = {".": False, ",": False}
        self._example = ""

    def observe(self, cell: str, line: int) -> None:
        if not self._kinds:
            return
        if cell.lower() in _MISSING:
            self._has_gap = True
            return
        self._has_value = True
        if _INTEGER.fullmatch(cell):
            self._kinds -= {"bool"} if len(cell) < 21 and abs(int(cell)) < 2**63 else self._kinds
            self._is_huge |= len(cell) > 15 and abs(int(cell[:21])) > _EXACT_IN_A_FLOAT
            return
        fits = {"bool"} if cell.lower() in _BOOLEANS else set()
        for mark in ".,":
            if _FRACTION[mark].fullmatch(cell) or _GROUPED[mark].fullmatch(cell):
                fits.add(mark)
                self._has_fraction[mark] |= mark in cell or "e" in cell.lower() or "inf" in cell
        self._kinds &= fits
        if "," in cell:
            self._example = self._example or f"line {line} has {cell}"

    def reader(self, decimal: str | None) -> tuple[str, Callable[[str], Any]]:
        """Return the type's name, and the function that converts a cell."""
        kinds = self._kinds if self._has_value else set()
        if "bool" in kinds and not self._has_gap:
            return "bool", lambda cell: _BOOLEANS[cell.lower()]
        if "int" in kinds and not self._has_gap:
            return "int", int
        marks = [mark for mark in ".," if mark in kinds]
        if not marks or self._is_huge:
            return "text", str
        if len(marks) == 2 and self._example and not decimal:
            raise StoreError(
                f"in the column {self.name!r}, {self._example}, where the comma may mark decimals "
                f"or thousands. Pass --decimal , or --decimal . or else --text {self.name}"
            )
        mark = decimal if decimal in marks else marks[0]
        assert mark is not None
        if self._has_fraction[mark] or self._has_gap:
            return "float", lambda cell: float(_bare(cell, mark))
        return "int", lambda cell: int(_bare(cell, mark))


def _bare(cell: str, mark: str) -> str:
    if cell.lower() in _MISSING:
        return str(math.nan)
    return re.sub(r"[\s,]" if mark == "." else r"[\s.]", "", cell).replace(",", ".")
