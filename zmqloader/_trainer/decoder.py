"""Puts a received batch together again, around the buffers that it was received into."""

import ctypes
import io
import pickle
from typing import Any

import msgpack
import numpy as np
import torch

from zmqloader._trainer.memory import Buffer
from zmqloader._wire.encoder import array_at
from zmqloader._wire.messages import ProtocolError

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


def decode_batch(description: bytes, buffers: list[Buffer], pinned: bool) -> Any:
    specs, structure = msgpack.unpackb(description)
    arrays = []
    for kind, dtype, shape, data in specs:
        if kind == "tensor":
            arrays.append(_tensor(_DTYPES[dtype], shape, data, buffers, pinned))
        elif isinstance(data, bytes):
            arrays.append(np.ndarray(shape, dtype, data).copy())
        else:
            arrays.append(np.asarray(buffers[data]).view(dtype).reshape(shape))
    unpickler = _Unpickler(io.BytesIO(structure))
    unpickler.arrays = arrays
    return unpickler.load()


def _tensor(
    dtype: torch.dtype, shape: list[int], data: bytes | int, buffers: list[Buffer], pinned: bool
) -> Any:
    if isinstance(data, int):
        return torch.as_tensor(buffers[data], device="cpu").view(dtype).view(shape)
    tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
    if tensor.nbytes != len(data):
        raise ProtocolError("an array's bytes do not match its shape")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


class _Unpickler(pickle.Unpickler):
    arrays: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == array_at.__name__ and module == array_at.__module__:
            return self.arrays.__getitem__
        return super().find_class(module, name)
