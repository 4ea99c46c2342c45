"""Decodes sound, for `StoreDataset(decoders=...)` or for your own dataset.

- `Decode` decodes a whole file.
- `RandomCrop` chooses a window, and decodes only what that needs.

Both give a float32 array of the shape (channels, frames). They need the audio extra, and not torch.
"""

# Users' pickles hold the paths of the classes here, and the names of their attributes.

from zmqloader.audio._decoders import Decode, RandomCrop

__all__ = ["Decode", "RandomCrop"]
