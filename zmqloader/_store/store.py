"""Opens a store, and reads its samples from whichever part holds them."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from zmqloader._base.errors import StoreError
from zmqloader._store.byte_sources import FileChanged
from zmqloader._store.content_id import content_id
from zmqloader._store.fields import label_field, length_of, relabeled
from zmqloader._store.folders import (
    DEFAULT_CACHE,
    ROOT_FILE,
    CacheSettings,
    Folder,
    LocalFolder,
    absolute,
    is_url,
)
from zmqloader._store.media import Media
from zmqloader._store.parts.batches import is_one_read, read_batch
from zmqloader._store.parts.opening import Snapshot
from zmqloader._store.parts.pages import DamagedPages
from zmqloader._store.parts.part import MissingField, MissingRecord, Outline
from zmqloader._store.pixel_files import PixelFile
from zmqloader._store.records import DamagedRecord

_Result = TypeVar("_Result")
_TROUBLE = DamagedRecord, DamagedPages, MissingRecord, OSError
_REMOTE_RETRIES = 3
_CHECKED_AHEAD = 16 << 20  # bytes


def open_folder(location: str, cache: CacheSettings = DEFAULT_CACHE) -> Folder:
    """Return the Folder for a path or a URL."""
    if not is_url(location):
        absolute(location)  # It refuses a mistyped URL.
        return LocalFolder(location)
    from zmqloader._store.remote import open_remote_folder

    return open_remote_folder(location, cache)


def open_store(location: str, cache: CacheSettings = DEFAULT_CACHE) -> "Store":
    """Open the store at a path or a URL, or raise a StoreError that says what is wrong."""
    return Store(open_folder(location, cache), cache)


def store_exists(location: str) -> bool:
    """Return True if a path or a URL has a store's root file, whether or not that is intact."""
    try:
        open_folder(location).open(ROOT_FILE).version()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


class Store:
    """An open store, which any thread or fork may read. It does not grow with later appends.

    It takes no file lock and maps no memory, so any number of threads and processes may read at
    once. It reports every problem with a file as a StoreError that names the store.
    """

    def __init__(self, folder: Folder, cache: CacheSettings = DEFAULT_CACHE) -> None:
        self.folder, self.cache, self.location = folder, cache, folder.location
        self.is_remote = is_url(self.location)
        self._snapshot = snapshot = self._open()
        self.contents, self.manifest = snapshot.contents, snapshot.contents.manifest
        self.is_one_file, self.root_version = snapshot.is_one_file, snapshot.root_version
        self.size = sum(part.size for part in self.contents.parts)
        self.size += 0 if self.is_one_file else self.root_version[0]
        self._label_field = label_field(self.manifest.fields)

    def holds(self, content_id: str) -> bool:
        """Return True if this store has that content id, or has grown from it by appends."""
        return _holds(self._snapshot, content_id)

    def read(
        self, index: int, names: Sequence[str] | None, cropped: Collection[str] = ()
    ) -> tuple[str, dict[str, Any]]:
        """Return a sample's form and the named fields, or all its fields if `names` is None.

        Images are not decoded, and `cropped` is as in `Part.read`. A damaged record or a missing
        field raises StoreError.
        """
        try:
            return self._read(index, names, self._snapshot, cropped)
        except _TROUBLE as error:
            return self._try_again(index, error, partial(self._read, index, names))

    def read_batch(
        self, indices: NDArray[np.int64], arrays: Mapping[str, NDArray[Any]]
    ) -> set[Outline] | None:
        """Fill a row of each field's array from each sample, and return the samples' outlines.

        The manifest must show that the fields fit. Return None if a sample cannot be read, because
        `read` reports that for the right one.
        """
        try:
            if self.is_remote and not is_one_read(self._snapshot, indices):
                self.prefetch(indices.tolist())
            return read_batch(self._snapshot, indices, arrays, self._label_field)
        except (*_TROUBLE, OverflowError):
            return None

    def column(self, name: str, lengths: bool) -> list[Any]:
        """Return a field's value, or its length or None, for every sample."""
        snapshot = self._snapshot
        found: list[Any] = []

        def read_records(stop: int) -> None:
            step = max(1, _CHECKED_AHEAD * self.manifest.count // self.size)
            for done, index in enumerate(range(len(found), stop)):
                if done % step == 0:
                    self.prefetch_range(index, min(stop, index + 2 * step))
                value = self.read(index, [name], [name])[1][name]
                found.append(length_of(value) if lengths else value)

        for number, entry in enumerate(snapshot.contents.parts):
            labels = entry.labels if name == self._label_field and not lengths else None
            with suppress(*_TROUBLE):  # The records hold the same, and say what is wrong.
                for stop, run in snapshot.part(number).columns(name, lengths):
                    found += [relabeled(value, labels) if labels else value for value in run or ()]
                    read_records(snapshot.starts[number] + stop)
            read_records(snapshot.starts[number + 1])
        return found

    def source(self, index: int) -> str:
        """Return where a sample came from."""

        def read(snapshot: Snapshot) -> str:
            number = snapshot.number_of(index)
            return snapshot.part(number).source(index - snapshot.starts[number])

        try:
            return read(self._snapshot)
        except _TROUBLE as error:
            return self._try_again(index, error, read)

    def prefetch(self, indices: Sequence[int]) -> None:
        """Start to fetch these records, which are about to be read.

        Errors are ignored here, because `read` reports them for the right record.
        """
        snapshot, positions = self._snapshot, defaultdict(list)
        for index in indices:
            number = snapshot.number_of(index)
            positions[number].append(index - snapshot.starts[number])
        with suppress(*_TROUBLE):
            # Each step waits for the one before it, so it is taken in all the parts at once.
            for number in positions:
                snapshot.prefetch_part(number)
            for number, wanted in positions.items():
                snapshot.part(number).prefetch_index(wanted)
            for number, wanted in positions.items():
                snapshot.part(number).prefetch(wanted)

    def prefetch_parts(self, indices: Iterable[int]) -> None:
        """Start to open the parts that hold these records, without waiting. Errors are ignored."""
        snapshot = self._snapshot
        with suppress(*_TROUBLE):
            for number in dict.fromkeys(map(snapshot.number_of, indices)):
                snapshot.prefetch_part(number)

    def prefetch_range(self, start: int, stop: int) -> None:
        """Start to fetch a run of records, which will be read later. Errors are ignored."""
        snapshot, stop = self._snapshot, min(stop, self.manifest.count)
        with suppress(*_TROUBLE):
            while start < stop:
                number = snapshot.number_of(start)
                first, end = snapshot.starts[number], min(stop, snapshot.starts[number + 1])
                snapshot.part(number).prefetch_range(start - first, end - first)
                start = end

    def check_records(self) -> Iterator[StoreError | None]:
        """Read all that is stored of each sample, and yield None or what is wrong with it.

        At the end, raise StoreError if the samples are intact but do not match the content id.
        """
        snapshot, entries, damaged = self._snapshot, [], False
        step = max(1, _CHECKED_AHEAD * self.manifest.count // self.size)
        for number, entry in enumerate(snapshot.contents.parts):
            first, digester = snapshot.starts[number], None
            for index in range(first, first + entry.samples):
                if index % step == 0:
                    self.prefetch_range(index, index + 2 * step)
                try:
                    try:
                        digester = digester or snapshot.part(number).digester()
                        digester[0](index - first)
                    except _TROUBLE:
                        if not self.is_remote:
                            raise
                        # The damage may have happened on the way, so fetch the bytes again.
                        Snapshot(self.folder, refetch=True).part(number).digester()[0](
                            index - first
                        )
                        digester = digester or snapshot.part(number).digester()
                        digester[0](index - first)
                except _TROUBLE as error:
                    damaged = True
                    yield self._error_for(index, error)
                else:
                    yield None
            entries.append(entry._replace(digest=digester[1]()) if digester else entry)
        manifest = snapshot.contents.manifest
        if not damaged and content_id(manifest.classes, entries) != manifest.content_id:
            raise StoreError(
                f"the records in {self.location} do not match its content id, so some are another "
                "store's. Copy or pack it again."
            )

    def _read(
        self,
        index: int,
        names: Sequence[str] | None,
        snapshot: Snapshot,
        cropped: Collection[str] = (),
    ) -> tuple[str, dict[str, Any]]:
        number = snapshot.number_of(index)
        try:
            form, fields = snapshot.part(number).read(
                index - snapshot.starts[number], names, cropped
            )
        except MissingField as error:
            name, present = error.args
            raise StoreError(
                f"sample {index} ({self.source(index)}) of {self.location} has no field "
                f"{name!r}; it has {', '.join(present)}"
            ) from None
        for name in cropped:
            if type(file := fields.get(name)) is PixelFile:
                fields[name] = file._replace(read=partial(self._read_within, index, name, file))
            elif type(file) is Media:
                read = partial(self._read_within, index, name, file)
                fields[name] = dataclasses.replace(file, read=read)
        labels = snapshot.contents.parts[number].labels
        if labels is not None and self._label_field in fields:
            fields[self._label_field] = relabeled(fields[self._label_field], labels)
        return form, fields

    def _read_within(
        self, index: int, name: str, file: PixelFile | Media, span: slice
    ) -> bytes | memoryview:
        """Read some bytes of a file. If that fails, read all of it, which retries or says why."""
        try:
            return file.read(span)
        except _TROUBLE:
            return memoryview(self.read(index, [name])[1][name].data)[span]

    def _open(self) -> Snapshot:
        location = self.location
        try:
            # A cached copy may be damaged, or a writer may replace the store while it is opened.
            for refetch in [False] + [True] * (_REMOTE_RETRIES - 1) * self.is_remote:
                with suppress(DamagedRecord, DamagedPages, FileChanged):
                    snapshot = Snapshot(self.folder, refetch)
                    return Snapshot(self.folder) if refetch else snapshot
            return Snapshot(self.folder)
        except (FileNotFoundError, NotADirectoryError):
            if os.path.basename(location) == ROOT_FILE:
                raise StoreError(
                    f"{location} is not a store. Give its folder, {os.path.dirname(location)}."
                ) from None
            exists = not self.folder.is_empty() if self.is_remote else os.path.exists(location)
            problem = "is not a store" if exists else "does not exist"
            raise StoreError(
                f"{location} {problem}. Make a store with `zmqloader pack SOURCE STORE`."
            ) from None
        except OSError as error:
            raise StoreError(
                f"cannot open the store {location}: {error.strerror or error}"
            ) from None
        except DamagedPages as error:
            raise StoreError(f"the store {location} {error}. Copy or pack it again.") from None
        except DamagedRecord:
            raise StoreError(
                f"the store {location} is damaged: its manifest fails its checksum"
            ) from None

    def _try_again(
        self, index: int, error: Exception, read: Callable[[Snapshot], _Result]
    ) -> _Result:
        """Read a record that has failed once more, from the store as it is now.

        An append may have moved it to another file, or the copy in a cache may be damaged.
        """
        for _ in range(_REMOTE_RETRIES if self.is_remote else 1):
            try:
                snapshot = Snapshot(self.folder, refetch=self.is_remote)
                if not _holds(snapshot, self.manifest.content_id):
                    raise StoreError(
                        f"record {index} of {self.location} cannot be read, as the store has been "
                        "overwritten with other data"
                    ) from None
                result = read(snapshot)
                cached = Snapshot(self.folder) if self.is_remote else snapshot
                if _holds(cached, self.manifest.content_id):
                    self._snapshot = cached
                return result
            except _TROUBLE as later:
                error = later
        raise self._error_for(index, error) from None

    def _error_for(self, index: int, error: Exception) -> StoreError:
        if isinstance(error, OSError):
            return StoreError(f"cannot read record {index} of {self.location}: {error}")
        if isinstance(error, DamagedPages):
            symptom = f"cannot be read, as the store {error}"
        else:
            symptom = "is missing" if isinstance(error, MissingRecord) else "fails its checksum"
        return StoreError(f"the store {self.location} is damaged: record {index} {symptom}")


def _holds(snapshot: Snapshot, content_id: str) -> bool:
    contents = snapshot.contents
    return content_id in (contents.manifest.content_id, *(a.before for a in contents.appends))
