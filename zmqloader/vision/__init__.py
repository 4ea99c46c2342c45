"""Decodes and crops images, for `StoreDataset(decoders=...)` or for your own dataset.

- `RandomResizedCrop`, `RandomCrop` and `CenterCrop` decode only as much as their crop needs.
- `Decode` decodes a whole image, and `Raw` returns its file undecoded.
- `normalize` converts a batch of uint8 images into a model's input, in the training loop.

Importing this package does not import torch.
"""

# A crop goes through these files in order: _crops.py chooses the area, _window.py cuts it out of a
# picture from _pictures.py, _jpeg.py decodes that area of a JPEG, and _resize.py resizes it.
# Users' pickles hold the paths of the classes here, and the names of their attributes.

from zmqloader.vision._crops import CenterCrop, RandomCrop, RandomResizedCrop
from zmqloader.vision._decode import Decode, Raw
from zmqloader.vision._normalize import normalize

__all__ = ["CenterCrop", "Decode", "RandomCrop", "RandomResizedCrop", "Raw", "normalize"]
