"""Lists a folder's files in an order that is the same on every machine."""

import os
from pathlib import Path

from zmqloader._errors import StoreError

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def list_files(root: Path) -> list[str]:
    """The visible files under `root`, relative to it, by folder and then by name."""
    found: list[str] = []
    _walk(str(root), "", frozenset(), found)
    return found


def _walk(folder: str, prefix: str, ancestors: frozenset[str], found: list[str]) -> None:
    real = os.path.realpath(folder)
    if real in ancestors:  # a symlink loop
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted((e for e in listing if not is_hidden(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise StoreError(f"cannot list {folder}: {error.strerror}") from None
    folders = []
    for entry in entries:
        if os.path.isdir(entry):
            folders.append(entry)
        else:
            found.append(prefix + entry.name)
    for entry in folders:
        _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real}, found)
