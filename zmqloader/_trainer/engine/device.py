"""Copies batches to a device. For CUDA the copy starts early, on a stream of its own."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from zmqloader._base.errors import ZmqLoaderError, warn
from zmqloader._fetch.collate import is_namedtuple
from zmqloader._trainer.engine.memory import cannot_pin, selected, with_index

_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class Staged(NamedTuple):
    """A batch whose copy to the device may not have finished yet."""

    batch: Any
    tensors: list[torch.Tensor]
    copied: Any  # the CUDA event that marks the end of the copy, or None


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ZmqLoaderError(
            f"device={str(device)!r} was asked for, but torch sees "
            f"{torch.cuda.device_count()} CUDA devices"
        )


class PlainFeed:
    """Copies each batch to a device other than CUDA, at the time when the loop asks for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def stage(self, batch: Any, is_pinned: bool = False, is_received: bool = False) -> Staged:
        return Staged(batch, [], None)

    def deliver(self, staged: Staged) -> Any:
        return _map_movable(staged.batch, self._move)

    def _move(self, value: Any) -> Any:
        return value.to(self._device)


class MpsFeed(PlainFeed):
    """Apple's GPUs have no float64, which is what `default_collate` makes of Python's floats."""

    _has_warned = False

    def _move(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype in _ON_MPS:
            value = self._narrow(value)
        return super()._move(value)

    def _narrow(self, wide: torch.Tensor) -> torch.Tensor:
        narrow = wide.to(_ON_MPS[wide.dtype])
        remedy = "To keep its values, have collate_fn return a numpy array, which stays on the host"
        if wide.layout is torch.strided and (narrow.isinf() & wide.isfinite()).any():
            raise ZmqLoaderError(
                f"mps has no {wide.dtype}, and a tensor in this batch has values that are too "
                f"large for {narrow.dtype}. {remedy}."
            )
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"mps has no {wide.dtype}, so a tensor of the shape {tuple(wide.shape)} is "
                f"delivered as {narrow.dtype}, which keeps about 7 digits. So is any other like "
                f"it. {remedy}. To avoid this warning, convert it in the dataset."
            )
        return narrow


class CudaFeed:
    """Copies batches to a GPU on its own CUDA stream, so that the copy overlaps with the step."""

    def __init__(self, device: torch.device) -> None:
        self._device = with_index(device)
        self._stream = torch.cuda.Stream(self._device)

    def stage(self, batch: Any, is_pinned: bool = False, is_received: bool = False) -> Staged:
        """Start copying a batch's tensors. Wait only if the user's code could overwrite them.

        `is_pinned` saves asking the driver about each tensor. One that is not pinned after all is
        still copied rightly. `is_received` says that the batch came from a worker.
        """
        tensors, must_wait = [], False

        def start_copy(value: Any) -> Any:
            nonlocal must_wait
            if not isinstance(value, torch.Tensor) or not _is_dense_on_host(value):
                return value
            source = value if is_pinned else _pin(value)
            # A collate_fn in this process may write every batch into one pinned tensor.
            must_wait |= source is value and not is_received
            tensors.append(source.to(self._device, non_blocking=True))
            return tensors[-1]

        # Leaving a stream opens a context on the device that was current before it.
        with selected(self._device), torch.cuda.stream(self._stream):
            # The host batch may be dropped at once: torch keeps pinned memory until it is copied.
            batch = _map_movable(batch, start_copy)
        copied = self._stream.record_event()
        if must_wait:
            copied.synchronize()
        return Staged(batch, tensors, copied)

    def deliver(self, staged: Staged) -> Any:
        """Make the current stream wait for the copy, and return the batch on the device."""
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(staged.copied)
        for tensor in staged.tensors:
            # Without this, a later copy could reuse its memory while the consumer reads it.
            tensor.record_stream(consumer)
        # An object that hides its tensors from record_stream is copied now, on the consumer's
        # stream.
        return _map_movable(staged.batch, lambda value: value.to(self._device))


Feed = PlainFeed | CudaFeed


def make_feed(device: torch.device) -> Feed:
    if device.type == "cuda":
        return CudaFeed(device)
    return MpsFeed(device) if device.type == "mps" else PlainFeed(device)


def _pin(tensor: torch.Tensor) -> torch.Tensor:
    # Pinning may lose a subclass, as it does torchvision's, and it fails for an expanded tensor.
    if type(tensor) is not torch.Tensor or 0 in tensor.stride():
        return tensor
    try:
        return tensor.pin_memory()
    except RuntimeError as error:
        raise cannot_pin(tensor.nbytes, error) from None


def _is_dense_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested


def _map_movable(value: Any, move: Callable[[Any], Any]) -> Any:
    """Apply `move` to each tensor, and to each other object that has a `to` method."""
    # A mapping with a device of its own, such as a TensorDict, would move each new item back.
    if isinstance(value, MutableMapping) and not hasattr(type(value), "device"):
        clone = copy.copy(value)
        for key, item in value.items():
            clone[key] = _map_movable(item, move)
        return clone
    if callable(getattr(type(value), "to", None)):
        moved = move(value)
        return value if moved is None else moved
    if isinstance(value, Mapping):
        return {key: _map_movable(item, move) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_movable(item, move) for item in value]
        return type(value)(*items) if is_namedtuple(value) else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, _map_movable(getattr(value, field.name), move))
        return record
    return value
