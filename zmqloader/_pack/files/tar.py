"""This module opens a tar file so that its files can be read in any order, and detects damage."""

import bz2
import errno
import gzip
import lzma
import re
import shutil
import tarfile
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from zmqloader._pack.source import BadFile, refuse_if_large

_ENDINGS = ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_READ_ERRORS = OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError
_NAMES_SAMPLED = 400


def is_tar(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def is_shard(path: Path) -> bool:
    """Return False for a tar file that is an archive of a dataset, and not a shard of samples.

    In a shard, the files of a sample share their names up to the first dot, or else all the files
    are alike. A damaged file counts as a shard, which is reported when it is read.
    """
    keys: Counter[str] = Counter()
    numbered: Counter[str] = Counter()
    kinds = set()
    with suppress(*_READ_ERRORS), tarfile.open(path, encoding="utf-8") as archive:
        for count, member in enumerate(iter(archive.next, None)):
            archive.members.clear()  # type: ignore[attr-defined]
            folder, _, file = member.name.removeprefix("./").rpartition("/")
            stem, _, suffix = file.partition(".")
            if stem and not member.isdir() and not re.search("(^|/)(__|[.])", f"{folder}/{stem}"):
                keys[f"{folder}/{stem}"] += 1
                numbered[f"{folder}/{stem}"] += bool(re.match(r"\d+\.", suffix))
                kinds.add((folder, suffix.lower() in ("csv", "tsv", "jsonl")))
            if count == _NAMES_SAMPLED and len(keys) < 0.6 * keys.total():
                break
    is_grouped = sum(count > 1 for count in keys.values()) > len(keys) / 10
    return max(numbered.values(), default=0) <= 1 and (is_grouped or len(kinds) <= 1)


class Shard:
    """A Shard is an uncompressed tar file with an index of where each of its files lies."""

    def __init__(self, file: IO[bytes]) -> None:
        self.names: list[str] = []
        self.folders: list[str] = []
        self._file = file
        self.places: list[tuple[int, int] | None] = []
        by_name: dict[str, tuple[int, int] | None] = {}
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            # The offset is 0 if there are no files. On Python 3.10, `next` would then fail.
            while archive.offset and (member := archive.next()):
                archive.members.clear()  # type: ignore[attr-defined]
                if member.isdir():
                    self.folders.append(member.name)
                else:
                    plain = member.isreg() and not member.issparse()
                    place = (member.offset_data, member.size) if plain else None
                    by_name[member.name] = by_name.get(member.linkname) if member.islnk() else place
                    self.names.append(member.name)
                    self.places.append(by_name[member.name])
            file.seek(archive.offset)
        # tarfile takes a damaged or missing header for the end. A real end is a block of zeros.
        ending = file.read(1 << 20)
        if not ending or any(ending):
            raise tarfile.ReadError(f"it is cut short or damaged after {len(self.names):,} files")

    def read(self, positions: list[int]) -> list[bytes]:
        """Return the contents of the files at these positions in `names`."""
        places = [place for position in positions if (place := self.places[position])]
        if len(places) < len(positions):
            raise BadFile(
                "one of its files is a symbolic link, or sparse. Make the shard with tar -h."
            )
        refuse_if_large(sum(size for _, size in places))
        return [self.read_at(*place) for place in places]

    def read_at(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)


@contextmanager
def open_shard(open_file: Callable[[], IO[bytes]], scratch: Path | None) -> Iterator[Shard]:
    """Yield the shard. A compressed one is first unpacked into `scratch`, to allow seeking."""
    with ExitStack() as opened:
        try:
            file = opened.enter_context(open_file())
            start = file.read(8)
            file.seek(0)
            # The fourth byte of a bzip2 file is its block size, which may be any digit.
            start = b"BZh9" + start[4:] if start.startswith(b"BZh") else start
            for signature, decompress in _DECOMPRESSORS.items():
                if start.startswith(signature):
                    compressed, file = (
                        file,
                        opened.enter_context(tempfile.TemporaryFile(dir=scratch)),
                    )
                    shutil.copyfileobj(opened.enter_context(decompress(compressed)), file)
                    file.seek(0)
            shard = Shard(file)
        except _READ_ERRORS as error:
            if getattr(error, "errno", None) == errno.ENOSPC:  # the disk is full; the shard is fine
                raise
            raise BadFile(f"not a readable tar file ({error})") from None
        yield shard
