"""Decides whether the samples of several stores can make one store, and describes that store.

Stores that were packed apart may number their classes differently. The first one's labels are kept,
and the parts of the others get a mapping. That is refused unless it is sure to reach every label.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from zmqloader._base.errors import StoreError
from zmqloader._store.content_id import content_id
from zmqloader._store.fields import Field, label_field
from zmqloader._store.manifest import Contents, Manifest, PartEntry
from zmqloader._store.writing.summary import MOST_LABELS, Summary

_MAY_HOLD_LABELS = re.compile("mask|seg|label|class|target|categor", re.IGNORECASE)
_SAME_CLASSES = "Pack the samples with the same classes, using --classes or classes=."


def join(stores: Sequence[Contents], compare_fields: bool = True) -> Contents:
    """Describe the store that holds these stores' samples in order, or raise StoreError."""
    first, *others = [store for store in stores if store.manifest.count] or stores[:1]
    classes = list(first.manifest.classes)
    mappings = [list(range(len(classes)))] + [_map_classes(classes, first, s) for s in others]
    summary, parts = Summary(classes), []
    for store, mapping in zip([first, *others], mappings, strict=True):
        manifest = store.manifest
        if compare_fields and summary.count:
            _compare_fields(first.location, summary.manifest(""), store.location, manifest)
        labels: Counter[int] = Counter()
        for label, count in manifest.labels:
            if len(mapping) <= label < len(classes):
                raise StoreError(
                    f"{store.location} has the label {label}, which is none of its classes and "
                    f"would come to mean {classes[label]!r}. {_SAME_CLASSES}"
                )
            labels[mapping[label] if 0 <= label < len(mapping) else label] += count
        summary.add(manifest.count, manifest.fields, None if _is_uncounted(manifest) else labels)
        is_kept = mapping == list(range(len(mapping)))
        parts += [p if is_kept else _relabeled(p, mapping) for p in store.parts if p.samples]
    if len({label_field(s.manifest.fields) for s in (first, *others)}) > 1 and any(
        part.labels for part in parts
    ):
        raise StoreError(f"only some of the stores have boxes. {_SAME_CLASSES}")
    manifest = summary.manifest(content_id(classes, parts))
    is_from_files = all(store.is_from_files for store in stores)
    return Contents(first.location, manifest, parts, is_from_files=is_from_files)


def _is_uncounted(manifest: Manifest) -> bool:
    return not manifest.labels and manifest.count > MOST_LABELS


def _relabeled(part: PartEntry, mapping: Sequence[int]) -> PartEntry:
    labels = tuple(mapping if part.labels is None else (mapping[label] for label in part.labels))
    return part._replace(labels=None if labels == tuple(range(len(labels))) else labels)


def _map_classes(classes: list[str], first: Contents, store: Contents) -> list[int]:
    """Return the joined label for each of the store's labels. Add its new classes to `classes`."""
    own = store.manifest.classes
    if bool(own) != bool(classes):
        named, bare = (store, first) if own else (first, store)
        raise StoreError(
            f"{named.location} has classes and {bare.location} has none, so their labels may "
            f"not mean the same. {_SAME_CLASSES}"
        )
    if own[: len(classes)] == classes[: len(own)]:
        classes += own[len(classes) :]
        return list(range(len(own)))
    labels = {name: label for label, name in enumerate(classes)}
    has_twice = len(labels) < len(classes) or len(set(own)) < len(own)
    mapping = [labels.setdefault(name, len(labels)) for name in own]
    obstacle = "a class name occurs twice" if has_twice else _obstacle(store, max(mapping))
    if obstacle:
        raise StoreError(
            f"{store.location} and {first.location} number their classes differently, and the "
            f"labels cannot be converted: {obstacle}. {_SAME_CLASSES}"
        )
    classes[:] = labels
    return mapping


def _may_hold_labels(name: str, field: Field, store: Contents) -> bool:
    """Say whether a field other than the label's might depend on the numbers of the classes."""
    if _family(field) in ("text", "bytes", "images", "native images", "audio", "video"):
        return False
    if field.kind == "bits":
        return False
    if field.kind == "mask" or _MAY_HOLD_LABELS.search(name):
        return True
    if store.is_from_files:  # The input named its classes, and knew nothing of their numbers.
        return False
    dtype, shape = (field.dtype or "").removeprefix("torch."), field.shape
    if shape is None or field.kind == "pil":
        return field.dtype != "PIL RGB"
    is_picture = dtype == "uint8" and len(shape) == 3 and 3 in (shape[0], shape[2])
    is_per_class = name != "boxes" and len(store.manifest.classes) in shape
    return not is_picture and (is_per_class or not re.match("b?float|complex|bool", dtype))


def _obstacle(store: Contents, largest: int) -> str | None:
    """Say why a mapping might not reach all of a store's labels, or return None."""
    manifest = store.manifest
    name, fields = label_field(manifest.fields), manifest.fields
    for other, field in fields.items():
        if other != name and _may_hold_labels(other, field, store):
            return f"the field {other!r} may hold labels too"
    if name not in fields:
        return "there is no field 'label'"
    field = fields[name]
    dtype = (field.dtype or "").removeprefix("torch.")
    if name == "label":
        is_counted = sum(count for _, count in manifest.labels) == field.count
    else:
        is_counted = field.kind in ("array", "tensor") and not _is_uncounted(manifest)
    if not is_counted or not re.fullmatch(r"u?int\d*|[<>][iu]\d", dtype):
        return f"the field {name!r} does not always hold an integer of one type"
    if dtype != "int" and largest > np.iinfo(dtype).max:
        return f"the label {largest} does not fit in {dtype}"
    return None


def _compare_fields(one: str, first: Manifest, other: str, second: Manifest) -> None:
    """Refuse samples that no one batch could hold."""
    for here, has, there, lacks in (one, first, other, second), (other, second, one, first):
        for name, field in has.fields.items():
            if field.count == has.count and name not in lacks.fields:
                raise StoreError(
                    f"every sample of {here} has the field {name!r}, and none of {there} does. "
                    f"Its fields are {', '.join(list(lacks.fields)[:9])}."
                )
    for name, field in first.fields.items():
        was, now = _family(field), _family(second.fields.get(name, field))
        if was and now and was != now:
            raise StoreError(f"the field {name!r} holds {was} in {one}, and {now} in {other}")


def _family(field: Field) -> str | None:
    """Name what a field holds, in words that differ only if the values should not be mixed."""
    if field.kind in ("image", "mask", "native", "pil"):
        return {"native": "native images", "pil": "PIL images"}.get(field.kind, f"{field.kind}s")
    if field.kind in ("audio", "video"):
        return field.kind
    if field.kind is None or field.dtype in (None, "NoneType"):
        return None
    if re.match(r"str|[<>]U", field.dtype or "", re.IGNORECASE):
        return "text"
    if re.match(r"bytes|\|S", field.dtype or ""):
        return "bytes"
    if field.kind == "value":
        return "numbers" if field.dtype in ("int", "float", "bool") else None
    return f"{field.kind}s of {field.dtype}"
