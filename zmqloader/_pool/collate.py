"""Torch's default collation, stacking straight into the buffers that will be sent.

The common cases need only numpy. All others go to torch, so results and errors are always its own.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zmqloader._wire.buffers import SMALLEST_POOLED, Bytes
from zmqloader._wire.encoder import TENSOR_DTYPES

_NUMBER_DTYPES: dict[type, np.dtype[Any]] = {
    bool: np.dtype(np.bool_),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    **{dtype.type: dtype for dtype in TENSOR_DTYPES},
}
_UNUSUAL = object()


class Collator:
    def __init__(
        self, allocate: Callable[[int], Bytes], to_tensor: Callable[[NDArray[Any]], Any]
    ) -> None:
        self._allocate = allocate
        self._to_tensor = to_tensor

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
                return self._to_tensor(np.array(samples, _NUMBER_DTYPES[kind]))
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
        size = len(arrays) * arrays[0].nbytes
        if size < SMALLEST_POOLED:
            return self._to_tensor(np.array(arrays, native))
        stacked = self._allocate(size).view(native).reshape(len(arrays), *shape)
        for position, array in enumerate(arrays):
            stacked[position] = array
        return self._to_tensor(stacked)

    def _stack_tensors(self, tensors: Sequence[Any]) -> Any:
        torch, first = sys.modules["torch"], tensors[0]
        if first.layout is not torch.strided or first.is_nested or first.is_quantized:
            return _UNUSUAL
        size = len(tensors) * first.nbytes
        if (
            size < SMALLEST_POOLED
            or not first.is_cpu
            or any(t.dtype is not first.dtype or t.requires_grad for t in tensors)
        ):
            return torch.stack(tensors)
        out = torch.from_numpy(self._allocate(size)).view(first.dtype)
        return torch.stack(tensors, out=out.view(len(tensors), *first.shape))


def _has_custom_rule(kind: type) -> bool:
    """Whether the user has told torch's `default_collate_fn_map` how to collate this type."""
    module = sys.modules.get("torch.utils.data._utils.collate")
    rule = module and module.default_collate_fn_map.get(kind)
    return bool(module and rule and getattr(rule, "__module__", None) != module.__name__)
