"""This module turns a job into parts, in the trainer, without making a copy of the dataset.

Arrays are hashed and sent from where they lie. The rest of the pickle is written to a temporary
file if it is large. loading.py puts the parts together again.
"""

import bisect
import os
import pickle
import secrets
import sys
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from zmqloader._base.errors import PoolError
from zmqloader._ship.job_pickler import dump_job
from zmqloader._ship.loading import Program, TrainerSetup
from zmqloader._ship.modules.user_code import gather_user_code, is_library
from zmqloader._ship.parts import PIECE_SIZE, Outline, Part, new_hash
from zmqloader._ship.reducers.memory import followed
from zmqloader._ship.run_identity import process_identity, process_start, run_identity

_SMALLEST_APART = 256  # A smaller array is copied into the pickle.
_SMALLEST_ALONE = 1 << 20  # A smaller array shares its part with others.
_ALIGNMENT = 64
_MOST_COPIED = (
    8 << 20
)  # Up to this many bytes of arrays, and as many of pickle, are kept in memory.


class PickledJob:
    """A job as it was when this object was made, ready to be sent any number of times.

    If `borrows_arrays` is true, the arrays are still the user's own. Should the user change one in
    place, its part no longer matches its key, and a pool that is sent the part declines the job.
    """

    def __init__(self, job: Any, for_pools: bool, enters_folder: bool = False) -> None:
        """Pickle a job. A spawned worker is sent no source, because it can import the same files.

        With `enters_folder`, a pool runs the job in this process's working folder if it can.
        """
        self._readers: dict[bytes, Callable[[int, int], bytes]] = {}
        self._digests: Counter[bytes] = Counter()
        spool, arrays = _Spool(), _Arrays()
        self._dumped = dump_job(job, spool, arrays.add, for_pools)
        self.shared = self._dumped.shared
        self.borrows_arrays = sum(group.size for group in arrays.groups) > _MOST_COPIED
        users = process_identity() if self._dumped.relies_on_imports else run_identity()
        # Random bytes make the job differ from every other, so that it is loaded anew.
        unique = secrets.token_bytes(16) if self._dumped.runs_users_code else b""
        self.outline = Outline(
            self._add_bytes(pickle.dumps(_program(enters_folder, users) if for_pools else None)),
            self._add_bytes(pickle.dumps((arrays.places, unique))),
            tuple(self._add_block(spool, start) for start in range(0, spool.size, PIECE_SIZE)),
            tuple(map(self._add_arrays, arrays.groups)),
        )

    def __contains__(self, key: bytes) -> bool:
        return key in self._readers

    def read(self, key: bytes, offset: int, size: int) -> bytes:
        return self._readers[key](offset, size)

    def read_parts(self) -> Mapping[bytes, bytes]:
        return {key: self.read(key, 0, size) for key, size in self.outline.parts}

    def setup_for_epoch(self) -> bytes:
        """Return a pickled TrainerSetup, with the shared values as they are now."""
        imports, settings, shared, is_own, _ = self._dumped
        return pickle.dumps(
            TrainerSetup(os.getcwd(), process_start(), imports, settings, shared.read(), is_own)
        )

    def _add(self, digest: bytes, size: int, read: Callable[[int, int], bytes]) -> Part:
        key = digest + b"%d" % self._digests[digest]
        self._digests[digest] += 1
        self._readers[key] = read
        return Part(key, size)

    def _add_bytes(self, data: bytes) -> Part:
        return self._add(new_hash(data).digest(), len(data), lambda at, size: data[at : at + size])

    def _add_block(self, spool: "_Spool", start: int) -> Part:
        data = spool.read(start, 0, PIECE_SIZE)
        return self._add(new_hash(data).digest(), len(data), partial(spool.read, start))

    def _add_arrays(self, group: "_ArrayGroup") -> Part:
        if self.borrows_arrays:
            return self._add(group.digest(), group.size, group.read)
        return self._add_bytes(group.read(0, group.size))


def _program(enters_folder: bool, users: str) -> Program:
    folders = map(os.path.abspath, sys.path)
    own = [folder for folder in folders if not is_library(None, os.path.join(folder, "_.py"))]
    return Program(gather_user_code(), own, os.getcwd() if enters_folder else None, users)


class _Spool:
    """The file that a job's pickle is written to. It is in memory for as long as it is small."""

    def __init__(self) -> None:
        self.size = 0
        try:
            folder, most = tempfile.gettempdir(), _MOST_COPIED
        except FileNotFoundError:  # No folder can be written to, so the pickle stays in memory.
            folder, most = None, 0
        self._file = tempfile.SpooledTemporaryFile(most, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        try:
            # The file would take all of one long write into memory before it moved to the disk.
            for start in range(0, len(view), PIECE_SIZE):
                self.size += self._file.write(view[start : start + PIECE_SIZE])
            self._file.flush()
        except OSError as error:
            raise PoolError(
                f"cannot write the dataset's pickle to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder that has room for it."
            ) from None

    def read(self, start: int, offset: int, size: int) -> bytes:
        self._file.seek(start + offset)
        return self._file.read(size)


class _ArrayGroup:
    """The memory of the arrays that make up one part, with zeros between them for alignment."""

    def __init__(self) -> None:
        self.size = 0
        self._views: list[Any] = []  # memoryviews, or what `followed` gives for them
        self._offsets = array("q")

    def add(self, view: memoryview) -> int:
        """Append an array, and return its offset in the part."""
        padding = memoryview(bytes(-self.size % _ALIGNMENT))
        for piece in (padding, view) if padding else (view,):
            self._views.append(followed(piece))
            self._offsets.append(self.size)
            self.size += len(piece)
        return self._offsets[-1]

    def digest(self) -> bytes:
        digest = new_hash()
        for view in self._views:
            digest.update(view[:])
        return digest.digest()

    def read(self, offset: int, size: int) -> bytes:
        first = bisect.bisect_right(self._offsets, offset) - 1
        end = bisect.bisect_left(self._offsets, offset + size)
        return b"".join(
            view[max(0, offset - start) : offset + size - start]
            for view, start in zip(self._views[first:end], self._offsets[first:end], strict=True)
        )


class _Arrays:
    """Collects the arrays that pickle offers, and sorts them into parts."""

    def __init__(self) -> None:
        self.groups: list[_ArrayGroup] = []
        self.places = array("q")  # as in Outline.places
        self._open_group: int | None = None  # the one that takes the next small array

    def add(self, buffer: pickle.PickleBuffer) -> bool:
        """Take an array's memory, or return True to have pickle copy it."""
        view = buffer.raw()
        if len(view) < _SMALLEST_APART:
            return True
        is_small, number = len(view) < _SMALLEST_ALONE, self._open_group
        if not is_small or number is None or self.groups[number].size >= PIECE_SIZE:
            number = len(self.groups)
            self.groups.append(_ArrayGroup())
        if is_small:
            self._open_group = number
        self.places.extend((number, self.groups[number].add(view), len(view)))
        return False
