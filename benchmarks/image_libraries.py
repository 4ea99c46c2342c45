"""The JPEG decoders and resizers that were candidates, each alone on one core.

It needs the `bench` and `dev` extras. A time is the mean, over the images, of each one's best of 5.
"""

import argparse
import io
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import imagecodecs
import kornia_rs
import numpy as np
import pic_scale
import simplejpeg
from common import print_table
from contenders.harness import SIDE, photographs, random_box
from PIL import Image

from zmqloader.vision._resize import Filter

SIZE = SIDE, SIDE
DECODERS = {
    "Pillow": lambda data: np.asarray(Image.open(io.BytesIO(data)).convert("RGB")),
    "simplejpeg": simplejpeg.decode_jpeg,
    "OpenCV": lambda data: cv2.imdecode(
        np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    ),
    "imagecodecs": lambda data: imagecodecs.jpeg8_decode(data, outcolorspace="RGB"),
}
RESIZERS = {
    "Pillow": lambda a: np.asarray(Image.fromarray(a).resize(SIZE, Image.Resampling.BILINEAR)),
    "cykooz.resizer": lambda a: Filter().resize(a, (0, 0, a.shape[1], a.shape[0]), SIZE),
    "pic-scale": lambda a: np.asarray(
        pic_scale.resize(Image.fromarray(a), SIZE, pic_scale.Resampling.BILINEAR)
    ),
    "kornia-rs, bicubic": lambda a: np.asarray(kornia_rs.imgproc.resize(a, SIZE, "bicubic")),
    "OpenCV, area": lambda a: cv2.resize(a, SIZE, interpolation=cv2.INTER_AREA),
    "OpenCV, linear (no antialiasing)": lambda a: cv2.resize(a, SIZE),
}


def race(title: str, functions: dict[str, Callable], inputs: Sequence) -> None:
    best = {name: np.full(len(inputs), np.inf) for name in functions}
    for _ in range(5):
        for position, value in enumerate(inputs):
            for name in random.sample(list(functions), len(functions)):
                start = time.process_time()
                functions[name](value)
                best[name][position] = min(best[name][position], time.process_time() - start)
    rows = []
    for name, function in functions.items():
        levels = [np.abs(function(x).astype(int) - functions["Pillow"](x)).mean() for x in inputs]
        speed = best["Pillow"].mean() / best[name].mean()
        rows.append(
            [name, f"{best[name].mean() * 1e6:,.0f}", f"{speed:.2f}", f"{np.mean(levels):.2f}"]
        )
    print_table(title, ["library", "µs", "speed ÷ Pillow", "levels from Pillow"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG files")
    files = [Path(path).read_bytes() for path in photographs(parser.parse_args().photos)[:500]]
    cv2.setNumThreads(0)
    random.seed(0)
    race("Decoding a whole file", DECODERS, files)
    crops = []
    for image in map(DECODERS["Pillow"], files):
        left, top, width, height = random_box(*image.shape[1::-1])
        crops.append(image[top : top + height, left : left + width].copy())
    race("Resizing a random crop to 224", RESIZERS, crops)


if __name__ == "__main__":
    main()
