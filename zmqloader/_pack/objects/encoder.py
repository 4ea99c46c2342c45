"""This module encodes a sample that is a Python object: a dict, a tuple or a single value."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from zmqloader._base import descriptors
from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import read_file
from zmqloader._pack.files.images import checked_file
from zmqloader._pack.recode import Recoder
from zmqloader._pack.source import BadFile, PackOptions
from zmqloader._store.records import Encoded, Form, encode_sample
from zmqloader._store.values import Unstorable


class SampleEncoder:
    """A SampleEncoder applies a StoreWriter's options to samples. It can be pickled."""

    def __init__(
        self,
        fields: Sequence[str] | None,
        images: Sequence[str],
        masks: Sequence[str],
        recode: Recoder,
        media: Mapping[str, Sequence[str]],
    ) -> None:
        self._fields, self._recode = fields, recode
        by_kind = {"image": images, "mask": masks, **media}
        self._kinds = {field: kind for kind, names in by_kind.items() for field in names}

    def __call__(self, sample: Any, source: str) -> Encoded:
        try:
            fields, form = self._split_into_fields(sample)
            for field, kind in self._kinds.items():
                fields[field] = _checked_file(field, fields, kind)
            return encode_sample(source, self._recode(fields, {}), form)
        except (BadFile, Unstorable) as error:
            advice = f". {descriptors.advice()}" if descriptors.caused(error) else ""
            raise StoreError(f"cannot store sample {source}: {error}{advice}") from None

    def _split_into_fields(self, sample: Any) -> tuple[dict[str, Any], Form]:
        """Return the sample's values by field name, and the form in which to read it back."""
        if isinstance(sample, Mapping):
            if self._fields:
                raise Unstorable("it is a dict, and fields= names the items of a tuple")
            if not all(isinstance(name, str) for name in sample):
                return {"0": sample}, "value"
            return {str(name): value for name, value in sample.items()}, "dict"
        # A list is a sample's fields only if they have been named, as it may be a row of numbers.
        is_several = isinstance(sample, tuple) or (isinstance(sample, list) and self._fields)
        items = list(sample) if is_several else [sample]
        if self._fields:
            if len(items) != len(self._fields):
                raise Unstorable(f"it has {len(items)} items for {len(self._fields)} fields")
            return dict(zip(self._fields, items, strict=True)), "dict"
        names = getattr(sample, "_fields", None) if is_several else None
        names = names or [str(position) for position in range(len(items))]
        return dict(zip(names, items, strict=True)), "tuple" if is_several else "value"


def _checked_file(field: str, fields: dict[str, Any], kind: str) -> Any:
    """Return the file that the field gives as bytes or as a path, after checking it."""
    value = fields.get(field)
    if not isinstance(value, bytes | str | os.PathLike):
        what = {"audio": "a sound", "video": "a video"}.get(kind, "an image")
        raise Unstorable(f"it has no field {field!r} with {what} file's bytes or path")
    try:
        data = value if isinstance(value, bytes) else read_file(value)
        return checked_file(data, kind, PackOptions())
    except BadFile as error:
        what = "" if isinstance(value, bytes) else f", {value}"
        raise Unstorable(f"the field {field!r}{what}: {error}") from None
