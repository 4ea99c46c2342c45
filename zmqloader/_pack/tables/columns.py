"""This module chooses one type for a column of text, by looking at all its cells."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from zmqloader._base.errors import StoreError

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "#div/0!", "#value!", "#num!"}
_BOOLEANS = {"true": True, "false": False}
_WHOLE = r"[-+]?(0|[1-9]\d*)"
_INTEGER = re.compile(r"-?(0|[1-9]\d*)", re.ASCII)  # a leading zero or plus marks an id
_EXPONENT = r"([eE][-+]?\d{1,3})"
_FRACTION = {
    mark: re.compile(rf"({_WHOLE}|-?)[{mark}]\d+{_EXPONENT}?|{_WHOLE}[eE][-+]\d{{1,3}}|-?inf", re.A)
    for mark in ".,"
}
_GROUPED = {
    mark: re.compile(rf"-?[1-9]\d{{0,2}}([{other}']\d{{3}})+([{mark}]\d+)?", re.ASCII)
    for mark, other in (".,", ",.")
}
_LIST_OF_INTEGERS = re.compile(r"(0|[1-9]\d*)(,(0|[1-9]\d*))*", re.ASCII)
_LIST_NAME = re.compile(
    r"(^|_)(labels|class(es)?|tags?|ids|targets|categor\w+|genres|tokens|indices|list)($|_)"
)
_EXACT_IN_A_FLOAT = 2**53
_SURELY_TEXT = 1000  # stop checking a column once it has this many more texts than numbers


class Column:
    """A Column is shown each cell in turn, and keeps track of the types that fit them all."""

    def __init__(self, name: str) -> None:
        self.name = name
        # These are the types that every cell so far fits. "." and "," are floats with that mark.
        self._kinds = {"bool", "int", ".", ","}
        self._has_missing = self._is_huge = False  # a huge integer is not exact as a float
        self._has_fraction = {".": False, ",": False}
        self._first_mark: tuple[str, str] | None = None  # the first mark seen, and its place
        self._numbers = self._others = 0
        self._first_other = ""
        self._may_be_lists = True  # Every cell so far could be whole numbers with commas between.
        self._first_list = ""
        self._decimals: set[int] = set()  # how many digits have followed a comma
        self._has_last_zero = False

    @property
    def marks(self) -> list[str]:
        """These are the decimal marks with which every cell would be a number."""
        return [mark for mark in ".," if mark in self._kinds]

    def observe(self, cell: str, line: int) -> None:
        """Rule out the types that this cell does not fit."""
        if not self._kinds and self._others > self._numbers + _SURELY_TEXT:
            return
        cell = _normalized(cell)
        if not cell.isdecimal():
            self._observe_commas(cell, line)
        if cell.lower() in MISSING:
            self._has_missing = True
        elif _INTEGER.fullmatch(cell):
            self._numbers += 1
            self._kinds -= {"bool"} if len(cell) < 21 and abs(int(cell)) < 2**63 else self._kinds
            self._is_huge |= len(cell) > 15 and abs(int(cell[:21])) > _EXACT_IN_A_FLOAT
        elif fits := {
            m for m in ".," if _FRACTION[m].fullmatch(cell) or _GROUPED[m].fullmatch(cell)
        }:
            self._numbers += 1
            self._kinds &= fits
            for mark in fits:
                self._has_fraction[mark] |= bool(re.search(f"[{mark}eEi]", cell))
            if not self._first_mark and (found := re.search("[.,]", cell)):
                self._first_mark = found[0], f"line {line} has {cell}"
        else:
            self._others += 1
            self._kinds &= {"bool"} if cell.lower() in _BOOLEANS else set()
            if not cell.isdecimal():  # an id with a leading zero needs no warning
                self._first_other = self._first_other or f"line {line} has {cell[:40]!r}"

    def _observe_commas(self, cell: str, line: int) -> None:
        if self._may_be_lists and cell.lower() not in MISSING:
            self._may_be_lists = bool(_LIST_OF_INTEGERS.fullmatch(cell))
            self._first_list = self._first_list or f"line {line} has {cell}"
            self._decimals.add(len(cell.rpartition(",")[2]))
            self._has_last_zero |= cell.endswith("0")

    def _refuse_lists(self, decimal: str | None) -> None:
        """Refuse cells such as 3,15 if they are more like lists than like numbers.

        A program that writes 4,10 for a number gives every number two decimals.
        """
        is_uneven = self._has_last_zero and len(self._decimals) > 1
        is_foreign = decimal == "." and self.marks == [","]
        is_odd = _LIST_NAME.search(self.name) or is_uneven or is_foreign
        if self._may_be_lists and self._first_list and is_odd:
            raise StoreError(
                f"in the column {self.name!r}, {self._first_list}, which may be a list. "
                f"Pass --text {self.name} for lists, or else --decimal , or --decimal ."
            )

    def warning(self) -> str | None:
        """Return a warning if a few other cells keep a column of numbers from being numeric."""
        if self._first_other and self._numbers > self._others:
            return f"Warning: the column {self.name!r} is not numbers, as {self._first_other}"
        return None

    def converter(
        self, decimal: str | None, usual: str | None, is_stated: bool
    ) -> tuple[str, Callable[[str], Any]]:
        """Return the type's name, and the function that converts a cell.

        `decimal` is the table's decimal mark, if it is known. `usual` is the mark that may be
        assumed to be a decimal mark without asking the user. `is_stated` means --decimal.
        """
        if self._others and "bool" in self._kinds and not self._has_missing:
            return "bool", lambda cell: _BOOLEANS[_normalized(cell).lower()]
        if not self.marks or not self._numbers or (self._is_huge and not self._is_whole()):
            return "text", str
        if not is_stated:
            self._refuse_lists("." if usual == "." and decimal != "," else decimal)
        mark = decimal if decimal and decimal in self.marks else self.marks[0]
        if (
            len(self.marks) == 2
            and self._first_mark
            and not decimal
            and self._first_mark[0] != usual
        ):
            raise StoreError(
                f"in the column {self.name!r}, {self._first_mark[1]}, whose mark may be for "
                f"decimals or thousands. Pass --decimal , or --decimal . or --text {self.name}"
            )
        if self._has_fraction[mark] or self._has_missing:
            return "float", lambda cell: float(_as_python_number(cell, mark))
        return "int", lambda cell: int(cell if cell.isdecimal() else _as_python_number(cell, mark))

    def _is_whole(self) -> bool:
        return "int" in self._kinds and not self._has_missing


def decimal_mark_of(columns: Iterable[Column]) -> str | None:
    """Return the decimal mark, if all the columns that allow only one agree on it."""
    marks = {column.marks[0] for column in columns if len(column.marks) == 1}
    return marks.pop() if len(marks) == 1 else None


def _normalized(cell: str) -> str:
    """Replace Unicode digits, minus signs and digit separators with ASCII ones.

    Spreadsheets group digits with special spaces, which become apostrophes. Ordinary spaces are
    left alone, because they are more likely to separate the items of a list.
    """
    if cell.isascii():
        return cell
    return unicodedata.normalize("NFKC", re.sub("[\xa0\u202f\u2019]", "'", cell)).replace(
        "\u2212", "-"
    )


def _as_python_number(cell: str, mark: str) -> str:
    """Return the cell as `float` or `int` can parse it, given its decimal mark."""
    if (cell := _normalized(cell)).lower() in MISSING:
        return "nan"
    return re.sub("[',]" if mark == "." else "['.]", "", cell).replace(",", ".")
