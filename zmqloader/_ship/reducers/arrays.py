"""This module pickles arrays and tensors as views of memory, which travels apart from them.

Views that overlap get the same memory. It travels in one of three ways: as the path of the file
that it maps, as a shared value, or as a buffer that is offered to the pickler where it lies.
"""

import bisect
import ctypes
import mmap
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from zmqloader._base import torch_private
from zmqloader._base.memory import private_map
from zmqloader._ship.reducers.job_contents import CannotTravel, JobContents
from zmqloader._ship.reducers.memory import Mappings, Span, allocated_size, is_storage, pinned
from zmqloader._ship.reducers.open_files import MappedFiles
from zmqloader._ship.shared_values import SharedValues

_SMALL = 1 << 16  # A view takes this much memory along, even if it needs little of it.
_TINY = 1 << 10  # A smaller storage is copied, so that it can still grow on either side.


class Call:
    """Is unpickled as `function(*arguments)`, once, however many objects refer to it."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


@dataclass
class _Region:
    """Memory that some of a job's views cover without a gap."""

    span: Span
    views: int = 1


class ArrayReducer:
    """Says how to pickle the values of one job that are views of memory."""

    def __init__(
        self, contents: JobContents, shared: SharedValues, mappings: Mappings, allows_devices: bool
    ) -> None:
        self._allows_devices = allows_devices
        self._contents = contents
        self._shared = shared
        self._mappings = mappings
        self._files = MappedFiles(contents, shared)
        # By range: what is pickled for that memory, and what stops the range being reused.
        self._sent: dict[tuple[int, int], tuple[Call, Any]] = {}
        self._layouts: dict[Any, Any] = {}  # Pickle writes one object only once.

    def array(self, array: Any) -> Any:
        if _numpy_sends_it(array):
            if array.flags.c_contiguous and array.size:  # This is faster than numpy's own way.
                shape = self._layouts.setdefault(array.shape, array.shape)
                return np.ndarray, (shape, array.dtype, pickle.PickleBuffer(array))
            return NotImplemented
        if array.dtype.hasobject:
            return NotImplemented
        span, plain = Span.of(array), np.asarray(array)
        if self._is_sparse(span, array.nbytes):
            plain = plain.copy(order="K")
            span = Span.of(plain)
        memory, offset = self._locate(span, array)
        offset += plain.__array_interface__["data"][0] - span.start
        layout = plain.dtype, plain.shape, plain.strides, array.flags.writeable
        state = {k: v for k, v in getattr(array, "__dict__", {}).items() if k != "_mmap"} or None
        return _rebuild_array, (type(array), memory, offset, *layout), state, None, None, _update

    def tensor(self, tensor: Any) -> Any:
        if not _is_plain_tensor(tensor):
            with suppress(ValueError):  # An uninitialized Parameter refuses most questions.
                self._check_device(tensor.device)
            return NotImplemented  # Torch takes it apart, and its storages come to `storage`.
        storage, size = tensor.untyped_storage(), tensor.nbytes
        if size and tensor.is_contiguous() and allocated_size(storage) == size:
            return self._whole_tensor(tensor, storage, size)
        span, data = _tensor_span(tensor), tensor
        if self._is_sparse(span, tensor.nbytes):
            span = _tensor_span(data := tensor.detach().clone())
        layout = data.dtype, tuple(data.shape), data.stride(), tensor.requires_grad
        return _rebuild_tensor, (*self._locate(span, tensor), span.size, *layout)

    def _whole_tensor(self, tensor: Any, storage: Any, size: int) -> Any:
        """Reduce a tensor that is all of its storage. A dataset may hold very many of these."""
        start = storage.data_ptr()
        key = start, start + size
        if key not in self._sent:
            self._sent[key] = _private_memory(Span(*key, storage)), storage
        layout = 0, size, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.requires_grad
        layout = self._layouts.setdefault(layout, layout)
        return _rebuild_laid_out, (self._sent[key][0], layout)

    def storage(self, storage: Any) -> Any:
        if self._allows_devices and torch_private.device_of_storage(storage).type != "cpu":
            return NotImplemented
        if not is_storage(storage):
            return torch_private.rebuild_typed_storage, torch_private.split_typed_storage(storage)
        self._check_device(storage.device)
        return _rebuild_storage, (*self._locate(Span.of(storage), storage), storage.nbytes())

    def shared_ctype(self, value: Any) -> Any:
        """Reduce a RawValue or a RawArray. The class of an array has no name to import it by."""
        if not _is_shared_ctype(value):
            return NotImplemented
        kind, lengths = type(value), []
        while issubclass(kind, ctypes.Array):
            lengths.append(kind._length_)
            kind = kind._type_  # type: ignore[assignment]
        return _rebuild_ctype, (*self._locate(_ctype_span(value), value), kind, lengths)

    def memory_view(self, view: memoryview) -> Any:
        array = np.asarray(view)
        memory, offset = self._locate(span := Span.of(array), view)
        offset += array.__array_interface__["data"][0] - span.start
        layout = array.dtype, array.shape, array.strides, not view.readonly
        return memoryview, (Call(_rebuild_array, np.ndarray, memory, offset, *layout),)

    def memory_map(self, mapped: mmap.mmap) -> Any:
        if mapped.closed:
            return _rebuild_map, (b"", None)
        span = Span.of(mapped)
        if mapping := self._mappings.around(span):
            if reduced := self._files.reduce_map(mapping, span, mapped):
                return reduced
            if mapping.is_shared:
                self._shared.watch_memory(self._contents.name_of(mapped), span.bytes(), mapped)
        return _rebuild_map, (mapped[:], mapped.tell())

    def _check_device(self, device: Any) -> None:
        if device.type not in ("cpu", "meta") and not self._allows_devices:
            raise CannotTravel(
                f"It is on {device}, which workers cannot use. Keep it on the CPU, with .cpu()."
            )

    def _locate(self, span: Span, view: Any) -> tuple[Any, int]:
        """Return what to pickle for the memory around a view's span, and the offset in it."""
        if not span.size:
            return bytearray(), 0
        allocated = allocated_size(span.owner)
        mapping = self._mappings.around(span) if allocated is None else None
        if mapping and (file := self._files.memory_of(mapping, span, view)):
            return file, span.start - mapping.start + mapping.offset
        whole = span if span.size == allocated else self._region(span).span
        offset = span.start - whole.start
        if _numpy_sends_it(whole.owner) and whole.size == whole.owner.nbytes:
            return whole.owner, offset
        if whole[:2] not in self._sent:
            if mapping.is_shared if mapping else _is_shared(span.owner):
                is_file = bool(
                    mapping and (self._files.is_file(mapping) or not mapping.is_writable)
                )
                name = self._contents.name_of(view).removesuffix("._obj").removesuffix("._buf")
                reduced = self._shared.memory(name, whole.bytes(), whole.owner, is_file)
                memory = Call(reduced[0], *reduced[1])
            else:
                memory = _private_memory(whole)
            self._sent[whole[:2]] = memory, whole
        return self._sent[whole[:2]][0], offset

    def _is_sparse(self, span: Span, size: int) -> bool:
        """Return True if a view, such as a column, needs little of memory that no other needs."""
        return (
            span.size > max(_SMALL, 8 * size)
            and self._region(span).views <= 1
            and not (self._mappings.around(span) or _is_shared(span.owner))
        )

    def _region(self, span: Span) -> _Region:
        index = bisect.bisect(self._regions, span.start, key=lambda region: region.span.start) - 1
        if index >= 0 and span.end <= self._regions[index].span.end:
            return self._regions[index]
        return _Region(span)  # Some `__getstate__` has just made this view.

    @cached_property
    def _regions(self) -> list[_Region]:
        """Search the job for views, which is needed only if one is part of a larger memory."""
        spans = [s for s in map(_span_if_view, self._contents.objects()) if s and s.size]
        spans.sort(key=lambda span: (span.start, -span.end, not _numpy_sends_it(span.owner)))
        regions: list[_Region] = []
        for span in spans:
            last = regions[-1].span if regions else None
            if last and span.start < last.end + (span.owner is last.owner):
                regions[-1].span = Span(last.start, max(last.end, span.end), last.owner)
                regions[-1].views += 1
            else:
                regions.append(_Region(span))
        return regions


def _private_memory(span: Span) -> Call:
    if span.size < _TINY and is_storage(span.owner):
        return Call(_copy_to_storage, ctypes.string_at(span.start, span.size))
    return Call(np.frombuffer, pickle.PickleBuffer(pinned(span).bytes()), "u1")


def _numpy_sends_it(array: Any) -> bool:
    """Return True for an array that owns its memory, and that numpy pickles without a copy."""
    if type(array) is not np.ndarray or array.dtype.kind not in "biufcSU":
        return False
    flags = array.flags
    return flags.owndata and flags.writeable and (flags.c_contiguous or flags.f_contiguous)


def _is_plain_tensor(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and not vars(tensor)
    )


def _is_shared_ctype(value: Any) -> bool:
    kinds = ctypes.Array, ctypes.Structure, ctypes.Union, ctypes._SimpleCData
    return issubclass(type(value), kinds) and "_wrapper" in getattr(value, "__dict__", ())


def _is_shared(owner: Any) -> bool:
    """Recognise shared memory on a system that does not list its mappings."""
    if type(owner) is mmap.mmap:  # A SharedMemory has such a map. Only the repr tells the access.
        return sys.platform != "linux" and "ACCESS_DEFAULT" in repr(owner)
    return bool(owner.is_shared()) if is_storage(owner) else _is_shared_ctype(owner)


def _tensor_span(tensor: Any) -> Span:
    size = tensor.element_size()
    strides = [size * stride for stride in tensor.stride()]
    return Span.strided(tensor.data_ptr(), tensor.shape, strides, size, tensor.untyped_storage())


def _ctype_span(value: Any) -> Span:
    return Span(ctypes.addressof(value), ctypes.addressof(value) + ctypes.sizeof(value), value)


def _span_if_view(value: Any) -> Span | None:
    kind = type(value)
    with suppress(RuntimeError, ValueError):  # It has no storage, or it has been released.
        if kind is memoryview or issubclass(kind, np.ndarray):
            return Span.of(value)
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())) and value.is_cpu:
            if _is_plain_tensor(value):
                return _tensor_span(value)
            return Span.of(value.untyped_storage())
    return _ctype_span(value) if _is_shared_ctype(value) else None


def _rebuild_array(
    kind: Any, memory: Any, offset: int, dtype: Any, shape: Any, strides: Any, is_writable: bool
) -> Any:
    array = np.ndarray.__new__(kind, shape, dtype, Span.of(memory).bytes(), offset, strides)
    array.flags.writeable = is_writable
    if isinstance(array, np.memmap) and isinstance(memory, mmap.mmap):
        array._mmap = memory  # type: ignore[attr-defined]
    return array


def _update(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _copy_to_storage(data: bytes) -> Any:
    import torch

    storage = torch.UntypedStorage(len(data))
    ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage


def _rebuild_storage(memory: Any, offset: int, size: int) -> Any:
    import torch

    if not size:
        return torch.UntypedStorage()
    if is_storage(memory) and size == memory.nbytes():
        return memory
    return torch.from_numpy(Span.of(memory).bytes()[offset : offset + size]).untyped_storage()


def _rebuild_tensor(
    memory: Any, offset: int, size: int, dtype: Any, shape: Any, strides: Any, requires_grad: bool
) -> Any:
    import torch

    storage = _rebuild_storage(memory, offset, size)
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)
    return tensor.requires_grad_(requires_grad)


def _rebuild_laid_out(memory: Any, layout: Any) -> Any:
    return _rebuild_tensor(memory, *layout)


def _rebuild_ctype(memory: Any, offset: int, kind: Any, lengths: list[int]) -> Any:
    for length in reversed(lengths):
        kind = kind * length
    return kind.from_buffer(Span.of(memory).bytes(), offset)


def _rebuild_map(data: bytes, position: int | None) -> mmap.mmap:
    mapped = private_map(len(data) or 1)
    mapped.write(data)
    if position is None:
        mapped.close()
    else:
        mapped.seek(position)
    return mapped
