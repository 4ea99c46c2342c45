"""A stand-in for two CUDA devices, made of ordinary memory.

It replaces the calls that reach the driver, and leaves torch's own `torch.cuda.device` and
`torch.cuda.stream` on top of them. It follows these rules of torch and CUDA 12:

- Each thread has a current device, which is 0 at first.
- Selecting another device opens a context on it, and so does selecting a stream of that device.
  Only the end of a `torch.cuda.device` block goes back without opening one.
- Pinning memory may open a context on the current device. Torch tries to avoid that, but the
  stand-in assumes the worst.
- Pinning memory spoils a graph's capture, unless the thread has relaxed its capture mode.
- Only a tensor on the host whose elements do not overlap can be pinned.

Everything happens at once, unless `is_behind` is set. Then a non-blocking copy from pinned memory
reads its source only when the host waits for it. Only a GPU can show a race between streams.
"""

import contextlib
import ctypes
import os
import threading
import types

import pytest
import torch

REHEARSAL = "ZMQLOADER_TESTS_FAKE_CUDA"  # if this is set, test_gpu.py runs on the stand-in
_RELAXED = 2


class OnGpu(torch.Tensor):
    """The results of its operations keep its class, and so its device."""

    is_cuda, is_cpu = True, False

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()


_ON_GPU = [type(f"OnGpu{n}", (OnGpu,), {"device": torch.device("cuda", n)}) for n in range(2)]


class _Thread(threading.local):
    device = 0
    capture_mode = 0

    def __init__(self):
        self.streams = {}


class Stream:
    def __init__(self, device, catch_up):
        self.device, self._catch_up = device, catch_up

    def record_event(self):
        return types.SimpleNamespace(stream=self, synchronize=self._catch_up)

    def wait_event(self, event):
        assert isinstance(event.stream, Stream)


class FakeCuda:
    def __init__(self, patch):
        self.contexts = set()  # the devices that have one
        self.pinned = {}  # every pinned storage, by its address
        self.pin_calls = 0  # of Tensor.pin_memory
        self.largest_block = 1 << 40
        self.is_behind = False
        self.queued = []  # the target and the source of each copy that is still to be made
        self._thread = _Thread()
        self._is_capturing = self._is_spoiled = False
        self._empty, self._to, self._library = torch.empty, torch.Tensor.to, ctypes.CDLL
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: len(_ON_GPU),
            "current_device": lambda: self._thread.device,
            "set_device": self._select,
            "_exchange_device": self._select,
            "_maybe_exchange_device": lambda index: setattr(self._thread, "device", index),
            "Stream": self._new_stream,
            "current_stream": self._current_stream,
            "set_stream": self._set_stream,
            "synchronize": self._synchronize,
            "_sleep": lambda cycles: self.contexts.add(self._thread.device),
            "CUDAGraph": lambda: types.SimpleNamespace(replay=lambda: None),
            "graph": self._capture,
        }
        tensor = {
            "to": lambda *arguments, **keywords: self._move(*arguments, **keywords),
            "record_stream": lambda tensor, stream: None,
            "cuda": lambda tensor: self._move(tensor, "cuda"),
            "pin_memory": lambda tensor, *_: self._pin(tensor),
            "is_pinned": lambda tensor: self._is_pinned(tensor),
        }
        for owner, replacements in (torch.cuda, cuda), (torch.Tensor, tensor):
            for name, replacement in replacements.items():
                patch.setattr(owner, name, replacement)
        for name in "empty", "full", "zeros":
            patch.setattr(torch, name, self._factory(getattr(torch, name)))
        patch.setattr(torch.accelerator, "is_available", lambda: True)
        patch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        patch.setattr(
            torch._C, "_cuda_hasPrimaryContext", self.contexts.__contains__, raising=False
        )
        patch.setattr(torch.version, "cuda", "12.0")
        patch.setattr(ctypes, "CDLL", self._load)

    def _index(self, device):
        index = device if device is None or type(device) is int else torch.device(device).index
        return self._thread.device if index is None else index

    def _select(self, device):
        before, self._thread.device = self._thread.device, self._index(device)
        if self._thread.device != before:
            self.contexts.add(self._thread.device)
        return before

    def _new_stream(self, device=None):
        self.contexts.add(self._index(device))
        return Stream(torch.device("cuda", self._index(device)), self._catch_up)

    def _current_stream(self, device=None):
        index = self._index(device)
        default = Stream(torch.device("cuda", index), self._catch_up)
        return self._thread.streams.setdefault(index, default)

    def _synchronize(self, device=None):
        self.contexts.add(self._index(device))
        self._catch_up()

    def _catch_up(self):
        while self.queued:
            torch.Tensor.copy_(*self.queued.pop(0))

    def _set_stream(self, stream):
        self._select(stream.device)
        self._thread.streams[stream.device.index] = stream

    @contextlib.contextmanager
    def _capture(self, graph):
        self._is_capturing = True
        yield
        self._is_capturing = False
        assert not self._is_spoiled, "the capture was spoiled"

    def _load(self, name, *arguments, **keywords):
        if name not in ("libcuda.so.1", "nvcuda.dll"):
            return self._library(name, *arguments, **keywords)
        return types.SimpleNamespace(cuThreadExchangeStreamCaptureMode=self._exchange_mode)

    def _exchange_mode(self, pointer):
        mode = pointer._obj
        self._thread.capture_mode, mode.value = mode.value, self._thread.capture_mode

    def _factory(self, make):
        def on_any_device(*arguments, device=None, pin_memory=False, **keywords):
            if pin_memory:
                self._check_allocation(make(*arguments, device="meta", **keywords).nbytes)
                return self._register(make(*arguments, device=device, **keywords))
            if device is not None and torch.device(device).type == "cuda":
                return self._move(make(*arguments, **keywords), device)
            return make(*arguments, device=device, **keywords)

        return on_any_device

    def _move(self, tensor, *arguments, **keywords):
        target = arguments[0] if arguments else None
        if not isinstance(target, str | torch.device) or torch.device(target).type != "cuda":
            return self._to(tensor, *arguments, **keywords)
        self.contexts.add(index := self._index(target))
        if type(tensor) is _ON_GPU[index]:
            return tensor
        copy = self._to(tensor, "cpu", *arguments[1:], **keywords, copy=True)
        if self.is_behind and keywords.get("non_blocking") and self._is_pinned(tensor):
            self.queued.append((copy.zero_(), tensor))
        # A subclass of the user's has to keep its class, so it cannot show its device.
        is_plain = type(tensor) in (torch.Tensor, *_ON_GPU)
        return copy.as_subclass(_ON_GPU[index]) if is_plain else copy

    def _check_allocation(self, size):
        self.contexts.add(self._thread.device)
        if self._is_capturing and self._thread.capture_mode != _RELAXED:
            self._is_spoiled = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if size > self.largest_block:
            raise RuntimeError("CUDA error: out of memory")

    def _register(self, tensor):
        self.pinned[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def _is_pinned(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.pinned

    def _pin(self, tensor):
        """It returns a plain tensor, as the real one does for torchvision's subclasses."""
        self.pin_calls += 1
        if not tensor.is_cpu:
            raise RuntimeError("only dense CPU tensors can be pinned")
        plain = tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)
        if self._is_pinned(plain):
            return plain
        self._check_allocation(plain.nbytes)
        block = torch.empty_strided(plain.shape, plain.stride(), dtype=plain.dtype)
        return self._register(block.copy_(plain))


def install_if_rehearsing(patch=None):
    if os.environ.get(REHEARSAL):
        FakeCuda(patch or pytest.MonkeyPatch())
