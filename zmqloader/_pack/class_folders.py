"""Images in one folder per class, labelled as torchvision's ImageFolder labels them."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from PIL import UnidentifiedImageError

from zmqloader._errors import StoreError
from zmqloader._pack.files import is_hidden
from zmqloader._pack.source import BadFile, Entry, Source
from zmqloader._store.images import decode_image
from zmqloader._store.records import EncodedImage

_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "avif bmp gif jfif jp2 jpe jpeg jpg mpo pbm pgm png pnm ppm tif tiff webp".split()
)
_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?)[-_ ]?(\d*|set|data|images)", re.I)


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def class_folders(root: Path, files: list[str]) -> Source:
    images = [name for name in files if is_image(name) and "/" in name]
    if not images:
        raise StoreError(
            f"the images in {root} are not in class folders. Put them in one folder per class, "
            f"such as {root / 'cat'} and {root / 'dog'}."
        )
    # An empty folder keeps its label, so that splits with the same folders agree on labels.
    classes = sorted(p.name for p in root.iterdir() if p.is_dir() and not is_hidden(p.name))
    splits = [name for name in classes if _SPLIT.fullmatch(name)]
    # "train" alone may be a class of vehicle, so that name needs folders beneath it to count.
    with_own_images = {name.partition("/")[0] for name in images if name.count("/") == 1}
    if len(splits) > 1 or splits == classes or not with_own_images.issuperset(splits):
        raise StoreError(
            f"{root} holds splits ({', '.join(splits)}), not classes. "
            f"Pack each one to a store of its own, starting with {root / splits[0]}."
        )
    labels = {name: label for label, name in enumerate(classes)}
    return Source(
        layout=f"images in {len(classes)} class folders",
        count=len(images),
        entries=(
            Entry(name, partial(_load, root, name, labels[name.partition("/")[0]]))
            for name in images
        ),
        classes=classes,
        ignored=sorted(set(files).difference(images)),
    )


def _load(root: Path, name: str, label: int) -> dict[str, Any]:
    try:
        data = (root / name).read_bytes()
        decode_image(data)
    except UnidentifiedImageError:
        raise BadFile("not an image in any known format") from None
    except Exception as error:  # Pillow's decoders fail with many types
        raise BadFile(str(error)) from None
    return {"image": EncodedImage(data), "label": label}
