"""Joins stores by linking or copying their parts. No sample is read."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from zmqloader._base.errors import StoreError, StoreUnavailable
from zmqloader._store.byte_sources import LocalFile
from zmqloader._store.content_id import content_id
from zmqloader._store.folders import ROOT_FILE, Folder
from zmqloader._store.manifest import Contents, Manifest, PartEntry, Slice
from zmqloader._store.parts.opening import describe_part
from zmqloader._store.parts.pages import DamagedPages
from zmqloader._store.records import DamagedRecord
from zmqloader._store.store import open_store, store_exists
from zmqloader._store.writing.destination import Destination, Mode, real_location
from zmqloader._store.writing.joining import join
from zmqloader._store.writing.repeats import parts_as_format2, starts_a_part
from zmqloader._store.writing.staging import Staging, explaining_errors

_PARTS_AT_ONCE = 4


def merge_stores(
    locations: Sequence[str], out: str, mode: Mode = "new", once: bool = False
) -> Manifest:
    """Write the stores' samples to `out`, in order, and return its manifest.

    The parts that a stopped merge has copied are not copied again. `once` is as in Writer.
    """
    out = real_location(out)
    stores, files = _open_all(locations, out)
    added = join(_join_slices(stores))
    if not added.manifest.count:
        raise StoreError("there are no samples to merge")
    if (
        mode == "new"
        and store_exists(out)
        and open_store(out).manifest.content_id == added.manifest.content_id
    ):
        return added.manifest
    with explaining_errors(out):
        destination = Destination(out, mode)
        if once and destination.contents and _is_repeated(added, stores, destination):
            return destination.contents.manifest
        destination.result(added)
        staging, threads = Staging(out), ThreadPoolExecutor(_PARTS_AT_ONCE)
        try:
            parts = {part.name: part for part in added.parts}
            copy = partial(_copy_part, destination, staging.folder)
            list(threads.map(copy, parts.values(), map(files.__getitem__, parts)))
            return destination.publish(added, staging.folder, once)[0]
        except (StoreError, OSError) as error:
            threads.shutdown(cancel_futures=True)
            if not isinstance(error, StoreUnavailable):
                destination.withdraw(added.parts)
            raise
        finally:
            threads.shutdown(cancel_futures=True)
            staging.discard()


def _is_repeated(added: Contents, stores: Sequence[Contents], destination: Destination) -> bool:
    if destination.has_appended(added):
        return True
    if len(stores) > 1 or [part.version for part in added.parts] != [1]:
        return False
    store = open_store(added.location)
    if not starts_a_part(open_store(destination.location), store.source(0)):
        return False
    parts = parts_as_format2(store, added.manifest.count)
    manifest = replace(added.manifest, content_id=content_id(added.manifest.classes, parts))
    return bool(parts) and destination.has_appended(added._replace(manifest=manifest, parts=parts))


def _open_all(
    locations: Sequence[str], out: str
) -> tuple[list[Contents], dict[str, tuple[Folder, str]]]:
    """Describe each store, and say in which folder and file each part lies. No file stays open."""
    stores, files, seen = [], {}, set()
    for location in locations:
        if (real := real_location(location)) == out:
            raise StoreError(
                f"{location} is both an input and the output. To add to it, leave it out of the "
                "inputs and pass --append."
            )
        if real in seen:
            raise StoreError(f"{location} is named twice")
        seen.add(real)
        store = open_store(location)
        stores.append(store.contents)
        for part in store.contents.parts:
            files[part.name] = store.folder, ROOT_FILE if store.is_one_file else part.file_name
    return stores, files


def _join_slices(stores: Sequence[Contents]) -> list[Contents]:
    """Put the slices of each input together, at the place of the first that was named."""
    groups: dict[object, list[tuple[Slice | None, Contents]]] = defaultdict(list)
    for position, store in enumerate(stores):
        groups[store.slice[1:] if store.slice else position].append((store.slice, store))
    joined = []
    for group in groups.values():
        by_number: dict[int, Contents] = {}
        for piece, store in group:
            number = piece.number if piece else 0
            if by_number.setdefault(number, store) is not store:
                raise StoreError(
                    f"{by_number[number].location} and {store.location} are both slice {number}"
                )
        total = piece.total if piece else 1
        if missing := [str(number) for number in range(total) if number not in by_number]:
            raise StoreError(_explain_missing(store, total, missing, stores))
        joined.append(join([by_number[number] for number in range(total)], compare_fields=False))
    return joined


def _explain_missing(
    store: Contents, total: int, missing: list[str], stores: Sequence[Contents]
) -> str:
    listed = ", ".join(missing[:20]) + ", ..." * (len(missing) > 20)
    message = f"{store.location} is one of {total} slices, and these are missing: {listed}."
    for other in stores:
        if other.slice and store.slice and other.slice[1:] != store.slice[1:]:
            return (
                f"{message} {other.location} is slice {other.slice.number}/{other.slice.total} "
                "of other input, or was packed with other options."
            )
    return message


def _copy_part(
    destination: Destination, staging: Path, part: PartEntry, origin: tuple[Folder, str]
) -> None:
    if destination.has_part(part):
        return
    (folder, name), file, found = origin, staging / f"{part.name}.mdb", None
    with suppress(FileNotFoundError, DamagedPages, DamagedRecord):
        folder.fetch(name, file)
        found = describe_part(LocalFile(str(file)), folder.location).name
    if found != part.name:
        raise StoreError(f"{name} of {folder.location} is missing or damaged, or has just changed")
    destination.folder.add(part.file_name, file)
