"""Arrays that share a leading sample axis. They are streamed, never loaded whole."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePath

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.arrays import Member, check_members, load_arrays, open_members
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.source import BadFile, PackOptions, PackSource, PendingSample, choose, some


def array_files(root: Path, names: list[str], choices: PackOptions) -> PackSource:
    def entries(_scratch: object) -> Iterator[PendingSample]:
        for name in names:
            yield PendingSample(
                name, partial(load_arrays, os.path.join(root, name), choices.keys, choices)
            )

    return PackSource("one npz or npy file per sample", len(names), entries)


def array_rows(root: Path, names: list[str], choices: PackOptions) -> PackSource:
    """A few npy files with names of their own are fields. Other files follow one another."""
    groups = [names] if are_fields(names) else [[name] for name in names]
    count = 0
    for group in groups:
        with _members(root, group, choices, len(groups) == 1) as members:
            count += _shared_length(root, group, list(members.values()))
            check_members(list(members.values()), choices.allow_pickle, axis=1)

    def entries(scratch: Path) -> Iterator[PendingSample]:
        for group in groups:
            with _members(root, group, choices, len(groups) == 1) as members:
                name = group[0] if len(group) == 1 else f"{next(iter(members.values())).key}.npy"
                rows = zip(*(member.rows(scratch) for member in members.values()), strict=True)
                for index, row in enumerate(rows):
                    yield PendingSample(
                        f"{name}[{index}]", dict(zip(members, row, strict=True)).copy
                    )

    return PackSource(f"the rows of {some(names)}", count, entries, threaded=False)


def are_fields(names: list[str]) -> bool:
    """As x.npy and y.npy are, and the files of a numbered series are not."""
    series = {"".join(c for c in name if not c.isdigit()) for name in names}
    flat = all(suffix_of(name) == "npy" and "/" not in name for name in names)
    return flat and len(series) == len(names) <= 32


@contextmanager
def _members(
    root: Path, group: list[str], choices: PackOptions, alone: bool
) -> Iterator[dict[str, Member]]:
    """These files are the whole source, so there is no skipping one."""
    name = group[0]
    try:
        with ExitStack() as opened:
            if len(group) == 1:
                key = PurePath(name).stem if alone else "data"
                yield opened.enter_context(open_members(str(root / name), choices.keys, key))
                return
            members = {}
            chosen = choose({PurePath(n).stem: n for n in group}, choices.keys, "array")
            for field, name in chosen.items():
                file = opened.enter_context(
                    open_members(str(root / name), None, PurePath(name).stem)
                )
                members[field] = next(iter(file.values()))
            name = ""
            yield members
    except BadFile as error:
        raise StoreError(f"cannot pack {root / name}: {error}") from None


def _shared_length(root: Path, group: list[str], members: list[Member]) -> int:
    lengths = {member.shape[:1] for member in members}
    if len(lengths) == 1 and () not in lengths:
        return members[0].shape[0]
    listing = "".join(f"  {m.key}: {m.dtype} {list(m.shape)}\n" for m in members)
    example = ",".join(m.key for m in members if m.shape[:1] == max(lengths))
    raise StoreError(
        f"the arrays in {root / group[0] if len(group) == 1 else root} do not share a leading "
        f"sample axis:\n{listing}Choose arrays of one length with --keys, such as --keys {example}"
        "\nIf each file is one sample, pass --layout array-files."
    )
