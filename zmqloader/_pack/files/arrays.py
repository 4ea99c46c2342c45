"""This module opens npz and npy files, and reads their arrays.

It reads the npy format from a stream, so that an array can be checked from its header, and then
read either whole as part of one sample, or a row at a time.
"""

import ast
import errno
import io
import math
import os
import pickle
import shutil
import struct
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import open_file, read_start
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.source import BadFile, Keys, PackOptions, refuse_if_large, select_keys
from zmqloader._store.values import DEEPEST_NESTING

_LONGEST_HEADER = 1 << 20
_BLOCK_BYTES = 1 << 20
_LARGEST_HELD = 32 << 20  # the most bytes of a Fortran-order array to hold in memory
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields that follow it
SUFFIXES = "npz", "npy"
_READ_ERRORS = (
    OSError, EOFError, ValueError, KeyError, SyntaxError, TypeError, RuntimeError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip
# A header is a Python literal. Python 3.11.0 to 3.11.7 fail if two threads parse at the same time.
_parsing = threading.Lock()


@dataclass(frozen=True)
class ArrayReader:
    """An ArrayReader reads one array. The header has been read, so `stream` is at the data."""

    key: str
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    stream: IO[bytes]
    # Unless it is compressed, the stream's bytes can also be read from this file, at this offset.
    file: IO[bytes] | None = None
    offset: int = 0

    @classmethod
    def open(cls, key: str, stream: IO[bytes]) -> "ArrayReader":
        version = npy.read_magic(stream)
        prefix = stream.read(2 if version == (1, 0) else 4)
        size = int.from_bytes(prefix, "little")
        if version not in ((1, 0), (2, 0), (3, 0)) or size > _LONGEST_HEADER:
            raise BadFile(f"the array {key!r} has an unknown version of the npy format")
        text = stream.read(size)
        with _parsing:
            if version == (1, 0):
                return cls(key, *npy.read_array_header_1_0(io.BytesIO(prefix + text)), stream)
            header = ast.literal_eval(text.decode("latin1" if version[0] == 2 else "utf8"))
        dtype = npy.descr_to_dtype(header["descr"])
        return cls(key, header["shape"], header["fortran_order"], dtype, stream)

    def size(self, axis: int = 0) -> int:
        """Return the bytes in the whole array, or with `axis=1` in one row."""
        return math.prod(self.shape[axis:]) * self.dtype.itemsize

    def read(self) -> Any:
        return (
            _without_object_arrays(self._unpickle())
            if self.dtype.hasobject
            else self._read_next(self.stream, self.shape)
        )

    def rows(self, span: range, scratch: Path) -> Iterator[Any]:
        """Yield these rows, a block at a time. `scratch` is a folder for temporary files."""
        step = max(1, _BLOCK_BYTES // max(1, self.size(1)))
        # An npz file's checksum covers a whole array, so whoever takes the last row reads it all.
        checks_all = self.stream is not self.file and span.stop == self.shape[0]
        file = None if checks_all else self.file
        start = self.offset + self.stream.tell()
        if self.dtype.hasobject:
            yield from map(_without_object_arrays, self._unpickle()[span.start : span.stop])
        elif not self.fortran_order:
            for row in () if file else range(0, span.start, step):
                self._read_rows(self.stream, min(step, span.start - row))
            for row in span[::step]:
                if file:
                    file.seek(start + row * self.size(1))
                yield from self._read_rows(file or self.stream, min(step, span.stop - row))
        elif self.size() <= _LARGEST_HELD:
            yield from self.read()[span.start : span.stop]
        elif file and isinstance(getattr(file, "raw", None), io.FileIO):
            yield from self._scattered_rows(file, start, span)
        else:
            with tempfile.TemporaryFile(dir=scratch) as copy:
                shutil.copyfileobj(self.stream, copy)
                copy.flush()
                yield from self._scattered_rows(copy, 0, span)

    def _scattered_rows(self, file: IO[bytes], start: int, span: range) -> Iterator[Any]:
        """Yield rows in Fortran order, each of which is spread over the whole array on disk."""
        if os.fstat(file.fileno()).st_size - start < self.size():
            raise BadFile(f"the array {self.key!r} is cut short")
        whole = np.memmap(file, self.dtype, "r", start, self.shape, "F")
        step = max(1, _LARGEST_HELD // self.size(1))
        for row in span[::step]:
            yield from np.array(whole[row : min(row + step, span.stop)], order="C")

    def _read_rows(self, stream: IO[bytes], count: int) -> Any:
        return self._read_next(stream, (count, *self.shape[1:]))

    def _read_next(self, stream: IO[bytes], shape: tuple[int, ...]) -> Any:
        size = math.prod(shape) * self.dtype.itemsize
        data = stream.read(size)
        if len(data) < size:
            raise BadFile(f"the array {self.key!r} is cut short")
        return np.ndarray(shape, self.dtype, data, order="F" if self.fortran_order else "C")

    def _unpickle(self) -> Any:
        try:
            return pickle.load(self.stream, encoding="latin1")  # also reads Python 2's pickles
        except Exception as error:
            raise BadFile(f"the array {self.key!r} cannot be unpickled ({error!r})") from None


def check_arrays(readers: list[ArrayReader], allow_pickle: bool, axis: int) -> None:
    """Refuse pickled or oversized arrays before any data is read.

    `axis` is 0 if the whole arrays make one sample, and 1 if each row does.
    """
    pickled = [repr(reader.key) for reader in readers if reader.dtype.hasobject]
    if pickled and not allow_pickle:
        raise BadFile(
            f"pickled Python objects are in the array(s) {', '.join(pickled)}, and reading them "
            "can run any code. If you trust the file, pass --allow-pickle. Or leave them out with "
            "--keys."
        )
    refuse_if_large(sum(reader.size(axis) for reader in readers), "a row" if axis else "it")


def _without_object_arrays(value: Any, depth: int = 0) -> Any:
    """Turn each array of objects into an ordinary one if no value changes, or else a list."""
    if depth > DEEPEST_NESTING:
        return value  # the store's encoder will refuse it
    if isinstance(value, dict):
        return {key: _without_object_arrays(item, depth + 1) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
        if not isinstance(value, list):
            return _without_object_arrays(value, depth + 1)
    if type(value) is not list:
        return value
    items = [_without_object_arrays(item, depth + 1) for item in value]
    kinds = {
        (type(x), getattr(x, "shape", ()), getattr(x, "dtype", np.dtype(bool)).char) for x in items
    }
    if len(kinds) == 1 and isinstance(items[0], np.ndarray | np.generic | bool | int | float | str):
        array = np.array(items)
        if type(items[0]) in (int, str):  # numpy makes floats of huge integers, and strips NULs
            return array if array.dtype.kind in "iuU" and array.tolist() == items else items
        return items if array.dtype.hasobject else array
    return items


def is_arrays(name: str) -> bool:
    """Return True if the name is that of an npz or npy file."""
    return suffix_of(name) in SUFFIXES


def is_array_file(path: Path) -> bool:
    """Return True if the file has the name of an npz or npy file, or starts like an npy file."""
    return is_arrays(path.name) or read_start(path, 6) == b"\x93NUMPY"


@contextmanager
def open_arrays(
    file: str | IO[bytes], keys: Keys | None, lone_key: str = "data"
) -> Iterator[dict[str, ArrayReader]]:
    """Yield the arrays that `keys` chooses, by field name. An npy file's is called `lone_key`.

    Any error in reading the file becomes `BadFile`, even one inside the `with` block.
    """
    try:
        with ExitStack() as opened:
            if isinstance(file, str):
                file = opened.enter_context(open_file(file))
            is_lone = file.read(6) == b"\x93NUMPY"
            file.seek(0)
            if is_lone:
                reader = replace(ArrayReader.open(lone_key, file), file=file)
                yield select_keys({lone_key: reader}, keys, "array")
                return
            archive = opened.enter_context(zipfile.ZipFile(file))
            present = {name[:-4]: name for name in archive.namelist() if name.endswith(".npy")}
            if not present:
                raise BadFile("it holds no arrays")
            yield {
                field: _open_member(file, archive, name, opened)
                for field, name in select_keys(present, keys, "array").items()
            }
    except _READ_ERRORS as error:
        if isinstance(error, StoreError) or getattr(error, "errno", None) == errno.ENOSPC:
            raise
        raise BadFile(f"not a readable npz or npy file ({error})") from None


def _open_member(
    file: IO[bytes], archive: zipfile.ZipFile, name: str, opened: ExitStack
) -> ArrayReader:
    """Open one array of an npz file.

    It finds the member's place itself, because zipfile seeks by reading everything in between.
    """
    reader = ArrayReader.open(name[:-4], opened.enter_context(archive.open(name)))
    member = archive.getinfo(name)
    if member.compress_type != zipfile.ZIP_STORED:
        return reader
    file.seek(member.header_offset)
    lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
    return replace(reader, file=file, offset=file.tell() + sum(lengths))


def load_arrays(file: str | IO[bytes], keys: Keys | None, options: PackOptions) -> dict[str, Any]:
    with open_arrays(file, keys) as readers:
        check_arrays(list(readers.values()), options.allow_pickle, axis=0)
        return {field: reader.read() for field, reader in readers.items()}


def load_array(file: str | IO[bytes], options: PackOptions) -> Any:
    """Return the file's only array, or a dict if it has several."""
    arrays = load_arrays(file, None, options)
    return arrays.popitem()[1] if len(arrays) == 1 else arrays
