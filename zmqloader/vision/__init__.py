"""Image decoders for `StoreDataset(decoders=...)`. Importing them imports no torch."""

from zmqloader.vision._crops import CenterCrop, RandomCrop, RandomResizedCrop
from zmqloader.vision._decode import Decode, Raw
from zmqloader.vision._normalize import normalize

__all__ = ["CenterCrop", "Decode", "RandomCrop", "RandomResizedCrop", "Raw", "normalize"]
