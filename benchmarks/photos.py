"""The folder of photographs that the image benchmarks read, and the stores made from it."""

import argparse
import hashlib
import math
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from contenders.harness import photographs

PACKING = {
    "plain": [],
    "tiled": ["--tile"],
    "small": ["--max-side=500", "--quality=90"],
    "decoded": ["--max-side=500", "--decoded"],
}
# By fingerprint, so that a page names a source only for the very files that came from it.
SOURCES = {
    "668cc73fa6b8392c": "ImageNet photographs from EliSchwartz/imagenet-sample-images on GitHub",
}
MADE_UP = "made-up-"  # how the name of a made-up picture starts
MADE_UP_PHOTOS = 240
MOST_PHOTOS = 1000  # so that packing a whole dataset does not use up a budget of time


def worker_counts() -> list[int]:
    """Return all cores but two for the trainer, up to 16, and a half and a quarter of that."""
    from zmqloader._base.cpus import usable_cpus

    most = min(16, max(2, usable_cpus() - 2)) // 2 * 2
    return sorted({most, most // 2, (most + 3) // 4}, reverse=True)


def make_up_photos(folder: Path, count: int) -> None:
    """Write JPEG files of noise at several scales, about as large as ImageNet's photographs."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for number in range(count):
        width, height = (375, 500) if number % 4 == 0 else (500, 375)
        pixels = np.zeros((height, width, 3), np.float32)
        for scale, weight in (64, 0.55), (8, 0.25), (2, 0.1), (1, 0.1):
            noise = rng.integers(0, 256, (height // scale, width // scale, 3), np.uint8)
            pixels += np.float32(weight) * np.asarray(
                Image.fromarray(noise).resize((width, height))
            )
        picture = Image.fromarray(pixels.astype(np.uint8))
        picture.save(folder / f"{MADE_UP}{number}.jpg", quality=90, subsampling=0)


def copy_some(source: Path, folder: Path, most: int) -> int:
    """Copy up to `most` photographs, from all over `source`, and return how many."""
    paths = photographs(source)
    chosen = paths[:: max(1, math.ceil(len(paths) / most))]
    for number, path in enumerate(chosen):
        shutil.copyfile(path, folder / f"{number}.jpg")
    return len(chosen)


def photo_folder(text: str) -> Path:
    """The type of a --photos option."""
    if not text or not photographs(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder that holds JPEG files")
    return Path(text).resolve()


def describe_photos(folder: Path) -> str:
    paths = list(map(Path, photographs(folder)))
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in paths)
    fingerprint = hashlib.sha256(b"".join(digests)).hexdigest()[:16]
    what = SOURCES.get(fingerprint, f"JPEG files of unrecorded source (fingerprint {fingerprint})")
    if all(path.name.startswith(MADE_UP) for path in paths):
        what = "**made-up pictures** of noise, which may not decode as fast as real photographs do"
    size = statistics.mean(path.stat().st_size for path in paths)
    return f"The folder holds {len(paths):,} {what}, with a mean size of {size / 1000:,.0f} KB."


def pack_photos(folder: Path, store: Path, kind: str, layout: str = "flat") -> str:
    """Make a store of a kind in PACKING, and return what `zmqloader pack` printed."""
    command = [sys.executable, "-m", "zmqloader", "pack", folder, store, f"--layout={layout}"]
    command += ["--overwrite", *PACKING[kind]]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
