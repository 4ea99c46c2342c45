"""This module has the layout `webdataset`, which reads tar shards.

The files of one sample have the same name up to the first dot. The rest, here called the suffix,
gives the field's name and says how to decode the file.
"""

import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files import images as image_files
from zmqloader._pack.files.access import file_size, open_file, read_start
from zmqloader._pack.files.arrays import is_array_file, load_array
from zmqloader._pack.files.images import (
    MASK_NAMES,
    SURE_MASK_WORD,
    check_alignment,
    checked_image,
    looks_like_image,
)
from zmqloader._pack.files.likeness import look_at_files, seconds_are_photos, spread
from zmqloader._pack.files.media import checked_media, media_kind
from zmqloader._pack.files.names import rival_splits
from zmqloader._pack.files.tar import Shard, is_tar, open_shard
from zmqloader._pack.files.tree import is_hidden
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import ARRAY_OPTIONS, IMAGE_OPTIONS, Fit, Layout, Reading, need_files
from zmqloader._pack.probing.doubts import unless_splits
from zmqloader._pack.source import (
    BadFile,
    PackOptions,
    PackSource,
    PendingSample,
    overlaps,
    select_keys,
    some,
)
from zmqloader._store.images import open_image

_EXACT_VALUE_NAMES = re.compile("depth|instance|panoptic|semantic")
_MOST_FRAMES = 1  # more numbered files than this, such as cat.1.jpg, are not one sample
_LABELS = "cls", "cls2", "class", "label"
_POSITIONS_PER_BYTE = 1024  # no compression fits this many samples into a byte


class WebDatasetLayout(Layout):
    """The input is one tar shard, or a folder of them."""

    name = "webdataset"
    options = IMAGE_OPTIONS | ARRAY_OPTIONS | {"classes", "media"}

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        if isinstance(found, Path):
            # An array's data can happen to look like a tar header.
            is_tar_file = is_tar(found.name) or read_start(found, 512)[257:262] == b"ustar"
            fits = is_tar_file and not is_array_file(found)
            return [Reading(Fit.CERTAIN, "It is a tar file of samples")] if fits else []
        shards = list(filter(is_tar, found.tree.files))
        if len(shards) <= max(len(found.images), len(found.arrays)):
            return []
        fit = Fit.CERTAIN if len(shards) > len(found.data) else Fit.LIKELY
        readings = [Reading(fit, "It has tar files of samples")]
        return unless_splits(found, shards, readings, rival_splits(shards))

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        root, names = need_files(found, options, is_tar, "tar files")
        return _open_shards(root, names, options)


def _open_shards(root: Path, names: list[str], options: PackOptions) -> PackSource:
    """Read the shards in turn.

    Counting the samples would mean reading every shard. So each shard gets positions in proportion
    to its size, and its samples are spread evenly over those.
    """
    lengths = [_POSITIONS_PER_BYTE * max(1, _size_of(root / name)) for name in names]

    def samples(span: range, scratch: Path) -> Iterator[PendingSample]:
        for number, start, within in overlaps(span, lengths):
            name = names[number]
            try:
                with open_shard(partial(open_file, root / name), scratch) as shard:
                    groups, hidden = _group_by_sample(shard)
                    if not options.layout:
                        _refuse_folders(root / name, groups)
                    photos = _photo_fields(shard, groups, options)
                    labelled = any(len(files) > 1 for files in groups.values())
                    counts = {"shards": 1, "labelled shards": labelled, "hidden": hidden}
                    counts["shards with media"] = not options.media and any(
                        map(media_kind, shard.names)
                    )
                    for index, (key, files) in enumerate(groups.items()):
                        if (place := index * lengths[number] // len(groups)) in within:
                            sample = _pending_sample(f"{name}/{key}", shard, files, options, photos)
                            yield sample._replace(
                                position=start + place, counts=None if index else counts
                            )
            except BadFile as error:
                # Each slice reports it, because another may have been able to read its own share.
                yield PendingSample.bad(name, str(error))._replace(position=start + within[-1])

    def paths(span: range) -> Iterator[str]:
        return (str(root / names[number]) for number, _, _ in overlaps(span, lengths))

    return PackSource(
        f"{len(names):,} WebDataset shard(s)", sum(lengths), samples, paths, options.classes or (),
        files_used=names, schema=lengths, is_counted=False, summary=_summary,
        cuts=list(itertools.accumulate(lengths, initial=0)),
    )  # fmt: skip


def _size_of(path: Path) -> int:
    with suppress(OSError):  # `open_shard` reports it
        return file_size(path)
    return 0


def _summary(counts: Counter[str]) -> list[str]:
    notes = []
    if counts["shards"] > 1 and not counts["labelled shards"]:
        notes.append("Warning: each sample is one file. The shards' names are no labels")
    if counts["shards with media"]:
        notes.append(
            "Its sound or video files are stored as bytes. To have them decoded, pass --media"
        )
    if counts["hidden"]:
        notes.append(f"Skipped {counts['hidden']:,} hidden or system file(s) in the shards")
    return notes


def _group_by_sample(shard: Shard) -> tuple[dict[str, list[tuple[str, int]]], int]:
    """Return each sample's files as (suffix, position), and the number of hidden files.

    A sample's files may lie anywhere in the shard, because `tar` does not sort them.
    """
    groups: dict[str, list[tuple[str, int]]] = {}
    hidden = 0
    for position, name in enumerate(shard.names):
        *folders, file = parts = [part for part in name.split("/") if part not in ("", ".", "..")]
        if any(map(is_hidden, parts)) or (file.startswith("__") and file.endswith("__")):
            hidden += 1
        else:
            stem, _, suffix = file.partition(".")
            groups.setdefault("/".join([*folders, stem]), []).append((suffix.lower(), position))
    return groups, hidden


def _refuse_folders(path: Path, groups: dict[str, list[tuple[str, int]]]) -> None:
    """Refuse a tar file that looks like an ordinary archive, and not like a shard."""
    for key, files in groups.items():
        if sum(bool(re.match(r"\d+\.", suffix)) for suffix, _ in files) > _MOST_FRAMES:
            raise StoreError(
                f"in {path}, {len(files)} numbered files would be the one sample {key!r}. "
                "Pack that file by itself. If they are its frames, pass --layout webdataset."
            )
    folders = sorted({key.rpartition("/")[0] for key in groups})
    if len(folders) > 1 and all(len(files) == 1 for files in groups.values()):
        raise StoreError(
            f"{path} looks like an archive of folders ({some(folders)}), whose meaning would be "
            "lost. Pack that file by itself. For a sample per file, pass --layout webdataset."
        )


def _photo_fields(
    shard: Shard, groups: dict[str, list[tuple[str, int]]], options: PackOptions
) -> set[str]:
    """Return the fields with a name such as gt that hold photographs here, and no masks."""
    fields = {suffix: field for field, suffix in (options.keys or {}).items()}
    files: dict[str, list[tuple[bytes, bytes]]] = {}
    for suffix, position in itertools.chain(*spread(list(groups.values()))):
        field = fields.get(suffix, suffix.rpartition(".")[0])
        if MASK_NAMES.fullmatch(field) and not SURE_MASK_WORD.search(field):
            with suppress(BadFile):
                files.setdefault(field, []).append((data := shard.read([position])[0], data))
    looks = {field: look_at_files(pairs) for field, pairs in files.items()}
    return {field for field in looks if seconds_are_photos(looks[field])}


def _pending_sample(
    source: str, shard: Shard, files: list[tuple[str, int]], options: PackOptions, photos: set[str]
) -> PendingSample:
    """Read the sample's bytes now, while the shard is open, and leave decoding for later."""
    try:
        positions = dict(files)
        if len(positions) < len(files):
            raise BadFile("the shard has a file of that name twice")
        by_suffix = {suffix: (suffix, position) for suffix, position in positions.items()}
        chosen = select_keys(dict(sorted(by_suffix.items())), options.keys, "file of type")
        data = shard.read([position for _, position in chosen.values()])
    except BadFile as error:
        return PendingSample.bad(source, str(error))
    parts = [(name, suffix, d) for (name, (suffix, _)), d in zip(chosen.items(), data, strict=True)]
    return PendingSample(source, partial(_load, parts, options, photos), size=sum(map(len, data)))


def _load(
    parts: list[tuple[str, str, bytes]], options: PackOptions, photos: set[str]
) -> dict[str, Any]:
    """Decode a sample's files. Each item of `parts` is a name from --keys, a suffix and data."""
    sample: dict[str, Any] = {}
    for name, suffix, data in parts:
        prefix, _, kind = suffix.rpartition(".")
        is_image = kind in image_files.SUFFIXES or (kind != "txt" and looks_like_image(data))
        media = media_kind(f"file.{kind}") if options.media else None
        if not options.keys:
            name = (
                prefix
                or media
                or ("image" if is_image else "label" if kind in _LABELS else kind or "data")
            )
        if name in sample:
            suffixes = [suffix for _, suffix, _ in parts]
            raise BadFile(
                f"two of its files ({', '.join(suffixes)}) would be the field {name!r}. Name them "
                "with --keys, such as --keys image=jpg,mask=png"
            )
        try:
            if media:
                sample[name] = checked_media(data, "audio" if name == "audio" else media)
            elif is_image:
                sample[name] = checked_image(data, options, _holds_exact_values(name, data, photos))
            else:
                sample[name] = _decode(kind, data, options)
        except (BadFile, ValueError, RecursionError) as error:
            raise BadFile(f"its .{suffix} file: {error}") from None
    check_alignment(sample.get("image"), sample.get("mask", sample.get("seg")))
    return sample


def _holds_exact_values(field: str, data: bytes, photos: set[str]) -> bool:
    """Return True for an image of classes or depths, say, whose values RGB would lose."""
    if field != "image":
        with suppress(Exception), open_image(data) as image:
            if _EXACT_VALUE_NAMES.search(field) or image.mode[0] in "PIF":
                return True
            is_photo = field in photos and image.mode == "RGB"
            return bool(MASK_NAMES.fullmatch(field)) and not is_photo
    return False


def _decode(kind: str, data: bytes, options: PackOptions) -> Any:
    """Decode a file that is not an image by its extension. An unknown type stays as bytes."""
    if kind in _LABELS:
        text = data.decode("utf-8-sig").strip()
        if not text.removeprefix("-").isdecimal():
            if text in (classes := options.classes or options.store_classes):
                return classes.index(text)
            raise BadFile(f"{text[:40]!r} is not a number. List the class names in --classes.")
        return int(text)
    if kind in ("txt", "text"):
        return data.decode("utf-8-sig")
    if kind in ("json", "jsn"):
        return json.loads(data)
    if kind in ("npy", "npz"):
        return load_array(io.BytesIO(data), options)
    return data
