"""Checks the decoders of a StoreDataset, and applies them to a sample's stored values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import zmqloader.audio as audio
import zmqloader.video as video
from zmqloader._base.errors import warn
from zmqloader._codec.buffers import Rows
from zmqloader._store.fields import Field
from zmqloader._store.media import Media, MediaDecoder
from zmqloader._store.values import EncodedImage
from zmqloader.vision._crops import Crop
from zmqloader.vision._decode import Decode, Raw, decode_image
from zmqloader.vision._objects import OBJECT_FIELDS, follow
from zmqloader.vision._unconverted import call_checked

Decoders: TypeAlias = Mapping[Any, Callable[..., Any]]  # Keys are field names, or tuples of them.
Groups: TypeAlias = dict[tuple[str, ...], Callable[..., Any]]


def decoders_for(
    decoders: Decoders, stored: Mapping[str, Field], chosen: Sequence[str] | None
) -> Groups:
    """Check the `decoders` argument, and return it with every key as a tuple of field names.

    `chosen` has the fields that are read, or is None for all.
    """
    groups, read = _by_names(decoders), [n for n in stored if chosen is None or n in chosen]
    decoder_of = {name: decoder for names, decoder in groups.items() for name in names}
    for name in read:
        decoder = decoder_of.get(name, audio.Decode())
        keeps_rate = type(decoder) in (audio.Decode, audio.RandomCrop) and not vars(decoder)["rate"]
        if stored[name].kind == "audio" and stored[name].dtype is None and keeps_rate:
            warn(
                f"the sounds in {name!r} have different sample rates, which their arrays do not "
                f"show. Choose one, as with decoders={{{name!r}: audio.Decode(rate=16000)}}."
            )
    is_cropped = _is_crop(decoder_of.get("image")) and "image" in read
    if is_cropped and "boxes" in read and "boxes" not in decoder_of:
        warn(
            "the image is cropped and its boxes are not. To have them follow, give the crop for "
            'both, as in decoders={("image", "boxes"): crop}.'
        )
    return {_with_objects(names, one, read, decoder_of): one for names, one in groups.items()}


def reads_in_part(decoder: object) -> bool:
    """Return True for a decoder of ours that can take a value that has not been read yet."""
    is_for_media = isinstance(decoder, MediaDecoder) and _is_our_class(type(decoder))
    return is_for_media or _is_crop(decoder)


def prepared(value: EncodedImage | Media, has_decoder: bool, is_read_in_part: bool) -> Any:
    """Return a stored file as its decoder takes it, or decoded whole if it has none."""
    if isinstance(value, EncodedImage):
        return value.for_decoder() if has_decoder else decode_image(value)
    if has_decoder:
        return value if is_read_in_part else value.for_decoder()
    return audio.Decode()(value) if value.kind == "audio" else video.Decode()(value)


def apply_decoder(
    decoder: Any, names: list[str], values: dict[str, Any], rows: Rows | None
) -> dict[str, Any]:
    """Call a decoder on the named values, and return its results by name.

    Given `rows`, a crop writes directly into the batch, unless a subclass overrides its `__call__`.
    """
    stored = [values[name] for name in names]
    if "boxes" in names and _is_crop(decoder):
        return _crop_with_objects(decoder, names, values)
    if rows is not None and _is_crop(decoder):
        result = decoder._crop(stored, lambda at, shape, dtype: rows.take(names[at], shape, dtype))
    else:
        result = call_checked(decoder, *stored)
    if len(names) == 1:
        return {names[0]: result}
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise TypeError(f"the decoder of {', '.join(names)} must return {len(names)} values")
    return dict(zip(names, result, strict=True))


def _crop_with_objects(crop: Crop, names: list[str], values: dict[str, Any]) -> dict[str, Any]:
    """Crop the fields before `boxes` as pictures. The others have an item for each box."""
    pictures = [name for name in names[: names.index("boxes")] if name not in OBJECT_FIELDS]
    objects = {name: values[name] for name in names if name not in pictures}
    cut, window, flip = crop._cut([values[n] for n in pictures], lambda _, *form: np.empty(*form))
    results = dict(zip(pictures, cut, strict=True)) | follow(objects, window, flip, crop._size)
    if len(results["boxes"]) < (count := len(values["boxes"])):
        for name in values.keys() - {*names, "captions"}:
            is_row = isinstance(values[name], list) or getattr(values[name], "ndim", 0) > 0
            if is_row and len(values[name]) == count:
                warn(
                    f"a crop has dropped a box, and not its item in {name!r}. If that field has "
                    f'one for each box, list it: decoders={{("image", "boxes", {name!r}): crop}}.'
                )
    return results


def _with_objects(
    names: tuple[str, ...], decoder: Any, read: list[str], decoder_of: Mapping[str, object]
) -> tuple[str, ...]:
    """Give a crop of boxes the other fields that have an item for each, as it may drop some."""
    if "boxes" not in names or not _is_crop(decoder):
        return names
    if set(names[: names.index("boxes")]) <= set(OBJECT_FIELDS):
        raise ValueError(
            'boxes can only follow an image, as in decoders={("image", "boxes"): crop}'
        )
    others = [name for name in OBJECT_FIELDS if name in read and name not in names]
    if taken := [name for name in others if name in decoder_of]:
        raise ValueError(f"the field {taken[0]!r} must follow the boxes, so it takes no decoder")
    if decoder._hflip and "keypoints" in read:
        raise ValueError(
            "a flip would have to swap left and right keypoints, and the store does not say which "
            "those are. Flip in a transform, or leave the keypoints out with fields=."
        )
    return *names, *others


def _by_names(decoders: Decoders) -> Groups:
    groups = {key if isinstance(key, tuple) else (key,): value for key, value in decoders.items()}
    names = [name for key in decoders for name in (key if isinstance(key, tuple) else (key,))]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"the field {name!r} has two decoders")
    for group, decoder in groups.items():
        if not callable(decoder) or (isinstance(decoder, type) and _is_our_class(decoder)):
            raise TypeError(
                f"the decoder of {', '.join(group)} must be a function, or an object such as "
                f"vision.Decode(), and is {decoder!r}"
            )
        if len(group) > 1 and isinstance(decoder, Decode | Raw | MediaDecoder):
            raise TypeError(
                f"{decoder!r} decodes one field. Give it for each of {', '.join(group)}."
            )
    return groups


def _is_our_class(kind: type) -> bool:
    return kind.__module__.startswith("zmqloader.")


def _is_crop(decoder: object) -> bool:
    return isinstance(decoder, Crop) and type(decoder).__call__ is Crop.__call__
