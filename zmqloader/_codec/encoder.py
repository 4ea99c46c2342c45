"""This module splits a batch into a msgpack description and contiguous buffers.

The description holds a list of the batch's arrays, and the structure around them. That is a
pickle, unless the batch is one array, or a list or a dict of arrays alone. Small arrays are inside
the description, and each large one is sent after it, as a Payload.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from zmqloader._base import torch_private
from zmqloader._codec import pickling
from zmqloader._codec.buffers import BufferPool, Bytes
from zmqloader._wire.sockets import CHUNK_SIZE

if TYPE_CHECKING:
    import torch

LARGEST_INLINE = 16 << 10  # an array of up to this many bytes goes inside the description
TENSOR_DTYPES = {
    np.dtype(name): name
    for name in (
        "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
        "float16 float32 float64 complex64 complex128"
    ).split()
}


@dataclass(slots=True)
class AsTensor:
    """An array that the trainer receives as a tensor, so that a worker needs no torch.

    Its dtype must be one of TENSOR_DTYPES.
    """

    array: NDArray[Any]


@dataclass(slots=True)
class Stack:
    """A tensor whose rows have not been copied together yet.

    They are copied one chunk at a time, as the tensor is sent. So sending starts at once, and a few
    buffers that stay in the CPU's cache do the work of one that is as large as the batch.
    """

    dtype: str
    shape: tuple[int, ...]
    row_size: int
    write: Callable[[slice, Bytes], object]  # copies those rows into that buffer

    @property
    def size(self) -> int:
        return self.shape[0] * self.row_size

    def pieces(self, buffer_pool: BufferPool) -> Iterator[Bytes]:
        """Yield the tensor's bytes in whole rows, about CHUNK_SIZE at a time."""
        count, step = self.shape[0], max(1, CHUNK_SIZE // self.row_size)
        for start in range(0, count, step):
            rows = min(step, count - start)
            piece = buffer_pool.take(rows * self.row_size)
            self.write(slice(start, start + rows), piece)
            yield piece


class Payload(NamedTuple):
    """The bytes of one large array.

    The pieces may be copied from the samples only as they are read, so read them before any more of
    the user's code runs.
    """

    size: int
    pieces: Iterable[Bytes]


def array_at(position: int) -> Any:
    """Stand for an array in a batch's pickle. The decoder replaces this with its own lookup."""
    raise NotImplementedError("only the batch decoder can resolve an array")


def encode_batch(batch: Any, buffer_pool: BufferPool) -> tuple[bytes, list[Payload]]:
    """Return a batch's description, and its large arrays.

    All their pieces belong to `buffer_pool`, so the dataset cannot change them while they are sent.
    """
    structure: int | list[str] | bytes | None = None
    items = [batch]
    if type(batch) is list:
        structure, items = len(batch), batch
    elif type(batch) is dict and all(type(key) is str and key.isascii() for key in batch):
        structure, items = list(batch), list(batch.values())
    if not (encoder := _Encoder(buffer_pool)).add_all(items):
        structure = (encoder := _Encoder(buffer_pool)).dumps(batch)
    return msgpack.packb((encoder.arrays, structure)), encoder.payloads


class _Encoder(pickling.Pickler):
    """A pickler that takes arrays and tensors out of the pickle, and lists them separately."""

    def __init__(self, buffer_pool: BufferPool) -> None:
        super().__init__()
        # Each is its kind, dtype and shape, and then its bytes or its position in `payloads`.
        self.arrays: list[tuple[str, str, tuple[int, ...], bytes | int]] = []
        self.payloads: list[Payload] = []
        self._buffer_pool = buffer_pool

    def add_all(self, items: list[Any]) -> bool:
        """List these tensors. If any needs a pickle, return False, and this encoder is spent."""
        kinds = Stack, AsTensor, getattr(sys.modules.get("torch"), "Tensor", None)
        for item in items:
            if type(item) not in kinds:
                return False
        for item in items:
            reduced = self.reducer_override(item)
            if reduced is NotImplemented or reduced[0] is not array_at:
                return False
        return len(set(map(id, items))) == len(items)  # A pickle keeps one that comes twice as one.

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Stack:
            payload = Payload(value.size, value.pieces(self._buffer_pool))
            return self._describe("tensor", value.dtype, value.shape, payload)
        if kind is AsTensor:
            array = value.array
            return self._add("tensor", TENSOR_DTYPES[array.dtype], array.shape, array)
        if kind is np.ndarray and value.dtype.kind in "biufcmMSU":
            return self._add("ndarray", value.dtype.str, value.shape, value)
        if "torch" in sys.modules and _is_dense_tensor(value):
            return self._reduce_tensor(value)
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: "torch.Tensor") -> Any:
        """Take out a tensor's elements. Torch would pickle its whole storage, even for a view."""
        torch = sys.modules["torch"]
        if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.__dict__:
            return torch_private.rebuild_tensor, torch_private.split_tensor(tensor)
        if tensor.ndim > 3 and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous():
            return torch.movedim, (tensor.movedim(1, -1), -1, 1)  # keeps channels_last
        return self._add("tensor", dtype_name(tensor), tuple(tensor.shape), _elements(tensor))

    def _add(self, kind: str, dtype: str, shape: tuple[int, ...], array: NDArray[Any]) -> Any:
        if array.nbytes <= LARGEST_INLINE:
            return self._describe(kind, dtype, shape, array.tobytes())
        return self._describe(kind, dtype, shape, Payload(array.nbytes, self._pieces(array)))

    def _describe(
        self, kind: str, dtype: str, shape: tuple[int, ...], data: bytes | Payload
    ) -> Any:
        """List an array, and return the call to `array_at` that stands for it in the pickle."""
        if isinstance(data, bytes):
            self.arrays.append((kind, dtype, shape, data))
        else:
            self.arrays.append((kind, dtype, shape, len(self.payloads)))
            self.payloads.append(data)
        return array_at, (len(self.arrays) - 1,)

    def _pieces(self, array: NDArray[Any]) -> Iterable[Bytes]:
        """Return an array's bytes in the BufferPool's memory, copying them there if need be."""
        if not array.flags.c_contiguous:
            buffer = self._buffer_pool.take(array.nbytes)
            buffer.view(array.dtype).reshape(array.shape)[...] = array
            return [buffer]
        flat = array.reshape(-1).view(np.uint8)
        if self._buffer_pool.has_lent(flat):
            return [flat]
        copy = Stack("uint8", flat.shape, 1, lambda rows, out: np.copyto(out, flat[rows]))
        return copy.pieces(self._buffer_pool)


def dtype_name(tensor: "torch.Tensor") -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _is_dense_tensor(value: Any) -> bool:
    """Return True for an ordinary tensor in host memory that has no pickling of its own."""
    torch, kind = sys.modules["torch"], type(value)
    if kind is not torch.Tensor and not (
        issubclass(kind, torch.Tensor)
        and kind.__reduce_ex__ in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    ):
        return False
    return (
        value.is_cpu
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def _elements(tensor: "torch.Tensor") -> NDArray[Any]:
    """Return a tensor's elements as a numpy array."""
    try:
        return tensor.numpy(force=True)
    except TypeError:  # numpy lacks this dtype, and any other of the same size will do
        same_size = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
        return tensor.resolve_conj().resolve_neg().view(same_size).numpy()
