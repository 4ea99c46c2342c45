"""Converts a field's value to a description and blobs, and back to a value of the same type.

A description is a list that is stored as msgpack, and its first item names the kind of value.
Blobs are the bytes of arrays and images. docs/store-format.md lists every description.
"""

import functools
import io
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from PIL import Image

from zmqloader._store.images import LARGEST_IMAGE, ImageKind, StoredFile

LARGEST_RECORD = 1 << 30
DEEPEST_NESTING = 32
_PLAIN = bool, float, type(None)
_PNG_MODES = "1", "L", "LA", "P", "RGB", "RGBA"
_TIFF_MODES = "I", "I;16", "F", "CMYK"


class Unstorable(Exception):
    """A store cannot hold this value. The message completes the sentence "the field 'x' ..."."""


class EncodedImage(NamedTuple):
    """The bytes of an image file, which are stored as they are and decoded when they are read."""

    data: bytes
    kind: ImageKind = "image"  # Only the kind "image" is converted to RGB.
    exif: bool = True  # whether to apply the file's EXIF orientation

    def for_decoder(self) -> bytes:
        """Return the bytes for a decoder, as a StoredFile unless they are read as upright RGB."""
        if self.kind == "image" and self.exif:
            return self.data
        file = StoredFile(self.data)
        file.kind, file.exif = self.kind, self.exif
        return file


def check_size(size: int) -> None:
    """Raise Unstorable if `size` bytes are too many for one sample."""
    if size > LARGEST_RECORD:
        raise Unstorable(f"needs {size:,} bytes, and a sample's limit is {LARGEST_RECORD:,}")


class Encoder:
    """Describes values, and collects their blobs. `size` is what their sample has used already."""

    def __init__(self, size: int = 0) -> None:
        self.blobs: list[bytes] = []
        self.size = size  # the approximate size in bytes of the blobs and the descriptions
        self._offset = 0

    def describe(self, value: Any, depth: int = 0) -> list[Any]:
        """Return the value's description and keep its blobs, or raise Unstorable."""
        kind = type(value)
        if depth > DEEPEST_NESTING:
            raise Unstorable(f"is nested deeper than the limit of {DEEPEST_NESTING}")
        if kind is EncodedImage:
            return [value.kind, *[False] * (not value.exif), *self._add_blob(value.data)]
        if _is_plain(value) or kind in (str, bytes):
            self.add_size(len(value) if kind in (str, bytes) else 8)
            return ["value", value]
        if isinstance(value, np.ndarray | np.generic):
            return self._describe_array(value)
        if kind is int:
            return ["int", hex(value)]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind is list and all(map(_is_plain, value)):
            self.add_size(8 * len(value))
            return ["value", value]
        if isinstance(value, list | tuple):
            items = [self.describe(item, depth + 1) for item in value]
            return ["list" if isinstance(value, list) else "tuple", items]
        if isinstance(value, Mapping):
            return ["dict", [[self.describe(x, depth + 1) for x in pair] for pair in value.items()]]
        if kind is getattr(sys.modules.get("torch"), "Tensor", None):
            return self._describe_tensor(value)
        if isinstance(value, Image.Image):
            return ["pil", *self._add_blob(_save_losslessly(value))]
        raise Unstorable(
            f"holds a {kind.__name__}, which a store cannot. Use numbers, text, bytes, arrays, "
            "tensors or PIL images, in lists, tuples or dicts."
        )

    def _describe_array(self, value: Any) -> list[Any]:
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise Unstorable("holds a masked array. Store its data and its mask as two fields.")
        array = np.asarray(value)
        if array.dtype.kind == "T":  # StringDType
            self.add_size(array.nbytes)
            return ["strings", array.shape, array.ravel().tolist()]
        descr = _descr_of(array.dtype)
        check_size(self.size + array.nbytes)
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, descr, array.shape, *self._add_blob(array.tobytes())]

    def _describe_tensor(self, tensor: Any) -> list[Any]:
        torch = sys.modules["torch"]
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise Unstorable("holds a sparse, quantized or nested tensor. Make it a dense one.")
        check_size(self.size + tensor.nbytes)
        flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        data = flat.view(-1).view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return [
            "tensor",
            str(tensor.dtype).removeprefix("torch."),
            list(flat.shape),
            *self._add_blob(data),
        ]

    def _add_blob(self, blob: bytes) -> tuple[int, int]:
        """Keep a blob, and return its offset and size for the description."""
        self.add_size(len(blob))
        self.blobs.append(blob)
        self._offset += len(blob)
        return self._offset - len(blob), len(blob)

    def add_size(self, size: int) -> None:
        self.size += size
        check_size(self.size)


def _is_plain(value: Any) -> bool:
    """Return True for None, a bool or a number that msgpack can hold as it is."""
    return type(value) in _PLAIN or (type(value) is int and -(1 << 63) <= value < 1 << 64)


@functools.lru_cache(maxsize=256)
def _descr_of(dtype: np.dtype[Any]) -> Any:
    """Return the npy format's description of a dtype, or raise Unstorable if it has none."""
    if dtype.hasobject:
        raise Unstorable("holds an array of Python objects. Make it a plain array, or a list.")
    descr = dtype_to_descr(dtype)
    if descr_to_dtype(descr) != dtype:
        raise Unstorable(f"has the dtype {dtype}, which the npy format cannot describe")
    return descr


def _save_losslessly(image: Image.Image) -> bytes:
    """Return a PNG or TIFF file that gives back the same mode and pixels."""
    if image.mode not in _PNG_MODES + _TIFF_MODES:
        raise Unstorable(f"holds an image of mode {image.mode}. Convert it to RGB.")
    if not 0 < image.width * image.height <= LARGEST_IMAGE:
        raise Unstorable(f"holds an image that is empty, or over {LARGEST_IMAGE:,} pixels")
    output = io.BytesIO()
    if image.mode == "P":
        # With a short palette, Pillow would save too few bits of each index.
        image, palette = image.copy(), image.getpalette() or []
        image.putpalette(palette + [0] * (768 - len(palette)))
    if image.mode in _PNG_MODES:
        image.save(output, "PNG", compress_level=1)
    else:
        bare = image.copy()
        bare.info = {}
        bare.save(output, "TIFF")
    return output.getvalue()


def decode(description: list[Any], blobs: memoryview) -> Any:
    """Return the value that a description stands for. It is writable, and owns its memory."""
    match description:
        case ["value", value]:
            return value
        case [("array" | "scalar") as kind, descr, shape, offset, size]:
            dtype = descr_to_dtype(_restore_descr(descr))
            array = np.ndarray(shape, dtype, blobs[offset : offset + size]).copy()
            return array[()] if kind == "scalar" else array
        case [("image" | "mask" | "native") as kind, *exif, offset, size]:
            return EncodedImage(bytes(blobs[offset : offset + size]), kind, *exif)
        case [("list" | "tuple") as kind, items]:
            return (list if kind == "list" else tuple)(decode(item, blobs) for item in items)
        case ["dict", pairs]:
            return {decode(key, blobs): decode(value, blobs) for key, value in pairs}
        case ["int", digits]:
            return int(digits, 16)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["strings", shape, strings]:
            return np.array(strings, "T").reshape(shape)
        case ["tensor", dtype, shape, offset, size]:
            import torch

            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            if size:
                tensor.view(-1).view(torch.uint8).numpy().data[:] = blobs[offset : offset + size]
            return tensor
        case ["pil", offset, size]:
            with Image.open(io.BytesIO(blobs[offset : offset + size])) as image:
                return image.copy()
    raise ValueError(f"a field is of an unknown kind, {description[0]!r}. Upgrade zmqloader.")


def _restore_descr(descr: Any) -> Any:
    """Restore the tuples in a structured dtype's description, which msgpack turned into lists."""
    if isinstance(descr, str):
        return descr
    return [
        (name if isinstance(name, str) else tuple(name), _restore_descr(kind), *map(tuple, shape))
        for name, kind, *shape in descr
    ]
