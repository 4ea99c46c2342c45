"""This module pickles the objects through which libraries read an open file.

A ZipFile and a TarFile need nothing here, as they hold only a binary file and a lock.
"""

import ctypes
import gc
import io
import os
import sys
import tempfile
import types
import weakref
from contextlib import suppress
from typing import Any

from zmqloader._base.errors import PoolError, warn
from zmqloader._ship.modules.user_code import is_library
from zmqloader._ship.reducers.job_contents import CannotTravel, JobContents
from zmqloader._ship.reducers.memory import Mappings
from zmqloader._ship.reducers.open_files import File, bytes_if_small
from zmqloader._ship.shared_values import SharedValues

_LMDB_DATABASES = 128  # An Environment does not tell its `max_dbs`.


class _FileCopy(io.BytesIO):
    """The bytes of a small text file. They are put in a real file if its descriptor is needed."""

    _file: Any = None

    def fileno(self) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(self.getvalue())
            self._file.flush()
            self._file.seek(self.tell())
            weakref.finalize(self, self._file.close)
        return int(self._file.fileno())


def reduce_text_file(file: Any, contents: JobContents, shared: SharedValues) -> Any:
    if file.closed:
        return _closed_text_file, ()
    if file.writable() and not isinstance(file.buffer, io.BytesIO):
        if "r" not in getattr(file, "mode", ""):
            raise CannotTravel("It is open for writing. Open it on first use, not in __init__.")
        warn(f"{contents.name_of(file)} is open for writing, but workers get only a copy of it.")
    try:
        position = file.tell()
    except OSError:
        raise CannotTravel(
            "Its position is unknown, as it is a stream or has been read with next() or a loop. "
            "Read it with readline(), or open it on first use and not in __init__."
        ) from None
    # No attribute tells the `newline` argument. The file refers to it right after its encoding.
    second = [item for item in gc.get_referents(file) if type(item) is str][1]
    newline = second if second in ("", "\n", "\r", "\r\n") else None
    options = file.encoding, file.errors, newline
    binary = bytes_if_small(file.buffer, _FileCopy, is_any_size=file.writable())
    if binary is not file.buffer:
        sent = _version(file)
        shared.watch(contents.name_of(file), lambda: _version(file) or sent, sent)
    return _wrap_as_text, (binary, options, position), vars(file) or None


def _version(file: Any) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):  # It has been closed.
        status = os.fstat(file.fileno())
        return status.st_size, status.st_mtime_ns
    return None


def _wrap_as_text(binary: Any, options: tuple[Any, ...], position: int) -> Any:
    file = io.TextIOWrapper(binary, *options)
    file.seek(position)
    return file


def _closed_text_file() -> Any:
    with open(os.devnull) as file:
        return file


def reduce_compressed_file(file: Any, contents: JobContents) -> Any:
    """Reduce a GzipFile, a BZ2File or an LZMAFile."""
    if file.closed:
        return _closed_text_file, ()
    if file.writable():
        raise CannotTravel("It is open for writing. Open it on first use, not in __init__.")
    return _decompress, (
        type(file).__module__,
        getattr(file, "fileobj", None) or file._fp,
        file.tell(),
    )


def _decompress(module: str, binary: Any, position: int) -> Any:
    binary.seek(0)
    file = __import__(module).open(binary)
    file.seek(position)
    return file


def reduce_npz_names(names: Any) -> Any:
    """Reduce an NpzFile's attribute `f`, which holds a weak proxy of that NpzFile."""
    return type(names), (object.__getattribute__(names, "_obj").close.__self__,)


def reduce_image(image: Any, contents: JobContents) -> Any:
    """Reduce a PIL image that is yet to be decoded, or that has other frames.

    PIL itself would decode the first kind in the trainer, and send one frame of the second.
    """
    source = image.fp if image.tile else vars(image).get("_fp")
    if not issubclass(type(source), io.IOBase) or source.closed:
        return NotImplemented
    if getattr(image, "decoderconfig", None) or not (image.tile or _has_frames(image)):
        return NotImplemented
    file = bytes_if_small(source)
    if type(file) not in (io.BytesIO, io.BufferedReader) or not _opens_as(image, source):
        return NotImplemented
    return _open_image, (file, type(image), image.tell(), image.filename, image.info)


def _has_frames(image: Any) -> bool:
    return bool(getattr(image, "is_animated", False))


def _opens_as(image: Any, source: Any) -> bool:
    """Return False if the image is only a part of its file, or has been changed."""
    position = source.tell()
    try:
        again = _open_image(source, type(image), image.tell(), "", {})
        if not image.tile:
            return bool(_pixels(again) == _pixels(image))
        return bool((again.mode, again.size, again.tile) == (image.mode, image.size, image.tile))
    except Exception:
        return False
    finally:
        source.seek(position)


def _pixels(image: Any) -> Any:
    return image.tobytes(), image.mode, image.size, image.getpalette()


def _open_image(file: Any, kind: Any, frame: int, filename: Any, info: Any) -> Any:
    file.seek(0)
    image = kind(file, filename)
    image.seek(frame)
    image.info = info
    return image


def reduce_hdf5(value: Any, contents: JobContents) -> Any:
    """Reduce an h5py File, Group or Dataset."""
    if not value.id.valid:
        return _closed_hdf5, ()
    file = value.file
    if file.mode != "r" or file.driver not in ("sec2", "stdio", "core", "windows"):
        raise CannotTravel(
            'Only an HDF5 file that was opened by its path, with mode "r", can be opened again. '
            "Open it so, or on first use and not in __init__."
        )
    if type(value) is not type(file):
        if value.name is None or file.get(value.name) != value:
            raise CannotTravel("It has no name in its file. Keep the File, and look it up there.")
        return _hdf5_member, (_hdf5_file(file, contents.name_of(value)), value.name)
    return _hdf5_member, (_hdf5_file(file, contents.name_of(value)), None)


def _hdf5_file(file: Any, attribute: str) -> tuple[File, dict[str, Any]]:
    access = file.id.get_access_plist()
    options = dict(
        zip(("rdcc_nslots", "rdcc_nbytes", "rdcc_w0"), access.get_cache()[1:], strict=True)
    )
    options["swmr"] = file.swmr_mode
    with suppress(AttributeError):  # An old HDF5 has no such setting.
        if not access.get_file_locking()[0]:
            options["locking"] = False
    if file.driver == "sec2":
        return File.behind(file.id.get_vfd_handle(), file.filename, attribute), options
    return File.at(os.path.realpath(file.filename), attribute, file.filename), options


def _hdf5_member(file: tuple[File, dict[str, Any]], name: str | None) -> Any:
    import h5py

    opened = h5py.File(file[0].find(), "r", **file[1])
    return opened if name is None else opened[name]


def _closed_hdf5() -> Any:
    import h5py

    with h5py.File(io.BytesIO(), "w") as file:
        return file


def reduce_lmdb(environment: Any, contents: JobContents) -> Any:
    """Reduce an lmdb Environment. A worker's is always read-only."""
    try:
        flags = environment.flags()
    except sys.modules["lmdb"].Error:
        return type(None), ()  # It is closed.
    path = _lmdb_data_file(environment)
    mapped = {mapping.path for mapping in Mappings().all}
    if mapped and os.path.realpath(path) not in mapped:
        raise CannotTravel(
            f"Its file is no longer at {path}. Open it by its absolute path, and keep the file."
        )
    options = {name: flags[name] for name in ("subdir", "readahead", "lock")}
    options |= {"max_readers": environment.max_readers(), "max_dbs": _LMDB_DATABASES}
    return _open_lmdb, (
        File.at(os.path.realpath(path), contents.name_of(environment), path),
        options,
    )


def _lmdb_data_file(environment: Any) -> str:
    path: str = environment.path()
    return os.path.join(path, "data.mdb") if environment.flags()["subdir"] else path


def _open_lmdb(file: File, options: dict[str, Any]) -> Any:
    import lmdb

    path = file.find()
    try:
        place = os.path.dirname(path) or "." if options["subdir"] else path
        return lmdb.open(place, readonly=True, **options)
    except lmdb.Error as error:
        # A second open in one process is refused, and a module may have opened it on import.
        modules = [(n, m) for n, m in sys.modules.copy().items() if type(m) is types.ModuleType]
        held = [vars(module) for name, module in modules if not is_library(name)]
        for value in JobContents(held).objects():
            with suppress(lmdb.Error, OSError):
                if type(value) is lmdb.Environment and os.path.samefile(
                    _lmdb_data_file(value), path
                ):
                    return value
        raise PoolError(f"{file.attribute} cannot be opened again in a worker: {error}") from error


def reduce_lmdb_transaction(transaction: Any, contents: JobContents) -> Any:
    """Reduce a transaction that reads the latest data in the main database of an Environment."""
    # Nothing tells its Environment, so look for the address of one among the transaction's fields.
    size = type(transaction).__basicsize__
    fields = set(memoryview(ctypes.string_at(id(transaction), size)).cast("P"))
    lmdb = sys.modules["lmdb"]
    for value in contents.objects():
        if type(value) is lmdb.Environment and id(value) in fields:
            with suppress(lmdb.Error), value.begin() as latest:
                if _summary(transaction) == _summary(latest):
                    gives_buffers = type(transaction.cursor().key()) is memoryview
                    return _begin, (value, gives_buffers)
    raise CannotTravel(
        "Only a transaction that reads the latest data in the main database can be begun again, "
        "and only if the dataset also keeps its Environment. Call begin() in __getitem__."
    )


def _summary(transaction: Any) -> Any:
    cursor = transaction.cursor()
    return transaction.id(), transaction.stat(), cursor.first() and tuple(map(bytes, cursor.item()))


def _begin(environment: Any, gives_buffers: bool) -> Any:
    return environment.begin(buffers=gives_buffers)
