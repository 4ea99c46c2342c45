"""Writes samples to a new store, or adds them to an old one.

Nothing that a reader can see changes before the last step. So a pack that fails or is killed leaves
the old store whole, and leaves no half-written one.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from zmqloader._base.errors import StoreError, StoreUnavailable
from zmqloader._store import payloads
from zmqloader._store.content_id import content_id
from zmqloader._store.folders import ROOT_FILE, is_url
from zmqloader._store.manifest import FORMAT_VERSION, Contents, Manifest, PartEntry, Slice
from zmqloader._store.parts.chunks import CHUNK_BYTES, CHUNK_SAMPLES
from zmqloader._store.parts.pages import DamagedPages
from zmqloader._store.records import Encoded
from zmqloader._store.writing.destination import Destination, Mode, real_location
from zmqloader._store.writing.journal import Journal
from zmqloader._store.writing.part_file import PartFile
from zmqloader._store.writing.staging import Staging, explaining_errors
from zmqloader._store.writing.summary import Summary

MOST_FIELDS = 4096
_TRANSACTION_BYTES = 16 << 20
_CHECKPOINT_SECONDS = 2
_UPLOADED_PART_BYTES = 512 << 20  # This bounds the disk space that packing to a URL needs.


def check_destination(location: str | os.PathLike[str], mode: Mode) -> None:
    """Raise StoreError unless a store can be written there in this mode."""
    with explaining_errors(real_location(location)):
        Destination(location, mode)


class Writer:
    """Takes samples one by one. End with `finish`, `suspend` or `abort`.

    The samples' labels refer to `classes`, or if that is None, to those of the store that is there.

    With a `resume_key`, the writer makes checkpoints, and starts at the last one of a writer that
    had the same arguments. Each saves the `note` that was set before its last sample was appended.
    `count` and `resumed_note` then say where to go on.

    With `once`, an append of samples that the store has been given before does nothing, and sets
    `repeated`. With `slice`, the store is marked as that slice, and may be empty.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        classes: Sequence[str] | None = (),
        mode: Mode = "new",
        *,
        compress: bool = False,
        resume_key: bytes | None = None,
        slice: Slice | None = None,
        once: bool = False,
    ) -> None:
        self.closed = self.repeated = False
        self.count = 0
        self.note: Any = None
        self.resumed_note: Any = None
        self._names: set[str] = set()  # of the fields
        self._mode, self._compress, self._slice, self._once = mode, compress, slice, once
        self._chunk: list[Encoded] = []
        self._chunk_bytes = 0
        self._part: PartFile | None = None
        self._parts: list[PartEntry] = []  # the finished ones
        self._is_checked = False
        self._checkpoint_time = time.monotonic()
        with explaining_errors(real_location(location)):
            self._destination = destination = Destination(location, mode)
            old = destination.contents if mode == "append" else None
            self._classes = old.manifest.classes if old and classes is None else list(classes or ())
            arguments = [FORMAT_VERSION, destination.location, self._classes, mode, compress, slice]
            key = None if resume_key is None else resume_key + payloads.pack(arguments)
            self._staging = Staging(destination.location, key)
        self._journal = key and Journal(self._staging.folder, xxhash.xxh3_64_intdigest(key))
        with self._ending_on_error():
            if not self._resume():
                self._start_over()
            self.scratch.mkdir(exist_ok=True)

    @property
    def scratch(self) -> Path:
        """A folder for temporary files, which are kept as long as the checkpoints."""
        return self._staging.folder / "scratch"

    def append(self, sample: Encoded) -> None:
        if not self._names.issuperset(sample.fields):
            if len(names := self._names | sample.fields.keys()) > MOST_FIELDS:
                raise StoreError(
                    f"with {sample.source} the samples have over {MOST_FIELDS:,} different field "
                    "names, which is the limit"
                )
            self._names = names
        self._chunk.append(sample)
        self.count += 1
        self._chunk_bytes += sample.size
        if self._chunk_bytes >= CHUNK_BYTES or len(self._chunk) == CHUNK_SAMPLES:
            with self._ending_on_error():
                self._end_chunk()

    def finish(self) -> Manifest:
        """Publish the samples, and return the manifest of the whole store."""
        with self._ending_on_error():
            if self.count == 0 and not self._slice:
                raise StoreError("there are no samples to pack")
            if self._chunk or self._part or not self._parts:
                self._end_chunk(is_last=True)
            manifest = self._publish()
            with suppress(OSError):
                self._staging.remove_abandoned(keep_resumable=False)
        self._close()
        self._staging.discard()
        return manifest

    def suspend(self) -> None:
        """Stop, and keep all up to the last checkpoint. Without a `resume_key`, this is `abort`."""
        if not self._journal:
            self.abort()
        self._close()
        self._staging.close()

    def abort(self) -> None:
        """Stop and discard the samples, unless the writer has ended already."""
        if not self.closed:
            self._close()
            self._staging.discard()
            if self._parts:
                self._destination.withdraw(self._parts)

    def _close(self) -> None:
        self.closed = True
        if self._part:
            self._part.close()
            self._part = None

    def _start_over(self) -> None:
        if self._part:
            self._part.close()
        self._staging.clear()
        self._part, self._parts, self._summary = None, [], Summary(self._classes)

    def _resume(self) -> bool:
        """Go to the last checkpoint. Return False if there is none, or its files are gone."""
        if not self._journal or not (entries := self._journal.read()):
            return False
        self._summary = Summary(self._classes)
        checkpoints: list[Any] = []
        for entry in entries:
            if "part" in entry:
                self._parts.append(PartEntry._make(entry["part"]))
                self._summary.add_values(entry["totals"])
                checkpoints = []
            else:
                checkpoints.append(entry["chunks"])
        for number, part in enumerate(self._parts):
            if not self._staged(number).exists() and not self._destination.has_part(part):
                return False
        so_far = Summary(self._classes)
        so_far.add_values(self._summary.to_values())
        if checkpoints:
            if not self._staged(len(self._parts)).exists():
                return False
            try:
                current = self._current_part()
            except DamagedPages:
                return False
            for checkpoint in checkpoints:
                current.restore(checkpoint)
            so_far.add_values(current.summary.to_values())
        else:
            self._staged(len(self._parts)).unlink(missing_ok=True)
        self.count, self._names = so_far.count, set(so_far.fields)
        self.note = self.resumed_note = entries[-1]["note"]
        return True

    def _staged(self, number: int) -> Path:
        return self._staging.folder / (f"data-{number}.mdb" if number else ROOT_FILE)

    def _current_part(self) -> PartFile:
        if self._part is None:
            self._add_staged_parts()
            path = self._staged(len(self._parts))
            self._part = PartFile(path, self._classes, durable=bool(self._journal))
            self._staging.closers[:] = [self._part.close]
        return self._part

    def _end_chunk(self, is_last: bool = False) -> None:
        if not self._is_checked:  # A mistake is reported now, and not after hours of packing.
            first = Summary(self._classes)
            first.add_samples(self._chunk)
            self._destination.result(self._describe(first, []))
            self._is_checked = True
        part = self._current_part()
        if self._chunk:
            part.add_chunk(self._chunk, self._compress)
            self._chunk, self._chunk_bytes = [], 0
        is_due = self._journal and time.monotonic() > self._checkpoint_time + _CHECKPOINT_SECONDS
        if is_last or is_due or part.pending_size >= _TRANSACTION_BYTES:
            entry = {"chunks": part.commit()}
            is_full = is_url(self._destination.location) and part.size >= _UPLOADED_PART_BYTES
            if is_last or is_full:
                self._parts.append(part.finish(self._slice))
                self._summary.add_values(totals := part.summary.to_values())
                self._part, entry = None, {"part": list(self._parts[-1]), "totals": totals}
            if self._journal:
                self._journal.add({**entry, "note": self.note})
            self._checkpoint_time = time.monotonic()

    def _add_staged_parts(self) -> None:
        for number, part in enumerate(self._parts):
            if self._staged(number).exists():
                self._destination.folder.add(part.file_name, self._staged(number))

    def _describe(self, summary: Summary, parts: Sequence[PartEntry]) -> Contents:
        manifest = summary.manifest(content_id(self._classes, parts))
        is_from_files = bool(self._journal)  # Only the command gives a resume key.
        return Contents("the input", manifest, parts, (), self._slice, is_from_files)

    def _publish(self) -> Manifest:
        destination, parts = self._destination, self._parts
        added = self._describe(self._summary, parts)
        is_whole = self._mode != "append" and len(parts) == 1 and self._staged(0).exists()
        if not is_whole and not (self._once and destination.has_appended(added)):
            destination.result(added)
            self._add_staged_parts()
        root = self._staged(0) if is_whole else None
        manifest, self.repeated = destination.publish(added, self._staging.folder, self._once, root)
        return manifest

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """End the writer if the block raises. Its checkpoints stay if a rerun may get further."""
        try:
            with explaining_errors(self._destination.location):
                yield
        except (KeyboardInterrupt, SystemExit, StoreUnavailable):
            self.suspend()
            raise
        except BaseException:
            self.abort()
            raise
