"""Draws the preview for `zmqloader info --preview`: a grid of samples with their labels.

The images are decoded as the loader would decode them, so a wrong label or orientation is easy to
see.
"""

import math
import os
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from zmqloader._base.errors import StoreError
from zmqloader._store.fields import labels_in
from zmqloader._store.images import decode_native
from zmqloader._store.media import Media
from zmqloader._store.store import Store
from zmqloader._store.values import EncodedImage
from zmqloader.audio import Decode as DecodeAudio
from zmqloader.video._decoders import decode_frames
from zmqloader.vision._decode import decode_image

_SAMPLES, _COLUMNS = 48, 8
_SIDE, _CAPTION, _GAP = 160, 30, 6
_MOST_PICTURES = 4  # of one sample
_SMALLEST_PICTURE = 8  # A smaller matrix is more likely to hold boxes or features.
_COLOURS = np.random.RandomState(0).randint(40, 256, (256, 3)).astype(np.uint8)


def draw_contact_sheet(reader: Store, path: str) -> None:
    """Draw evenly spaced samples of the store, and save the image at `path`."""
    if os.path.splitext(path)[1].lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise StoreError(f"the preview {path} must end in .png, .jpg or .webp")
    count, classes = reader.manifest.count, reader.manifest.classes
    indices = np.unique(np.linspace(0, count - 1, _SAMPLES).round().astype(np.int64)).tolist()
    columns = min(_COLUMNS, len(indices))
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    size = columns * width + _GAP, math.ceil(len(indices) / columns) * height + _GAP
    sheet, font, has_pictures = Image.new("RGB", size, "white"), ImageFont.load_default(11), False
    for position, index in enumerate(indices):
        _, sample = reader.read(index, None)
        cell = Image.new("RGB", (_SIDE, _SIDE + _CAPTION), "white")
        if picture := _picture_of(sample):
            has_pictures = True
            cell.paste(picture, ((_SIDE - picture.width) // 2, _SIDE - picture.height))
        for line, text in enumerate(
            [_caption(sample, classes), f"{index}: {reader.source(index)[-22:]}"]
        ):
            text = " ".join(text.encode(errors="replace").decode().split())
            ImageDraw.Draw(cell).text((0, _SIDE + 2 + 13 * line), text, "black", font)
        row, column = divmod(position, columns)
        sheet.paste(cell, (_GAP + column * width, _GAP + row * height))
    if not has_pictures:
        raise StoreError(
            f"{reader.location} has no images, sounds, videos or arrays like images to draw"
        )
    sheet.save(path)


def _caption(sample: dict[str, Any], classes: list[str]) -> str:
    """Return the names of the sample's classes, each of them once."""
    second = {"label": sample.get("1")}  # A tuple's label is usually its second item.
    labels = dict.fromkeys(labels_in(sample) or labels_in(second))
    texts = (value for value in sample.values() if isinstance(value, str))
    return ", ".join(_class_name(label, classes) for label in labels) or next(texts, "")[:40]


def _class_name(label: int, classes: list[str]) -> str:
    return classes[label] if 0 <= label < len(classes) else str(label)


def _picture_of(sample: dict[str, Any]) -> Image.Image | None:
    """Return a thumbnail of the sample, or None if it has nothing to draw."""
    media = next((value for value in sample.values() if isinstance(value, Media)), None)
    images = [v for v in sample.values() if isinstance(v, EncodedImage) and v.kind != "mask"]
    if media and not images and media.kind == "audio":
        return _waveform(DecodeAudio(mono=True)(media)[0])
    if media and not images:
        step = max(1, (media.frames - 1) // (_MOST_PICTURES - 1))
        return _grid(list(decode_frames(media, range(0, media.frames, step)[:_MOST_PICTURES])))
    if len(images) > 1 and "image" not in sample:
        return _grid(list(map(_as_rgb, images[:_MOST_PICTURES])))
    return _annotated_image(sample)


def _waveform(sound: Any) -> Image.Image:
    """Draw the lowest and the highest value in each column's share of the sound."""
    picture, middle = Image.new("RGB", (_SIDE, _SIDE // 2), "whitesmoke"), _SIDE // 4
    heights = middle * (1 - np.nan_to_num(sound) / (np.nanmax(abs(sound)) or 1))
    for x, share in enumerate(np.array_split(heights, _SIDE)):
        if len(share):
            ImageDraw.Draw(picture).line((x, float(share.min()), x, float(share.max())), "navy")
    return picture


def _grid(pictures: list[Any]) -> Image.Image:
    """Draw the pictures of a pair or the frames of a clip, two in a row and all at one size."""
    size = _fitted(pictures[0], _SIDE // 2)
    grid = Image.new("RGB", (_SIDE, size[1] * math.ceil(len(pictures) / 2)), "white")
    for position, pixels in enumerate(pictures):
        corner = position % 2 * (_SIDE // 2), position // 2 * size[1]
        grid.paste(Image.fromarray(pixels).resize(size), corner)
    return grid


def _fitted(pixels: Any, side: int) -> tuple[int, int]:
    scale = side / max(pixels.shape[:2])
    return max(1, round(pixels.shape[1] * scale)), max(1, round(pixels.shape[0] * scale))


def _annotated_image(sample: dict[str, Any]) -> Image.Image | None:
    """Draw the sample's image with its masks and boxes, or return None if it has no image."""
    masks = [v for v in sample.values() if isinstance(v, EncodedImage) and v.kind == "mask"]
    names = sorted(sample, key=lambda name: name != "image")
    candidates = (_as_rgb(sample[name]) for name in names if name != "boxes")
    pixels = next((pixels for pixels in candidates if pixels is not None), None)
    if pixels is None:
        return None
    size, is_small = _fitted(pixels, _SIDE), max(pixels.shape[:2]) < _SIDE
    resampling = Image.Resampling.NEAREST if is_small else Image.Resampling.LANCZOS
    picture = Image.fromarray(pixels).resize(size, resampling)
    layers = [np.atleast_3d(decode_native(m.data, m.exif))[:, :, :3].sum(2) for m in masks[:1]]
    if isinstance(each := sample.get("masks"), np.ndarray) and each.ndim == 3 and "boxes" in sample:
        layers += [each.any(0) * (1 + each.argmax(0))] if len(each) else []
    for ids in (layer.astype(np.int64) for layer in layers):
        layer = np.dstack([_COLOURS[ids % 251], (ids != 0) * np.uint8(128)])
        overlay = Image.fromarray(layer).resize(size, Image.Resampling.NEAREST)
        picture.paste(overlay, mask=overlay)
    boxes, labels = sample.get("boxes"), labels_in(sample)
    if isinstance(boxes, np.ndarray) and boxes.shape == (len(labels), 4) and (boxes < 2).all():
        for box, label in zip(boxes, labels, strict=True):
            centre, half = box[:2] * size, abs(box[2:]) * size / 2
            corners = [*(centre - half), *(centre + half)]
            ImageDraw.Draw(picture).rectangle(
                corners, outline=tuple(_COLOURS[label % 251]), width=2
            )
    return picture


def _as_rgb(value: Any) -> Any:
    """Return the value as an RGB array of uint8, or None if it does not look like an image."""
    if isinstance(value, EncodedImage):
        value = decode_image(value)
    elif isinstance(value, Image.Image):
        value = np.asarray(value.convert("RGB") if value.mode in ("P", "CMYK") else value)
    else:
        value = value.float().numpy() if hasattr(value, "is_cuda") else value
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or value.ndim < 2:
            return None
        while value.ndim > 3 and value.size:  # Take the first frame of a clip.
            value = value[0]
        if value.ndim == 3 and value.shape[0] < value.shape[2]:
            value = np.moveaxis(value, 0, 2)
        if not value.size or min(value.shape[:2]) < _SMALLEST_PICTURE:
            return None
    value = np.atleast_3d(value)
    value = value[:, :, :3] if value.shape[2] >= 3 else value[:, :, :1].repeat(3, 2)
    if value.dtype != np.uint8:
        value = np.nan_to_num(value.astype(np.float64), posinf=0, neginf=0)
        value = 255 * (value - value.min()) / (np.ptp(value) or 1)
    return np.ascontiguousarray(value, np.uint8)
