"""Decodes a stored image to upright RGB."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps


def decode_image(data: bytes) -> NDArray[np.uint8]:
    with Image.open(io.BytesIO(data)) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):
            # Pillow's own conversion clips 16-bit grey to white.
            grey = (np.asarray(image) >> 8).astype(np.uint8)
            return np.repeat(grey[:, :, None], 3, axis=2)
        if image.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no fixed range to map to 8-bit RGB")
        if image.mode == "P" and "transparency" in image.info:
            return np.array(image.convert("RGBA").convert("RGB"))
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))
