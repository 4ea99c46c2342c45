"""The JPEG decoders and resizers that were candidates, each alone on one core.

It needs the `bench` and `dev` extras.
"""

import argparse
import io
import random
import sys
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import cv2
import imagecodecs
import kornia_rs
import numpy as np
import pic_scale
import simplejpeg
from contenders.harness import SIDE, photographs, random_box
from photos import describe_photos, photo_folder
from PIL import Image
from section import (
    listed,
    print_heading,
    print_table,
    print_targets,
    print_text,
)

from zmqloader.vision._resize import Filter

SIZE = SIDE, SIDE
REPEATS, MOST_FILES = 5, 500
USED = "simplejpeg", "cykooz.resizer"
PACKAGES = "pillow simplejpeg opencv-python-headless imagecodecs cykooz-resizer pic-scale kornia-rs"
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


def race(functions: dict[str, Callable], inputs: Sequence) -> list[list[str]]:
    best = {name: np.full(len(inputs), np.inf) for name in functions}
    for _ in range(REPEATS):
        for position, value in enumerate(inputs):
            for name in random.sample(list(functions), len(functions)):
                start = time.process_time()
                functions[name](value)
                best[name][position] = min(best[name][position], time.process_time() - start)
    rows = []
    for name, function in functions.items():
        levels = [np.abs(function(x).astype(int) - functions["Pillow"](x)).mean() for x in inputs]
        speed = best["Pillow"].mean() / best[name].mean()
        label, micros = f"**{name}**" if name in USED else name, best[name].mean() * 1e6
        rows.append([label, f"{micros:,.0f}", f"{speed:.2f}", f"{np.mean(levels):.2f}"])
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=photo_folder, required=True, help="a folder of JPEG files")
    photos = parser.parse_args().photos
    files = [Path(path).read_bytes() for path in photographs(photos)[:MOST_FILES]]
    cv2.setNumThreads(0)
    random.seed(0)
    decoding, crops = race(DECODERS, files), []
    for image in map(DECODERS["Pillow"], files):
        left, top, width, height = random_box(*image.shape[1::-1])
        crops.append(image[top : top + height, left : left + width].copy())
    resizing = race(RESIZERS, crops)

    print_heading("The libraries")
    print_text(f"""
        This benchmark times the JPEG decoders and resizers that zmqloader could use, each alone on
        one core. zmqloader uses those in bold. {describe_photos(photos)} Each library handles each
        of {len(files):,} images {REPEATS} times, and the libraries take turns in a random order. A
        time is the mean, over the images, of the lowest CPU time for each. The last column is the
        mean difference from Pillow's pixels, in levels out of 255.

        The versions are {listed(f"{name} {version(name)}" for name in PACKAGES.split())}.
    """)
    header = ["library", "µs", "speed ÷ Pillow", "levels from Pillow"]
    print_table("These libraries decode a whole file:", header, decoding)
    print_table(f"These libraries resize a random crop to {SIDE} by {SIDE}:", header, resizing)
    return print_targets({})


if __name__ == "__main__":
    sys.exit(main())
