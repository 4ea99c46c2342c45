"""Opens npz and npy files, and packs them as one sample each."""

import errno
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.arrays import Member, check_members
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.source import BadFile, Choices, Keys, choose

SUFFIXES = "npz", "npy"
_FAULTS = (
    OSError, EOFError, ValueError, KeyError, SyntaxError, TypeError, RuntimeError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def is_arrays(name: str) -> bool:
    return suffix_of(name) in SUFFIXES


@contextmanager
def open_members(
    file: str | IO[bytes], keys: Keys | None, lone_key: str = "data"
) -> Iterator[dict[str, Member]]:
    """The chosen arrays by field name. Any fault of the file, within the block too, is BadFile."""
    try:
        with ExitStack() as opened:
            if isinstance(file, str):
                if os.path.exists(file) and not os.path.isfile(file):
                    raise BadFile("not an ordinary file")
                file = opened.enter_context(open(file, "rb"))
            is_lone = file.read(6) == b"\x93NUMPY"
            file.seek(0)
            if is_lone:
                yield choose({lone_key: Member.open(lone_key, file)}, keys, "array")
                return
            archive = opened.enter_context(zipfile.ZipFile(file))
            present = {name[:-4]: name for name in archive.namelist() if name.endswith(".npy")}
            if not present:
                raise BadFile("it holds no arrays")
            yield {
                field: Member.open(name[:-4], opened.enter_context(archive.open(name)))
                for field, name in choose(present, keys, "array").items()
            }
    except _FAULTS as error:
        if isinstance(error, StoreError) or getattr(error, "errno", None) == errno.ENOSPC:
            raise
        raise BadFile(f"not a readable npz or npy file ({error})") from None


def load_arrays(file: str | IO[bytes], keys: Keys | None, choices: Choices) -> dict[str, Any]:
    with open_members(file, keys) as members:
        check_members(list(members.values()), choices.allow_pickle, axis=0)
        return {field: member.read() for field, member in members.items()}


def load_array(file: str | IO[bytes], choices: Choices) -> Any:
    """The only array, or a dict of several."""
    arrays = load_arrays(file, None, choices)
    return arrays.popitem()[1] if len(arrays) == 1 else arrays
