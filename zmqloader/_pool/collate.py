"""Torch's default collation, stacking straight into the buffers that will be sent.

The common cases need only numpy. All others go to torch, so results and errors are always its own.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zmqloader._wire.buffers import SMALLEST_POOLED, Bytes
from zmqloader._wire.encoder import TENSOR_DTYPES, AsTensor, Stack, dtype_name

_NUMBER_DTYPES: dict[type, np.dtype[Any]] = {
    bool: np.dtype(np.bool_),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    **{dtype.type: dtype for dtype in TENSOR_DTYPES},
}
_UNUSUAL = object()


class Collator:
    def __init__(self, finish: Callable[[AsTensor | Stack], Any] = lambda tensor: tensor) -> None:
        """Tensors are left for the encoder to make, unless `finish` makes them."""
        self._finish = finish

    def __call__(self, samples: Sequence[Any]) -> Any:
        if len(set(map(type, samples))) == 1 and not _has_custom_rule(type(samples[0])):
            batch = self._collate_alike(samples)
            if batch is not _UNUSUAL:
                return batch
        from torch.utils.data import default_collate

        return default_collate(samples)  # type: ignore[arg-type]

    def _collate_alike(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        kind = type(first)
        if kind is np.ndarray:
            return self._stack_arrays(samples)
        if kind in _NUMBER_DTYPES:
            try:
                return self._finish(AsTensor(np.array(samples, _NUMBER_DTYPES[kind])))
            except OverflowError:
                return _UNUSUAL
        if kind is str or kind is bytes:
            return samples
        if kind is dict:
            return {key: self([sample[key] for sample in samples]) for key in first}
        is_namedtuple = isinstance(first, tuple) and hasattr(first, "_fields")
        if (kind is tuple or kind is list or is_namedtuple) and len(set(map(len, samples))) == 1:
            columns = [self(column) for column in zip(*samples, strict=True)]
            return kind(*columns) if is_namedtuple else columns
        if "torch" in sys.modules and kind is sys.modules["torch"].Tensor:
            return self._stack_tensors(samples)
        return _UNUSUAL

    def _stack_arrays(self, arrays: Sequence[NDArray[Any]]) -> Any:
        shape, dtype = arrays[0].shape, arrays[0].dtype
        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        if native not in TENSOR_DTYPES or any(a.shape != shape or a.dtype != dtype for a in arrays):
            return _UNUSUAL
        row_size = arrays[0].nbytes
        if len(arrays) * row_size < SMALLEST_POOLED:
            return self._finish(AsTensor(np.array(arrays, native)))

        def write(rows: slice, out: Bytes) -> None:
            stacked = out.view(native).reshape(-1, *shape)
            for position, array in enumerate(arrays[rows]):
                stacked[position] = array

        return self._finish(Stack(TENSOR_DTYPES[native], (len(arrays), *shape), row_size, write))

    def _stack_tensors(self, tensors: Sequence[Any]) -> Any:
        torch, first = sys.modules["torch"], tensors[0]
        if first.layout is not torch.strided or first.is_nested or first.is_quantized:
            return _UNUSUAL
        shape, dtype = first.shape, first.dtype
        if len(tensors) * first.nbytes < SMALLEST_POOLED or any(
            t.shape != shape or t.dtype is not dtype or t.requires_grad or not t.is_cpu
            for t in tensors
        ):
            return torch.stack(tensors)

        def write(rows: slice, out: Bytes) -> None:
            torch.stack(tensors[rows], out=torch.from_numpy(out).view(dtype).view(-1, *shape))

        return self._finish(Stack(dtype_name(first), (len(tensors), *shape), first.nbytes, write))


def _has_custom_rule(kind: type) -> bool:
    """Whether the user has told torch's `default_collate_fn_map` how to collate this type."""
    module = sys.modules.get("torch.utils.data._utils.collate")
    rule = module and module.default_collate_fn_map.get(kind)
    return bool(module and rule and getattr(rule, "__module__", None) != module.__name__)
