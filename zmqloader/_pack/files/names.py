"""Class names, and their labels."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.text import read_lines
from zmqloader._pack.files.tree import is_hidden
from zmqloader._pack.source import some
from zmqloader._store.reader import DATA_FILE, Database


def read_classes(path: Path) -> list[str]:
    """From a store, a folder of class folders, or a file with a name on each line."""
    if (path / DATA_FILE).exists():
        classes = Database(str(path)).manifest.classes
    else:
        classes = folders_in(path) if path.is_dir() else read_lines(path)
    if not classes:
        raise StoreError(f"{path} has no classes to reuse")
    return classes


def folders_in(path: Path) -> list[str]:
    return sorted(
        name for name in os.listdir(path) if not is_hidden(name) and (path / name).is_dir()
    )


def canonical(name: str) -> str:
    """macOS spells an accented letter as two characters."""
    return unicodedata.normalize("NFC", name)


def label_map(found: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    labels = {canonical(name): label for label, name in enumerate(classes)}
    labels |= {name: label for label, name in enumerate(classes)}
    unknown = sorted(name for name in found if canonical(name) not in labels)
    if unknown:
        raise StoreError(
            f"--classes lacks {len(unknown)} of the classes here: {some(unknown, 10)}. "
            "Give it a file with a name on each line, and the new ones at the end."
        )
    counts = Counter(classes)
    if repeated := sorted(name for name in found if counts[name] > 1):
        raise StoreError(f"--classes names {some(repeated)} more than once")
    return {name: labels.get(name, labels[canonical(name)]) for name in found}
