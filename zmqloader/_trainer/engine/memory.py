"""Allocates the host memory that batches are received into, either ordinary or pinned."""

import ctypes
import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import torch

from zmqloader._base.errors import ZmqLoaderError, warn
from zmqloader._codec.buffers import BufferPool, Bytes

Buffer: TypeAlias = Bytes | torch.Tensor  # a flat array of bytes

_RELAXED_CAPTURE_MODE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class PlainMemory:
    """Allocates ordinary memory, and reuses a buffer once its batch has been dropped."""

    pinned = False

    def __init__(self) -> None:
        self._pool = BufferPool()

    def allocate(self, size: int) -> Buffer:
        return self._pool.take(size)

    def trim(self) -> None:
        self._pool.trim()

    def prepare_thread(self) -> None:
        pass


class PinnedMemory:
    """Allocates pinned memory from torch's caching allocator, and keeps no buffer itself.

    The user's `non_blocking` copies may still be reading a batch after they have dropped it. Only
    torch knows of those copies, and it protects a block only when the block is freed.
    """

    pinned = True

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, size: int) -> Buffer:
        return self.empty((size,), torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        try:
            with selected(self._device):
                return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
        except RuntimeError as error:
            raise cannot_pin(math.prod(shape) * dtype.itemsize, error) from None

    def trim(self) -> None:
        pass

    def prepare_thread(self) -> None:
        """Let a background thread pin memory. Call it on that thread before it allocates."""
        # Without this, every rank's thread would start a context on the first GPU.
        torch.get_device_module(self._device).set_device(self._device)
        if self._device.type == "cuda" and torch.version.cuda:
            _allow_calls_during_graph_capture()


def selected(device: torch.device) -> AbstractContextManager[None]:
    """Make a GPU current for a while, and then go back without opening a context on the other.

    Any thread may take batches, and the first GPU is current on a thread that has chosen none.
    """
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()


def cannot_pin(size: int, error: RuntimeError) -> ZmqLoaderError:
    return ZmqLoaderError(
        f"cannot pin {size:,} bytes for a batch. Lower batch_size, prefetch_factor or "
        f"num_workers, or use neither pin_memory nor device. Torch says: {error}"
    )


def _allow_calls_during_graph_capture() -> None:
    """Let this thread pin memory while another thread captures a CUDA graph.

    By default CUDA refuses the allocation and spoils the capture. Torch has no call for this.
    """
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))


Memory: TypeAlias = PlainMemory | PinnedMemory


def pinning_device(pin_memory: bool, target: torch.device | None) -> torch.device | None:
    """Return the accelerator to pin memory for, if any. Warn if `pin_memory` has no effect."""
    if target is not None and target.type == "cuda":
        return with_index(target)
    if not pin_memory:
        return None
    accelerator = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    )
    if accelerator is None or accelerator.type == "mps":
        warn(
            "'pin_memory' argument is set as true but no accelerator is found that can use it, "
            "so batches stay in ordinary memory."
        )
        return None
    return with_index(accelerator)


def with_index(device: torch.device) -> torch.device:
    """Return the device with an index, which is the current device's if it had none."""
    if device.index is not None:
        return device
    return torch.device(device.type, torch.get_device_module(device).current_device())
