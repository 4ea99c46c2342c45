"""Image decoders for `StoreDataset(decoders=...)`. They import no torch."""

from zmqloader.vision._decode import Decode

__all__ = ["Decode"]
