"""The folder of photographs that the image benchmarks read, and the stores made from it."""

import argparse
import hashlib
import statistics
import subprocess
import sys
from pathlib import Path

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
    size = statistics.mean(path.stat().st_size for path in paths)
    return f"The folder holds {len(paths):,} {what}, with a mean size of {size / 1000:,.0f} KB."


def pack_photos(folder: Path, store: Path, kind: str, layout: str = "flat") -> str:
    """Make a store of a kind in PACKING, and return what `zmqloader pack` printed."""
    command = [sys.executable, "-m", "zmqloader", "pack", folder, store, f"--layout={layout}"]
    command += ["--overwrite", *PACKING[kind]]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
