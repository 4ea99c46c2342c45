"""Finds the arrays in an npz file and reads them without pickle."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from zmqloader._pack.source import BadFile

Keys = Mapping[str, str]  # field name -> key in the npz


@dataclass(frozen=True)
class Member:
    """One array, whose header has been read and whose data comes next in `stream`."""

    key: str
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    stream: IO[bytes]

    def read(self) -> NDArray[Any]:
        return self._take(self.shape)

    def rows(self) -> Iterator[Any]:
        if self.fortran_order:  # a row is scattered over the whole array
            yield from self.read()
            return
        for _ in range(self.shape[0]):
            yield self._take((1, *self.shape[1:]))[0]

    def _take(self, shape: tuple[int, ...]) -> NDArray[Any]:
        size = math.prod(shape) * self.dtype.itemsize
        data = self.stream.read(size)
        if len(data) < size:
            raise BadFile(f"the array {self.key!r} is cut short")
        return np.ndarray(shape, self.dtype, data, order="F" if self.fortran_order else "C")


@contextmanager
def open_members(path: Path, keys: Keys | None) -> Iterator[dict[str, Member]]:
    """The chosen arrays by field name. Any fault of the file, within the block too, is BadFile."""
    try:
        with zipfile.ZipFile(path) as archive:
            present = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
            if not present:
                raise BadFile("it holds no arrays")
            chosen = keys or {key: key for key in present}
            for key in chosen.values():
                if key not in present:
                    raise BadFile(f"it has no array {key!r}; it has {', '.join(present)}")
            yield {field: _open_member(archive, key) for field, key in chosen.items()}
    except (
        OSError,
        EOFError,
        ValueError,
        NotImplementedError,
        zipfile.BadZipFile,
        zlib.error,
    ) as e:
        raise BadFile(f"not a readable npz file ({e})") from None


def _open_member(archive: zipfile.ZipFile, key: str) -> Member:
    stream = archive.open(f"{key}.npy")
    version = npy.read_magic(stream)
    if version == (1, 0):
        shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
    elif version == (2, 0):
        shape, fortran_order, dtype = npy.read_array_header_2_0(stream)
    else:
        raise BadFile(f"the array {key!r} is in npy format {version[0]}, which is not supported")
    if dtype.hasobject:
        raise BadFile(
            f"the array {key!r} holds pickled Python objects, which a store cannot hold. "
            "Save it as a plain array, or leave it out with --keys."
        )
    return Member(key, shape, fortran_order, dtype, stream)
