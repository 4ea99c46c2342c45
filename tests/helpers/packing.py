"""Makes sources, and packs them without starting a process."""

import contextlib
import io
import tarfile
import warnings

import numpy as np
import pytest
from PIL import Image

from zmqloader import StoreDataset, StoreError
from zmqloader._cli.pack import pack


def png(shade=1, size=(6, 4)):
    return encoded(Image.new("RGB", size, (shade, 0, 255)))


def encoded(image, form="PNG", **options):
    output = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        output, form, **options
    )
    return output.getvalue()


def npy(array):
    output = io.BytesIO()
    np.save(output, array)
    return output.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def write_files(folder, files):
    """`files` maps names to content. In a list, each is an image whose red is its position."""
    if not isinstance(files, dict):
        files = {name: png(shade) for shade, name in enumerate(files)}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def shades(dataset):
    return [int(sample["image"][0, 0, 0]) for sample in dataset]


def column(dataset, field):
    return [sample[field] for sample in dataset]


class Packer:
    def __init__(self, folder):
        self.source, self.store = folder / "source", folder / "store"
        self.source.mkdir()
        self.output = ""

    def __call__(self, files=(), *options, source="."):
        write_files(self.source, files)
        arguments = [self.source / source, self.store, "--overwrite", *options]
        output = io.StringIO()
        with warnings.catch_warnings(), contextlib.redirect_stdout(output):
            pack.main(list(map(str, arguments)), standalone_mode=False)
        self.output = output.getvalue()
        return StoreDataset(self.store)

    def error(self, *arguments, **keywords):
        existed = self.store.exists()
        with pytest.raises(StoreError) as caught:
            self(*arguments, **keywords)
        assert self.store.exists() == existed
        assert not list(self.store.parent.glob(".*"))
        return str(caught.value)


def photo(width, height, seed=0):
    """Smooth shapes in all channels, with grain, so that any shift or swap shows."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (height // 9 + 2, width // 9 + 2, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + rng.normal(0, 8, smooth.shape)).clip(0, 255).astype(np.uint8))


def jpeg(width, height, seed=0, quality=92, **options):
    return encoded(photo(width, height, seed), "JPEG", quality=quality, **options)


def tar(files, compression=""):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode=f"w:{compression}") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return output.getvalue()
