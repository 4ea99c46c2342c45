"""One npz file whose arrays share a leading sample axis. It is streamed, never loaded whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zmqloader._errors import StoreError
from zmqloader._pack.npz_members import Keys, Member, open_members
from zmqloader._pack.source import BadFile, Entry, Source


def npz_rows(path: Path, keys: Keys | None) -> Source:
    with _members(path, keys) as members:
        count = _shared_length(path, list(members.values()))
    return Source("the rows of one npz file", count, _entries(path, keys), threaded=False)


@contextmanager
def _members(path: Path, keys: Keys | None) -> Iterator[dict[str, Member]]:
    """This file is the whole source, so there is no skipping it."""
    try:
        with open_members(path, keys) as members:
            yield members
    except BadFile as error:
        raise StoreError(f"cannot pack {path}: {error}") from None


def _shared_length(path: Path, members: list[Member]) -> int:
    lengths = {member.shape[:1] for member in members}
    if len(lengths) == 1 and () not in lengths:
        return members[0].shape[0]
    listing = "".join(f"  {m.key}: {m.dtype} {list(m.shape)}\n" for m in members)
    longest = max(lengths)
    example = ",".join(m.key for m in members if m.shape[:1] == longest)
    raise StoreError(
        f"the arrays in {path} do not share a leading sample axis:\n{listing}"
        f"Choose arrays of one length with --keys, such as --keys {example}"
    )


def _entries(path: Path, keys: Keys | None) -> Iterator[Entry]:
    with _members(path, keys) as members:
        for index, row in enumerate(zip(*(m.rows() for m in members.values()), strict=True)):
            yield Entry(f"{path.name}[{index}]", dict(zip(members, row, strict=True)).copy)
