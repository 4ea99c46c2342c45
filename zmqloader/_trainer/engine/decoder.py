"""Rebuilds a received batch around the buffers that it was received into.

This reverses `_codec/encoder.py`. Arrays use those buffers as their memory wherever that is safe.
"""

import ctypes
import io
import math
import pickle
import re
from typing import Any

import msgpack
import numpy as np
import torch

from zmqloader._codec.encoder import TENSOR_DTYPES, array_at
from zmqloader._trainer.engine.memory import Buffer, PinnedMemory
from zmqloader._wire.messages import ProtocolError

_DTYPES = {
    name: value
    for name, value in vars(torch).items()
    if isinstance(value, torch.dtype) and not name.startswith("q")  # quantized ones are pickled
}
_AS_NUMPY = {_DTYPES[name]: dtype for dtype, name in TENSOR_DTYPES.items()}  # quicker to view
_NUMPY_DTYPE = re.compile(r"[<>|][biufcmMSU]\d+(\[\w+\])?", re.ASCII)


def decode_batch(description: bytes, buffers: list[Buffer], pinned: PinnedMemory | None) -> Any:
    """`pinned` is where the buffers came from, if they are pinned."""
    arrays, structure = decode_arrays(description, buffers, pinned)
    if structure is None and len(arrays) == 1:
        return arrays[0]
    if structure == len(arrays):
        return arrays
    if type(structure) is list and list(map(type, structure)) == [str] * len(arrays):
        return dict(zip(structure, arrays, strict=True))
    if type(structure) is not bytes:
        raise ProtocolError("a batch's structure does not match its arrays")
    unpickler = _Unpickler(io.BytesIO(structure))
    unpickler.arrays = arrays
    return unpickler.load()


def decode_arrays(
    description: bytes, buffers: list[Buffer], pinned: PinnedMemory | None
) -> tuple[list[Any], Any]:
    """Return the arrays, and the structure around them."""
    try:
        specs, structure = msgpack.unpackb(description)
        return [_array(buffers, pinned, *spec) for spec in specs], structure
    except (LookupError, TypeError, ValueError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a batch's description is malformed: {error!r}") from None


def _array(
    buffers: list[Buffer],
    pinned: PinnedMemory | None,
    kind: str,
    name: str,
    shape: list[int],
    data: bytes | int,
) -> Any:
    """Check one array's description, and build it. `data` is its bytes or its buffer's number."""
    if kind != "tensor" and not _NUMPY_DTYPE.fullmatch(name):  # objects would be raw pointers
        raise ValueError(f"{name!r} is not a plain dtype")
    dtype: Any = _DTYPES[name] if kind == "tensor" else np.dtype(name)
    for length in shape:
        if type(length) is not int or length < 0:
            raise ValueError("a shape is not a list of lengths")
    size = len(data if isinstance(data, bytes) else buffers[data])
    if math.prod(shape) * dtype.itemsize != size or not (size or _is_modest(shape)):
        raise ValueError("an array's bytes do not match its shape")
    if kind == "tensor":
        return _tensor(dtype, shape, data, buffers, pinned)
    if isinstance(data, bytes):
        return np.ndarray(shape, dtype, data).copy()
    array = np.asarray(buffers[data]).view(dtype).reshape(shape)
    # Torch does not track a copy from a slice of a numpy array, so it would reuse a pinned block
    # while the GPU still reads it.
    return array.copy() if pinned else array


def _is_modest(empty_shape: list[int]) -> bool:
    """Return True if an array's strides fit in 64 bits, as they must even if it is empty."""
    return math.prod(filter(None, empty_shape)) < 1 << 56


def _tensor(
    dtype: torch.dtype,
    shape: list[int],
    data: bytes | int,
    buffers: list[Buffer],
    pinned: PinnedMemory | None,
) -> Any:
    if isinstance(data, int):
        if (
            isinstance(buffer := buffers[data], np.ndarray)
            and dtype in _AS_NUMPY
            and len(shape) < 32
        ):
            return torch.from_numpy(buffer.view(_AS_NUMPY[dtype]).reshape(shape))
        return torch.as_tensor(buffers[data], device="cpu").view(dtype).view(shape)
    tensor = pinned.empty(shape, dtype) if pinned else torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


class _Unpickler(pickle.Unpickler):
    """Loads a batch's structure, and puts the decoded arrays in the places marked for them."""

    arrays: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == array_at.__name__ and module == array_at.__module__:
            return self.arrays.__getitem__
        return super().find_class(module, name)
