"""Describes the first, the middle and the last sample of an input, for `pack --dry-run`."""

import itertools
import reprlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zmqloader._pack.job import PackJob
from zmqloader._pack.source import BadFile, PendingSample, some
from zmqloader._store.fields import label_field, labels_in
from zmqloader._store.media import BitMasks, Media
from zmqloader._store.values import EncodedImage
from zmqloader.vision._decode import decode_image

_SAMPLES = 3
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 70


def describe_plan(job: PackJob) -> Iterator[str]:
    source, recode = job.source, job.recoder()
    if source.is_counted:
        yield f"Samples: {source.length:,}"
    if source.classes:
        yield f"Classes: {len(source.classes):,} ({some(list(source.classes), 10)})"
    with tempfile.TemporaryDirectory() as scratch:
        for sample in _some_samples(job, Path(scratch)):
            yield f"{sample.source}:"
            try:
                fields = recode(sample.load(), {})
            except BadFile as error:
                yield f"  This sample is bad: {error}"
                continue
            for name, value in fields.items():
                labels = labels_in(fields) if name == label_field(fields) else []
                yield f"  {name}: {_describe(value)}{_class_names(labels, source.classes)}"
    yield "Nothing was written, because of --dry-run"


def _some_samples(job: PackJob, scratch: Path) -> Iterator[PendingSample]:
    source = job.source
    if source.is_counted and source.length > _SAMPLES:
        for position in 0, source.length // 2, source.length - 1:
            yield from source.samples(range(position, position + 1), scratch)
    else:
        yield from itertools.islice(source.samples(range(source.length), scratch), _SAMPLES)


def _class_names(labels: list[int], classes: Sequence[str]) -> str:
    names = [classes[label] for label in labels if 0 <= label < len(classes)]
    return f" ({some(names, 6)})" if names else ""


def _describe(value: Any) -> str:
    if isinstance(value, EncodedImage):
        pixels = decode_image(value)
        return f"{'mask' if value.kind == 'mask' else 'image'}, {pixels.dtype} {list(pixels.shape)}"
    if isinstance(value, Media):
        facts = value.facts
        if value.kind == "audio":
            return f"audio, float32 {[facts['channels'], value.frames]} at {facts['rate']} Hz"
        return f"video, uint8 {[value.frames, facts['height'], facts['width'], 3]}"
    value = value.array if isinstance(value, BitMasks) else value
    if isinstance(value, np.ndarray | np.generic):
        content = f" = {value.tolist()}" if value.size <= 8 else ""
        return f"{value.dtype} {list(value.shape)}{content}"
    return f"{len(value):,} bytes" if isinstance(value, bytes) else _SHORT.repr(value)
