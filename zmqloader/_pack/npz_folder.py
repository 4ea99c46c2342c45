"""A folder with one npz file per sample."""

from functools import partial
from pathlib import Path
from typing import Any

from zmqloader._pack.npz_members import Keys, open_members
from zmqloader._pack.source import Entry, Source


def is_npz(name: str) -> bool:
    return name.lower().endswith(".npz")


def npz_folder(root: Path, files: list[str], keys: Keys | None) -> Source:
    names = [name for name in files if is_npz(name)]
    return Source(
        layout="one npz file per sample",
        count=len(names),
        entries=(Entry(name, partial(_load, root, name, keys)) for name in names),
        ignored=[name for name in files if not is_npz(name)],
    )


def _load(root: Path, name: str, keys: Keys | None) -> dict[str, Any]:
    with open_members(root / name, keys) as members:
        return {field: member.read() for field, member in members.items()}
