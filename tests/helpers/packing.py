"""Makes sources, and packs them without starting a process."""

import contextlib
import io
import json
import shlex
import tarfile
import warnings
import zipfile

import h5py
import lmdb
import numpy as np
import pyarrow.parquet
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


def zipped(files, method=zipfile.ZIP_DEFLATED):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return output.getvalue()


def parquet(columns, features=None, **options):
    table, output = pyarrow.table(columns), io.BytesIO()
    if features:
        described = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": described})
    pyarrow.parquet.write_table(table, output, **options)
    return output.getvalue()


def hdf5(datasets, **options):
    output = io.BytesIO()
    with h5py.File(output, "w") as file:
        for name, data in datasets.items():
            file.create_dataset(name, data=data, **options)
    return output.getvalue()


def coco(files, annotations, categories=((3, "cart"), (7, "kite")), size=(32, 24)):
    """The images' ids are their positions."""
    sizes = dict(zip(("width", "height"), size, strict=True))
    content = {
        "images": [{"id": n, "file_name": name, **sizes} for n, name in enumerate(files)],
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for number, name in categories],
    }
    return json.dumps(content)


def write_lmdb(path, items):
    path.mkdir(parents=True)
    with lmdb.open(str(path), lock=False) as environment, environment.begin(write=True) as writing:
        for key, value in items.items():
            writing.put(key if isinstance(key, bytes) else key.encode(), value)


def sources(dataset):
    return [dataset.source(index) for index in range(len(dataset))]


def commands_in(message):
    """Return the source and the added options of each command that a refusal offers."""
    commands = [shlex.split(line) for line in message.splitlines() if line.startswith("  zmq")]
    return [(words[2], words[5:]) for words in commands]
