"""Publishes a store, by replacing the root file at its location in one step.

Parts are added first, under names that no reader knows yet. If another writer replaces the root
meanwhile, the replacement fails, and is prepared again from the new root.
"""

import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias

from zmqloader._base.errors import StoreError, StoreUnavailable
from zmqloader._store.byte_sources import FileChanged
from zmqloader._store.content_id import content_id
from zmqloader._store.folders import ROOT_FILE, absolute, is_url
from zmqloader._store.manifest import Append, Contents, Manifest, PartEntry
from zmqloader._store.store import Store, open_folder
from zmqloader._store.writing.joining import join
from zmqloader._store.writing.part_file import LmdbFile
from zmqloader._store.writing.repeats import parts_as_format2

Mode: TypeAlias = Literal["new", "overwrite", "append"]

_MOST_ATTEMPTS = 100


def real_location(location: str | os.PathLike[str]) -> str:
    """Return a store's URL, or its path without any symbolic link."""
    text = absolute(location)
    return text if is_url(text) else os.path.realpath(text)


class Destination:
    """The place to which a store is written. It raises StoreError if `mode` does not allow that.

    `contents` describes the store that is there, and is None if there is none that opens.
    """

    def __init__(self, location: str | os.PathLike[str], mode: Mode) -> None:
        self.location, self._mode = real_location(location), mode
        self.folder = open_folder(self.location)
        self._format1_ids: list[str] | None = None  # kept, as it takes long to work them out
        self._look()

    def result(self, added: Contents) -> Contents:
        """Describe the store after `added` has been published, or raise StoreError."""
        if self._mode != "append":
            return added
        if (old := self.contents) is None:
            return added._replace(appends=[Append(None, content_id((), added.parts))])
        new = join([old, added])
        append = Append(old.manifest.content_id, content_id((), new.parts[len(old.parts) :]))
        return new._replace(appends=[*old.appends, append])

    def has_appended(self, added: Contents) -> bool:
        """Return True if the store was made from these very samples, or has had them appended."""
        if self._mode != "append" or (old := self.contents) is None:
            return False
        first = old.appends[0].before if old.appends else old.manifest.content_id
        added_id = self.result(added).appends[-1].added
        if first == added.manifest.content_id or any(a.added == added_id for a in old.appends):
            return True
        if self._format1_ids is None:
            self._format1_ids = []
            if any((part.version, part.samples) == (1, added.manifest.count) for part in old.parts):
                parts = parts_as_format2(Store(self.folder), added.manifest.count)
                self._format1_ids = [content_id((), [part]) for part in parts]
        return added_id in self._format1_ids

    def has_part(self, part: PartEntry) -> bool:
        try:
            return self.folder.open(part.file_name).version()[0] == part.size
        except FileNotFoundError:
            return False

    def publish(
        self, added: Contents, staging: Path, once: bool, root: Path | None = None
    ) -> tuple[Manifest, bool]:
        """Publish parts that the folder has, or else the file `root`, which is a whole store.

        Return the store's manifest, and whether it was left alone because of `once`.
        """
        for _ in range(_MOST_ATTEMPTS):
            self._look()
            old = self.contents
            if once and old and self.has_appended(added):
                self._remove(added.parts, but=old.parts)
                return old.manifest, True
            new = self.result(added)
            try:
                if self._mode == "append" and old and self._is_one_file:
                    self.folder.copy_root(old.parts[0].file_name, self._version)
                self.folder.replace_root(root or _write_list(new, staging), self._version)
            except FileChanged:
                continue
            self._remove(old.parts if old else (), but=() if root else new.parts)
            return new.manifest, False
        raise StoreUnavailable(f"other writers keep changing {self.location}. Try again.")

    def withdraw(self, parts: Iterable[PartEntry]) -> None:
        """Remove parts that will not be published, unless the store lists them too."""
        with suppress(StoreError, OSError):
            self._remove(parts, but=Store(self.folder).contents.parts if self._has_root() else ())

    def _remove(self, parts: Iterable[PartEntry], but: Iterable[PartEntry]) -> None:
        with suppress(StoreError, OSError):  # A part that is left does no harm.
            for name in {part.file_name for part in parts} - {part.file_name for part in but}:
                self.folder.remove(name)

    def _has_root(self) -> bool:
        try:
            self._version: object = self.folder.open(ROOT_FILE).version()
        except (FileNotFoundError, NotADirectoryError):
            self._version = None
        return self._version is not None

    def _look(self) -> None:
        self.contents: Contents | None = None
        # The root is looked for last, because another writer may be adding it right now.
        is_empty = self.folder.is_empty()
        if not self._has_root():
            if not is_empty:
                raise StoreError(
                    f"{self.location} already exists and is not a store. Choose another path."
                )
            return
        if self._mode == "new":
            raise StoreError(
                f"{self.location} already exists. Pass --overwrite, or overwrite=True, to replace "
                "it, and --append, or append=True, to add to it."
            )
        try:
            store = Store(self.folder)
        except StoreError as error:
            if self._mode == "append" or isinstance(error, StoreUnavailable):
                raise
            return
        if self._mode == "append" and (piece := store.contents.slice):
            raise StoreError(
                f"{self.location} is slice {piece.number}/{piece.total} of a store. Merge the "
                "slices, and append to the result."
            )
        self.contents, self._version = store.contents, store.root_version
        self._is_one_file = store.is_one_file


def _write_list(contents: Contents, staging: Path) -> Path:
    path = staging / f"list-{secrets.token_hex(4)}.mdb"
    file = LmdbFile(path)
    try:
        file.finish(contents.encode_list(file.least_value_size))
    finally:
        file.close()
    return path
