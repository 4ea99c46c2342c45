"""This module finds the columns that name files, and the folders in which those files lie."""

import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import is_file, is_folder
from zmqloader._pack.files.images import MASK_WORD, is_image
from zmqloader._pack.files.media import media_kind
from zmqloader._pack.files.names import folders_in, split_in_name
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.source import PackOptions, some
from zmqloader._pack.tables.dialects import LINES_SAMPLED, names_media
from zmqloader._pack.tables.headers import column_name
from zmqloader._pack.tables.reader import Row, open_table

_IMPLIED_SUFFIXES = ".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".tif"
_IMPLIED_MEDIA = ".wav", ".flac", ".mp3", ".ogg", ".mp4", ".avi", ".webm", ".mkv"
_MEDIA_ID_NAMES = re.compile(
    r"((audio|video|clip|utt(erance)?|file|f)_?(id|name)?|id|name|column_1)"
)
_ID_NAMES = re.compile(r"(image|img|file|photo)_?(id|name)?|id(_code)?|name")
_MEDIA_FOLDERS = "audio", "clips", "images", "videos", "wavs"
_MOST_FOLDERS = 64
_CELLS_SAMPLED = 100


class FileColumn(NamedTuple):
    """A FileColumn finds the file that each cell of one column names."""

    bases: tuple[Path, ...]  # the folders that the names are relative to
    implied: tuple[str, ...]  # suffixes to try, for names that have none
    has_images: bool = False
    media: str | None = None  # "audio" or "video", if the files are either

    def __str__(self) -> str:
        return some(list(map(str, self.bases)))

    def find(self, cell: object) -> tuple[str, str] | None:
        """Return the file's name with forward slashes and its path, or None if it is not there."""
        if type(cell) in (str, int) and (name := str(cell).strip()):
            for spelling in _spellings(name):
                for suffix in self.implied or ("",):
                    for base in self.bases:
                        if is_file(path := os.path.join(base, spelling + suffix)):
                            return (spelling + suffix).removeprefix("./"), path
        return None


class CellSampler:
    """A CellSampler keeps a limited number of cells, spread evenly along a column."""

    def __init__(self) -> None:
        self.cells: list[str] = []
        self._seen, self._stride = 0, 1

    def observe(self, cell: object) -> None:
        if type(cell) in (str, int) and cell != "":
            if self._seen % self._stride == 0:
                self.cells.append(str(cell)[:4096])
                if len(self.cells) == 2 * _CELLS_SAMPLED:
                    self.cells, self._stride = self.cells[::2], 2 * self._stride
            self._seen += 1


def has_file_column(path: Path, options: PackOptions, near: Sequence[Path]) -> bool | None:
    """Say whether a table's first rows name files, or return None if it raises an error."""
    try:
        rows = list(itertools.islice(open_table(path, options).rows(), LINES_SAMPLED))
        sampled = {name: sampler.cells for name, sampler in sample_cells(rows).items()}
        keys = {
            f: n
            for f, key in (options.keys or {}).items()
            for n in sampled
            if column_name(n) == column_name(key)
        }
        return bool(find_file_columns(path, sampled, options.root, keys, near))
    except StoreError:
        return None


def sample_cells(rows: Iterable[Row]) -> dict[str, CellSampler]:
    samplers: dict[str, CellSampler] = defaultdict(CellSampler)
    for row in rows:
        for name, cell in row.cells.items():
            samplers[name].observe(cell)
    return samplers


def _spellings(name: str) -> Sequence[str]:
    """Return the ways to spell a name on disk, with either slash and either Unicode form."""
    if name.isascii() and "\\" not in name:
        return [name]
    forward = name.replace("\\", "/")
    return [forward, name, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))]


def find_file_columns(
    table: Path,
    sampled: dict[str, list[str]],
    root: Path | None,
    chosen: Mapping[str, str],
    near: Sequence[Path],
) -> dict[str, FileColumn]:
    """Return the columns that name files, by paths or else by ids without an extension.

    `sampled` has some cells of each column to consider. `chosen` has the columns that --keys gives
    for fields, of which the image's must name files. `near` is as in `locate_files`.
    """
    found, image = {}, chosen.get("image")
    for name, cells in sampled.items():
        is_named = name in (image, "image", "file", "path")
        if is_named or 2 * sum(map(_may_be_a_path, cells)) > len(cells):
            if column := locate_files(table, name, cells, root, (), near):
                found[name] = column
            elif 2 * sum(map(_is_local_media, cells)) > len(cells):
                raise _not_found(table, name, cells, root)
    for name, cells in sampled.items():
        lacks_images = not any(column.has_images for column in found.values())
        if name not in found and (
            name == image or (lacks_images and _ID_NAMES.fullmatch(name.lower()))
        ):
            if column := locate_files(table, name, cells, root, _IMPLIED_SUFFIXES, near):
                found[name] = column
            elif name == image and cells:
                raise _not_found(table, name, cells, root)
    for name, cells in sampled.items():
        is_chosen = name in (chosen.get("audio"), chosen.get("video"))
        is_id = is_chosen or (not found and _MEDIA_ID_NAMES.fullmatch(name.lower()))
        if is_id and name not in found:
            with suppress(*[] if is_chosen else [StoreError]):  # The ids may be meant as text.
                column = locate_files(table, name, cells, root, _IMPLIED_MEDIA, near)
                found |= {name: column} if column else {}
    return found


def _not_found(table: Path, name: str, cells: list[str], root: Path | None) -> StoreError:
    return StoreError(
        f"the column {name!r} of {table} names files, such as {cells[0]}, that are not in "
        f"{root or table.parent}. Pass --root with the folder that they count from, or "
        f"--text {name} to keep just the names."
    )


def _may_be_a_path(cell: str) -> bool:
    has_suffix = re.fullmatch(r"[a-z][a-z0-9]{0,5}|3gp|7z", suffix_of(cell.strip()))
    return bool(has_suffix or "/" in cell or "\\" in cell)


def _is_local_media(cell: str) -> bool:
    return names_media(cell) and "://" not in cell


def locate_files(
    table: Path,
    name: str,
    cells: list[str],
    root: Path | None,
    implied: tuple[str, ...],
    near: Sequence[Path],
) -> FileColumn | None:
    """Find the folders that hold a column's files, or return None if there are none.

    It tries --root or the table's folder first, then the folders in it and above it, and last those
    in `near`. It refuses a column whose names fit several of those equally.
    """
    home = root or table.parent
    inside, above = folders_in(home)[:_MOST_FOLDERS], home.absolute().parent
    word = re.split(r"[\W_]", name.lower())[0]
    # A column of masks tries its own folder first, as masks may have the same names as images.
    first = [home / f for f in inside if MASK_WORD.search(word) and f.lower().startswith(word)]
    for base in *first, home:
        if column := _as_file_column((base,), cells, implied):
            return column
    bases = [home / folder for folder in inside]
    bases += [
        above,
        *(above / folder for folder in _MEDIA_FOLDERS if folder != home.absolute().name),
    ]
    if not (near or implied):
        tops = [above / folder for folder in _MEDIA_FOLDERS if is_folder(above / folder)]
        near = [top / folder for top in tops for folder in folders_in(top)[:_MOST_FOLDERS]]
    choose = partial(_choose_folders, table, name, cells, implied)
    return choose(bases) or (None if root else choose(near))


def _choose_folders(
    table: Path, name: str, cells: list[str], implied: tuple[str, ...], bases: Sequence[Path]
) -> FileColumn | None:
    split, word = split_in_name(table.stem), re.split(r"[\W_]", name.lower())[0]
    hits = {
        base: _cells_found_in(base, cells, implied)
        for base in bases
        if _may_hold_split(base.name, split)
    }
    fits = [base for base in hits if hits[base]]
    if sum(map(len, hits.values())) > len(set().union(*hits.values())):  # a name is in several
        for hint in (split or "").lower(), word:
            fits = [base for base in fits if hint in base.name.lower()] or fits
        if len(fits) > 1:
            raise StoreError(
                f"the files in the column {name!r} of {table} may be those in any of "
                f"{some(list(map(str, fits)))}. Choose one with --root."
            )
    return _as_file_column(tuple(fits), cells, implied)


def _may_hold_split(folder: str, split: str | None) -> bool:
    """Return False for test/ with train.csv, and the reverse. val.csv may well use train/."""
    own = (split_in_name(folder) or "").lower()
    return not (split and own and (own[:4] == "test") != (split.lower()[:4] == "test"))


def _cells_found_in(base: Path, cells: list[str], implied: tuple[str, ...]) -> set[str]:
    return set(filter(FileColumn((base,), implied).find, cells)) if is_folder(base) else set()


def _as_file_column(
    bases: tuple[Path, ...], cells: list[str], implied: tuple[str, ...]
) -> FileColumn | None:
    """Return the column if at least half of its cells name files there, or any names media."""
    column = FileColumn(bases, implied)
    paths = [found[1] for found in map(column.find, cells) if found]
    if not paths or (2 * len(paths) < len(cells) and not any(map(names_media, paths))):
        return None
    media = Counter(map(media_kind, paths)).most_common(1)[0][0]
    return column._replace(has_images=2 * sum(map(is_image, paths)) > len(paths), media=media)
