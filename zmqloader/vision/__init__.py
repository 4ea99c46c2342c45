"""Decodes and crops images, for `StoreDataset(decoders=...)` or for your own dataset.

- `RandomResizedCrop`, `RandomCrop` and `CenterCrop` decode only as much as their crop needs.
- `Decode` decodes a whole image, and `Raw` returns its file undecoded.
- `ImageFolder` reads a store in place of torchvision's class of that name.
- `normalize` converts a batch of uint8 images into a model's input, in the training loop.

Importing this package does not import torch.
"""

# A crop goes through these files in order: _crops.py chooses the area, _window.py cuts it out of a
# picture from _pictures.py, _jpeg.py decodes that area of a JPEG, and _resize.py resizes it.
# Users' pickles hold the paths of the classes here, and the names of their attributes.

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zmqloader.vision._crops import CenterCrop, RandomCrop, RandomResizedCrop
from zmqloader.vision._decode import Decode, Raw
from zmqloader.vision._normalize import normalize

if TYPE_CHECKING:
    from zmqloader._image_folder import ImageFolder

__all__ = [
    "CenterCrop", "Decode", "ImageFolder", "RandomCrop", "RandomResizedCrop", "Raw", "normalize",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name != "ImageFolder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("zmqloader._image_folder").ImageFolder  # Its base class imports this.
