"""This module is torch's default collation, stacking straight into the buffers that will be sent.

The common cases need only numpy. All others are passed to torch, so the results and the errors are
always the same as torch's.
"""

import copy
import os
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from zmqloader._base import torch_private
from zmqloader._codec.buffers import SMALLEST_POOLED, BufferPool, Bytes, Rows
from zmqloader._codec.encoder import TENSOR_DTYPES, AsTensor, Stack, dtype_name

_NUMBER_DTYPES: dict[type, np.dtype[Any]] = {
    bool: np.dtype(np.bool_),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    **{dtype.type: dtype for dtype in TENSOR_DTYPES},
}
_ARRAYS = (np.ndarray, np.memmap)
_DICTS = (dict, OrderedDict, defaultdict)
_LEAVE_TO_TORCH = object()  # returned in place of a batch that only torch can collate
# For each block of `any_strides_accepted` that is running, the rule that torch had before it.
_previous_rules: list[Any] = []
_rules_lock: Any = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_rules_lock._at_fork_reinit)


class Collator:
    """Collates samples as torch's `default_collate` does, without importing torch if it can.

    It describes most tensors as an AsTensor or a Stack, and passes each to `finish`. A worker
    leaves them as they are, for the encoder to send. A trainer's `finish` makes the tensors.
    """

    def __init__(
        self,
        buffer_pool: BufferPool | None = None,
        finish: Callable[[AsTensor | Stack], Any] = lambda tensor: tensor,
    ) -> None:
        self.rows = Rows(buffer_pool or BufferPool())
        self._finish = finish

    def __call__(self, samples: Sequence[Any]) -> Any:
        kinds = set(map(type, samples)) if isinstance(samples, list | tuple) else set()
        if len(kinds) == 1 and not _has_custom_rule(*kinds):
            batch = self._collate_same_type(samples)
            if batch is not _LEAVE_TO_TORCH:
                return batch
        from torch.utils.data import default_collate

        return default_collate(samples)  # type: ignore[arg-type]

    def as_tensor(self, array: NDArray[Any]) -> Any:
        """Return what stands for a tensor in a batch, given the array that holds its rows."""
        return self._finish(AsTensor(array))

    def convert(self, sample: Any) -> Any:
        """Convert one sample as DataLoader does when `batch_size` is None."""
        kind = type(sample)
        if isinstance(sample, np.ndarray | np.generic) and _native(sample.dtype) in TENSOR_DTYPES:
            if kind in _ARRAYS or kind in _NUMBER_DTYPES:
                return self._finish(AsTensor(_fit_for_torch(np.asarray(sample))))
        elif kind in (str, bytes, bool, int, float, type(None)):
            return sample
        elif kind in _DICTS:
            return _mapping_like(
                sample, {key: self.convert(value) for key, value in sample.items()}
            )
        elif kind is tuple or kind is list or is_namedtuple(sample):
            items = [self.convert(item) for item in sample]
            return kind(*items) if is_namedtuple(sample) else items
        import torch.utils.data

        # A custom mapping may inspect what is put into it, so it needs real tensors.
        if isinstance(sample, MutableMapping):
            eager = Collator(
                None, lambda deferred: torch.from_numpy(cast(AsTensor, deferred).array)
            )
            with suppress(TypeError):
                return _mapping_like(sample, {key: eager.convert(sample[key]) for key in sample})
        return torch.utils.data.default_convert(sample)

    def _collate_same_type(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        kind = type(first)
        if kind in _ARRAYS:
            return self._stack_arrays(samples)
        if kind in _NUMBER_DTYPES:
            try:
                return self._finish(AsTensor(np.array(samples, _NUMBER_DTYPES[kind])))
            except OverflowError:
                return _LEAVE_TO_TORCH
        if kind is str or kind is bytes:
            return samples
        if kind in _DICTS:
            return _mapping_like(
                first, {key: self([sample[key] for sample in samples]) for key in first}
            )
        named = is_namedtuple(first)
        if (kind is tuple or kind is list or named) and len(set(map(len, samples))) == 1:
            columns = [self(column) for column in zip(*samples, strict=True)]
            return kind(*columns) if named else columns
        if "torch" in sys.modules and kind is sys.modules["torch"].Tensor:
            return self._stack_tensors(samples)
        return _LEAVE_TO_TORCH

    def _stack_arrays(self, arrays: Sequence[NDArray[Any]]) -> Any:
        shape, dtype = arrays[0].shape, arrays[0].dtype
        native = _native(dtype)
        if native not in TENSOR_DTYPES or any(a.shape != shape or a.dtype != dtype for a in arrays):
            return _LEAVE_TO_TORCH
        if (whole := self.rows.stacked(arrays)) is not None:
            return self._finish(AsTensor(whole))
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
            return _LEAVE_TO_TORCH
        shape, dtype = first.shape, first.dtype
        if len(tensors) * first.nbytes < SMALLEST_POOLED or any(
            t.shape != shape or t.dtype is not dtype or t.requires_grad or not t.is_cpu
            for t in tensors
        ):
            return torch.stack(tensors)

        def write(rows: slice, out: Bytes) -> None:
            torch.stack(tensors[rows], out=torch.from_numpy(out).view(dtype).view(-1, *shape))

        return self._finish(Stack(dtype_name(first), (len(tensors), *shape), first.nbytes, write))


def accept_any_strides() -> Any:
    """Let torch's `default_collate` take flipped arrays, for a `collate_fn` that calls it.

    Return the rule for numpy arrays that torch had before.
    """
    rules = torch_private.collate_rules()
    previous = rules[np.ndarray]
    if not _has_custom_rule(np.ndarray):
        rules[np.ndarray] = _collate_any_strides
    return previous


@contextmanager
def any_strides_accepted() -> Iterator[None]:
    """Apply `accept_any_strides` only within the block, as the trainer's process needs."""
    with _rules_lock:
        _previous_rules.append(accept_any_strides())
    try:
        yield
    finally:
        with _rules_lock:  # Blocks on several threads end in any order, and the last one restores.
            previous = _previous_rules.pop()
            if not _previous_rules:
                torch_private.collate_rules()[np.ndarray] = previous


def _collate_any_strides(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    arrays = [_fit_for_torch(item) if isinstance(item, np.ndarray) else item for item in batch]
    return torch_private.collate_numpy_arrays(arrays, collate_fn_map)


def has_custom_rules() -> bool:
    """Return True if the user has changed how torch collates numbers, arrays or containers."""
    kinds = (
        *_NUMBER_DTYPES,
        np.ndarray,
        dict,
        tuple,
        getattr(sys.modules.get("torch"), "Tensor", int),
    )
    return any(map(_has_custom_rule, torch_private.collate_rules().keys() & kinds))


def _has_custom_rule(kind: type) -> bool:
    """Return True if the user has put a rule for this type in torch's `default_collate_fn_map`."""
    rule = torch_private.collate_rules().get(kind)
    return bool(rule) and getattr(rule, "__module__", None) not in (
        torch_private.COLLATE_MODULE,
        __name__,
    )


def _fit_for_torch(array: NDArray[Any]) -> NDArray[Any]:
    """Return the array, or a copy if it is flipped, read-only or in a foreign byte order."""
    if array.dtype.isnative and array.flags.writeable and min(array.strides, default=0) >= 0:
        return array
    return array.astype(_native(array.dtype), order="C")


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _mapping_like(
    model: MutableMapping[Any, Any], items: dict[Any, Any]
) -> MutableMapping[Any, Any]:
    """Return `items` in a mapping of the same type as `model`."""
    if type(model) is dict:
        return items
    clone = copy.copy(model)
    clone.update(items)
    return clone
