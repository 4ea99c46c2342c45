"""What can be checked of `pin_memory` and `device` without a GPU. test_gpu.py has the rest."""

import collections
import contextlib
import dataclasses
import types
import warnings

import pytest
import torch
from samples import Computed, filled
from support import assert_same, wait_until
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader, ZmqLoaderError
from zmqloader._trainer import resources
from zmqloader._trainer.engine import device, memory

without_accelerator = pytest.mark.skipif(torch.accelerator.is_available(), reason="has a GPU")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor


@without_accelerator
def test_pin_memory_warns_once_and_carries_on(anywhere):
    loader = ZmqLoader(range(4), 2, pin_memory=True, **anywhere)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = [*loader, *loader]
    assert [b.tolist() for b in batches] == [[0, 1], [2, 3]] * 2
    (warning,) = [w for w in caught if "no accelerator" in str(w.message)]
    assert warning.filename == __file__


def test_a_missing_gpu_is_named():
    with pytest.raises(ZmqLoaderError, match=r"'cuda:99'.*torch sees \d+ CUDA devices"):
        ZmqLoader(range(4), device="cuda:99")


@pytest.mark.parametrize("num_workers", [0, 1])
def test_every_tensor_reaches_the_device(num_workers):
    def collate(_):
        one = torch.ones(1)
        return {"a": [Pair(one, "text"), (one,)], "b": Record(one), "c": pack_sequence([one])}

    (batch,) = ZmqLoader([0], collate_fn=collate, num_workers=num_workers, device="meta")
    pair, single = batch["a"]
    assert (type(pair), type(single), pair.right) == (Pair, tuple, "text")
    assert all(t.is_meta for t in (pair.left, single[0], batch["b"].tensor, batch["c"].data))
    assert batch["c"].batch_sizes.is_cpu


def test_an_error_keeps_its_place_behind_a_batch_that_was_fetched_early():
    batches = iter(ZmqLoader(Computed(3, lambda i: 1 / (1 - i)), num_workers=1, device="cpu"))
    scheduler = batches._epoch._engine._scheduler
    wait_until(lambda: len(scheduler._finished) == 2, "the window is full")
    assert next(batches).item() == 1
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [batch.item() for batch in batches] == [-1]


def test_batches_are_received_straight_into_the_pinned_allocation(workers, monkeypatch):
    """With torch's allocator made to hand out ordinary memory instead."""
    allocated, empty = {}, torch.empty

    def pinning_empty(*arguments, pin_memory=False, **keywords):
        tensor = empty(*arguments, **keywords)
        if pin_memory:
            allocated[tensor.data_ptr()] = tensor.untyped_storage()
        return tensor

    monkeypatch.setattr(torch, "empty", pinning_empty)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor)
    monkeypatch.setattr(resources, "pinning_device", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(memory.PinnedMemory, "prepare_thread", lambda _: None)
    large = filled(6, 700_000)
    dataset = Computed(6, lambda i: (large[i], i))
    batches = list(ZmqLoader(dataset, 2, pin_memory=True, **workers))
    assert_same(batches, list(DataLoader(dataset, 2)))
    for tensor in (tensor for batch in batches for tensor in batch):
        # The very storage, or the allocator could not tie the user's copies to its block.
        assert tensor.untyped_storage() is allocated[tensor.data_ptr()]


@pytest.mark.parametrize("failing", ["allocation", "thread"])
def test_a_failure_to_pin_reaches_the_loop(monkeypatch, failing):
    empty = torch.empty

    def refusing_empty(*arguments, pin_memory=False, **keywords):
        if pin_memory and failing == "allocation":
            raise RuntimeError("out of memory")
        return empty(*arguments, **keywords)

    def prepare_thread(_):
        if failing == "thread":
            raise RuntimeError("no such device")

    monkeypatch.setattr(torch, "empty", refusing_empty)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor)
    monkeypatch.setattr(resources, "pinning_device", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(memory.PinnedMemory, "prepare_thread", prepare_thread)
    batches = iter(ZmqLoader(filled(6, 700_000), num_workers=1, pin_memory=True))
    wait_until(lambda: not batches._epoch._engine.usable, "the background thread has failed")
    message = "no such device" if failing == "thread" else r"cannot pin 2,800,000 bytes.*of memory"
    with pytest.raises(RuntimeError, match=message):
        list(batches)


def test_the_order_of_cuda_calls(monkeypatch):
    """With stand-ins for the streams."""
    calls = []

    class Side:
        def record_event(self):
            calls.append("record event")
            return "copied"

    class Tracked(torch.Tensor):
        def to(self, _device, non_blocking=False):
            calls.extend(["copy"] * non_blocking)
            return self

        def pin_memory(self):
            return self

        def record_stream(self, stream):
            calls.append(("keep for", stream))

    @contextlib.contextmanager
    def on_stream(stream):
        calls.append(("enter", stream))
        yield
        calls.append("leave")

    side = Side()
    consumer = types.SimpleNamespace(wait_event=lambda event: calls.append(("wait for", event)))
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: side)
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: consumer)
    feed = device.CudaFeed(torch.device("cuda:0"))
    staged = feed.stage([torch.ones(1).as_subclass(Tracked)])
    assert calls == [("enter", side), "copy", "leave", "record event"]
    feed.deliver(staged)
    assert calls[4:] == [("wait for", "copied"), ("keep for", consumer)]
