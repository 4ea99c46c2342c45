"""Finds the columns of a manifest that name files, and the folder that those names count from."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zmqloader._errors import StoreError
from zmqloader._pack.classes import folders_in
from zmqloader._pack.files import suffix_of
from zmqloader._pack.image_files import is_image
from zmqloader._pack.source import some
from zmqloader._pack.tables import names_media

_IMPLIED_SUFFIXES = ".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".tif"
_ID_NAMES = re.compile(r"(image|img|file|photo)_?(id|name)?|id(_code)?|name")
_MOST_FOLDERS = 64


class FileColumn(NamedTuple):
    base: Path
    implied: tuple[str, ...]  # suffixes to try, for names that have none
    has_images: bool = False

    def find(self, cell: object) -> str | None:
        """The file's path from `base`, with forward slashes."""
        if isinstance(cell, str) and (name := cell.strip()):
            for spelling in _spellings(name):
                for suffix in self.implied or ("",):
                    if os.path.isfile(os.path.join(self.base, spelling + suffix)):
                        return (spelling + suffix).removeprefix("./")
        return None


def _spellings(name: str) -> Sequence[str]:
    if name.isascii() and "\\" not in name:
        return [name]
    forward = name.replace("\\", "/")
    return [forward, name, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))]


def find_file_columns(
    manifest: Path, samples: dict[str, list[Any]], root: Path | None
) -> dict[str, FileColumn]:
    """`samples` has some cells of each column that may be one."""
    texts = {n: [c for c in cells if isinstance(c, str) and c] for n, cells in samples.items()}
    found = {}
    for name, cells in texts.items():
        if 2 * sum(map(_may_be_a_path, cells)) > len(cells) or name in ("image", "file", "path"):
            if column := _locate(manifest, name, cells, root, ()):
                found[name] = column
            elif cells and 2 * sum(map(_is_local_media, cells)) > len(cells):
                raise StoreError(
                    f"the column {name!r} of {manifest} names files, such as {cells[0]}, that are "
                    f"not in {root or manifest.parent}. Pass --root with the folder that they "
                    f"count from, or --text {name} to keep just the names."
                )
    for name, cells in texts.items():
        lacks_images = not any(column.has_images for column in found.values())
        if lacks_images and name not in found and _ID_NAMES.fullmatch(name.lower()):
            column = _locate(manifest, name, cells, root, _IMPLIED_SUFFIXES)
            found |= {name: column} if column else {}
    return found


def _may_be_a_path(cell: str) -> bool:
    has_suffix = re.fullmatch(r"[a-z][a-z0-9]{0,5}|3gp|7z", suffix_of(cell.strip()))
    return bool(has_suffix or "/" in cell or "\\" in cell) and len(cell) < 4096


def _is_local_media(cell: str) -> bool:
    return names_media(cell) and "://" not in cell


def _locate(
    manifest: Path, name: str, cells: list[str], root: Path | None, implied: tuple[str, ...]
) -> FileColumn | None:
    """From the root; or else from the one folder in it, or above it, that has the files."""
    home = root or manifest.parent
    found = _try(home, cells, implied)
    if found is None:
        bases = [home / folder for folder in folders_in(home)[:_MOST_FOLDERS]]
        tried = [_try(base, cells, implied) for base in (*bases, home.absolute().parent)]
        fits = [column for column in tried if column]
        word = re.split(r"[\W_]", name.lower())[0]
        for hint in word, manifest.stem.lower():  # masks/ for the column mask, train/ for train.csv
            fits = [column for column in fits if column.base.name.lower().startswith(hint)] or fits
        if len(fits) > 1:
            raise StoreError(
                f"the files in the column {name!r} of {manifest} may be those in any of "
                f"{some([str(column.base) for column in fits])}. Choose one with --root."
            )
        found = fits[0] if fits else None
    return found


def _try(base: Path, cells: list[str], implied: tuple[str, ...]) -> FileColumn | None:
    column = FileColumn(base, implied)
    paths = [os.path.join(base, name) for name in map(column.find, cells) if name]
    if not paths or (2 * len(paths) < len(cells) and not any(map(names_media, paths))):
        return None
    return column._replace(has_images=2 * sum(map(is_image, paths)) > len(paths))
