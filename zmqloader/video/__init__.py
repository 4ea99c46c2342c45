"""Decodes videos and folders of frames, for `StoreDataset(decoders=...)` or your own dataset.

- `Decode` decodes every frame.
- `RandomClip` chooses some frames, and decodes only what those need.

Both give a uint8 array of the shape (frames, height, width, 3). Video files need the video extra.
Importing this package does not import torch.
"""

# Users' pickles hold the paths of the classes here, and the names of their attributes.

from zmqloader.video._decoders import Decode, RandomClip

__all__ = ["Decode", "RandomClip"]
