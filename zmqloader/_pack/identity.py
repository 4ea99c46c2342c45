"""This module tells whether two packs have the same input.

There are two questions. Slices that are packed on different machines must come from the same input,
wherever it lies, which `input_id` answers. A pack may go on from an earlier one only if none of its
files has been touched since, which `resume_key` answers.
"""

import dataclasses
import hashlib
import itertools
import os
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np
import PIL
from PIL import features

from zmqloader._base.version import __version__
from zmqloader._pack.files.access import file_on_disk
from zmqloader._pack.job import PackJob
from zmqloader._pack.source import PackSource

Glimpse: TypeAlias = tuple[int, str] | None  # a file's size and a hash, or None if it is unreadable

_FILES_SAMPLED = 64
_BLOCKS_SAMPLED = 256  # over all those files
_BLOCK_BYTES = 4096
_STATS_AT_ONCE = 256  # for each thread


class Stamp(NamedTuple):
    """A Stamp has a hash that changes when any of some files does, and the number not found."""

    hash: str
    missing: int


def digest(items: Iterable[object]) -> str:
    """Return a hash of the items' reprs."""
    hashed = hashlib.sha256()
    for item in items:
        hashed.update(f"{item!a}\n".encode())
    return hashed.hexdigest()[:32]


def input_id(job: PackJob, glimpses: dict[str, Glimpse]) -> str:
    """Return a hash of the input that is the same for any copy of it.

    Every slice computes it, so it must cost little. It covers the names of all the files, and the
    sizes and some of the bytes of the few that `glimpse_files` has chosen.
    """
    return digest(itertools.chain(_settings(job), job.source.files_used or (), glimpses.values()))


def resume_key(job: PackJob, span: range, stamp: Stamp) -> str:
    """Return a hash of all that decides what a pack of these positions writes and reports."""
    others = os.path.abspath(job.src), job.skip_bad, job.compress, span, stamp
    return digest([*_settings(job), *others, *_libraries(job)])


def _settings(job: PackJob) -> list[object]:
    """Return what decides the samples, apart from the files. It has no path in it."""
    source, options = job.source, dataclasses.replace(job.options, root=None, layout=job.layout)
    return [__version__, options, source.length, list(source.classes), source.schema]


def _libraries(job: PackJob) -> list[object]:
    """Return the versions of the code that decides a store's bytes, or which files are bad."""
    found = [np.__version__, PIL.__version__, *map(features.version, ("libjpeg_turbo", "zlib"))]
    if program := job.recoder().jpegtran:
        done = subprocess.run([program, "-version"], input=b"", capture_output=True)
        return [*found, done.stderr]
    return [*found]


def glimpse_files(source: PackSource) -> dict[str, Glimpse]:
    """Look at a few files from all over the input, and return what was seen by path."""
    spread = range(0, source.length, max(1, -(-source.length // _FILES_SAMPLED)))
    paths = list(source.paths(spread))
    return glimpse(paths[:: 1 + len(paths) // (2 * _FILES_SAMPLED)])


def glimpse(paths: list[str]) -> dict[str, Glimpse]:
    paths = list(dict.fromkeys(paths))
    return {path: _glimpse(path, _BLOCKS_SAMPLED // len(paths)) for path in paths}


def _glimpse(path: str, most_blocks: int) -> Glimpse:
    with suppress(OSError):
        if os.path.isfile(path := file_on_disk(path)):
            with open(path, "rb", buffering=0) as file:
                size, hashed = os.fstat(file.fileno()).st_size, hashlib.sha256()
                blocks = min(most_blocks, 2 + size // _BLOCK_BYTES)
                for block in range(blocks):
                    file.seek(max(0, size - _BLOCK_BYTES) * block // (blocks - 1))
                    hashed.update(file.read(_BLOCK_BYTES))
                return size, hashed.hexdigest()
    return None


def stamp_files(source: PackSource, span: range, threads: int) -> Stamp:
    """Return the stamp of the names, sizes and times of the files of these samples.

    It reads no file. It uses threads, because each question to a network file system takes long.
    """
    paths, stamp = iter(source.paths(span)), Stamp("", 0)
    groups = iter(lambda: list(itertools.islice(paths, _STATS_AT_ONCE)), [])
    with ThreadPoolExecutor(threads) as pool:
        while turn := list(itertools.islice(groups, threads)):
            for group in pool.map(_stamp, turn):
                stamp = Stamp(digest([stamp.hash, group.hash]), stamp.missing + group.missing)
    return stamp


def _stamp(paths: list[str]) -> Stamp:
    found: list[object] = []
    missing = 0
    for path in paths:
        try:
            status = os.stat(file_on_disk(path))
        except OSError as error:
            found.append((path, error.errno))
            missing += 1
        else:
            # The time of change shows a file that was replaced by one with the same size and date.
            found.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return Stamp(digest(found), missing)
