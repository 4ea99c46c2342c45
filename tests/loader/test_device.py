"""What can be checked of `pin_memory` and `device` without a GPU. test_gpu.py has the rest."""

import collections
import contextlib
import dataclasses
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from fake_cuda import FakeCuda
from samples import Computed, block_until, filled
from support import DEADLINE, assert_same, wait_until
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from zmqloader import StoreDataset, ZmqLoader, ZmqLoaderError, pack
from zmqloader._trainer import resources
from zmqloader._trainer.engine import device, memory

without_accelerator = pytest.mark.skipif(torch.accelerator.is_available(), reason="has a GPU")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor


class Marked(torch.Tensor):
    pass


class HasDevice(collections.UserDict):
    """Like a TensorDict, it moves each new item to its own device."""

    device = torch.device("cpu")

    def __setitem__(self, key, value):
        self.data[key] = value if value.device == self.device else torch.zeros(value.shape)

    def to(self, target):
        moved = HasDevice()
        moved.device = target
        moved.update({key: value.to(target) for key, value in self.items()})
        return moved


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


@pytest.fixture
def mps(monkeypatch):
    """Tensors that are sent to it stay on the host, and it refuses what the real one does."""
    to = torch.Tensor.to

    def checked(tensor, target, *arguments, **keywords):
        if target != torch.device("mps"):
            return to(tensor, target, *arguments, **keywords)
        if tensor.dtype in (torch.float64, torch.complex128):
            raise TypeError("the MPS framework doesn't support float64")
        return tensor

    monkeypatch.setattr(torch.Tensor, "to", checked)


def large_and_small(length):
    large = filled(length, 700_000)
    return Computed(length, lambda i: (large[i], i))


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
    dataset = large_and_small(6)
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


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("size", [10, 700_000])
def test_a_failure_to_pin_names_the_remedy_on_every_path(cuda, num_workers, size):
    cuda.largest_block = 0
    with pytest.raises(ZmqLoaderError, match=rf"cannot pin {4 * size:,} bytes.*Lower batch_size"):
        list(ZmqLoader(filled(2, size), num_workers=num_workers, device="cuda"))


@pytest.mark.parametrize("on_a_thread", [False, True])
@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_only_the_named_gpu_gets_a_context(cuda, num_workers, pin_memory, on_a_thread):
    options = {"num_workers": num_workers, "pin_memory": pin_memory, "device": "cuda:1"}
    batches = iter(ZmqLoader(large_and_small(6), 2, **options))
    with ThreadPoolExecutor(1) as thread:
        taken = thread.submit(list, batches).result(DEADLINE) if on_a_thread else list(batches)
    assert [str(tensor.device) for batch in taken for tensor in batch] == ["cuda:1"] * 6
    assert (cuda.contexts, torch.cuda.current_device()) == ({1}, 0)


def test_the_background_thread_stays_on_the_named_gpu(cuda):
    """It also frees pinned memory, and that selects no device."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(memory.PinnedMemory(torch.device("cuda:1")).prepare_thread).result(DEADLINE)
        assert thread.submit(torch.cuda.current_device).result(DEADLINE) == 1


@pytest.mark.parametrize("arguments", [{"device": "cuda"}, {"pin_memory": True}])
def test_no_numpy_array_lives_in_a_pinned_block(cuda, workers, arguments):
    """Torch would reuse the block while a copy from a slice of the array still reads it."""
    arrays = filled(4, 700_000)
    batches = list(ZmqLoader(arrays, 2, collate_fn=np.stack, **arguments, **workers))
    assert_same(batches, list(DataLoader(arrays, 2, collate_fn=np.stack)))
    assert cuda.pinned
    for start, block in cuda.pinned.items():
        assert not any(start <= batch.ctypes.data < start + block.nbytes() for batch in batches)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_a_collate_fn_may_reuse_its_own_pinned_buffer(cuda, pin_memory):
    cuda.is_behind, buffer = True, torch.empty(2, dtype=torch.int64, pin_memory=True)
    options = {"collate_fn": lambda s: buffer.copy_(torch.tensor(s)), "pin_memory": pin_memory}
    batches = list(ZmqLoader(range(6), 2, device="cuda", **options))
    torch.cuda.synchronize()
    assert [batch.cpu().tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(("length", "size"), [(400, 10), (16, 20_000)])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_no_source_changes_before_its_copy_is_made(cuda, num_workers, tmp_path, length, size):
    """A store's batches are read whole. Small ones may be bundled. Large ones reuse buffers."""
    cuda.is_behind, arrays = True, filled(length, size)
    pack([{"x": arrays[i]} for i in range(length)], tmp_path / "store")
    loader = ZmqLoader(StoreDataset(tmp_path / "store"), 2, num_workers=num_workers, device="cuda")
    batches = [batch["x"] for batch in loader]
    assert len(cuda.queued) == len(batches)  # The loop has never waited for a copy.
    torch.cuda.synchronize()
    assert_same([batch.cpu() for batch in batches], list(DataLoader(arrays, 2)))


def test_each_epoch_goes_to_the_gpu_that_is_current(cuda):
    loader = ZmqLoader([0], device="cuda")
    for index in 0, 1:
        torch.cuda.set_device(index)
        assert [batch.device.index for batch in loader] == [index]


def test_the_background_thread_may_pin_while_a_graph_is_captured(cuda, tmp_path):
    def sample(index):
        if index:
            block_until(tmp_path / "capturing")
        return np.full(700_000, index)

    batches = iter(ZmqLoader(Computed(3, sample), num_workers=1, device="cuda"))
    next(batches)
    engine = batches._epoch._engine
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        (tmp_path / "capturing").touch()
        wait_until(
            lambda: len(engine._scheduler._finished) == 2 or not engine.usable, "two have arrived"
        )
    assert [batch.cpu().unique().tolist() for batch in batches] == [[1], [2]]


@pytest.mark.parametrize("made_on", ["cuda:0", "cuda:1"])
def test_a_tensor_on_a_gpu_is_neither_pinned_nor_read_by_the_side_stream(
    cuda, monkeypatch, made_on
):
    """The side stream would not wait for the work that fills it."""
    to, streams = torch.Tensor.to, set()

    def recorded(tensor, *arguments, **keywords):
        streams.add(torch.cuda.current_stream("cuda:1"))
        return to(tensor, *arguments, **keywords)

    tensor = torch.full((3,), 7, device=made_on)
    monkeypatch.setattr(torch.Tensor, "to", recorded)
    (batch,) = ZmqLoader([0], collate_fn=lambda _: tensor, device="cuda:1")
    assert (str(batch.device), batch.cpu().tolist()) == ("cuda:1", [7, 7, 7])
    assert (cuda.pin_calls, streams) == (0, {torch.cuda.current_stream("cuda:1")})


def test_a_mapping_with_a_device_of_its_own_moves_itself():
    (batch,) = ZmqLoader([0], collate_fn=lambda _: HasDevice(x=torch.ones(2)), device="meta")
    assert (type(batch), batch.device.type, batch["x"].is_meta) == (HasDevice, "meta", True)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_subclass_and_an_expanded_tensor_reach_the_gpu(cuda, num_workers):
    def collate(_):
        return torch.ones(2).as_subclass(Marked), torch.arange(2).expand(2, 2)

    (batch,) = ZmqLoader([0], collate_fn=collate, num_workers=num_workers, device="cuda")
    assert (type(batch[0]), batch[1].is_cuda) == (Marked, True)
    assert batch[1].cpu().tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("num_workers", "pin_memory", "calls"),
    [(0, False, 6), (0, True, 6), (1, False, 0), (1, True, 6)],
)
def test_each_tensor_is_pinned_once_before_its_copy(
    cuda, monkeypatch, num_workers, pin_memory, calls
):
    to, sources = torch.Tensor.to, []

    def recorded(tensor, *arguments, non_blocking=False):
        sources.extend([tensor.is_pinned()] * non_blocking)
        return to(tensor, *arguments, non_blocking=non_blocking)

    monkeypatch.setattr(torch.Tensor, "to", recorded)
    options = {"num_workers": num_workers, "pin_memory": pin_memory, "device": "cuda"}
    list(ZmqLoader(large_and_small(6), 2, **options))
    assert (sources, cuda.pin_calls) == ([True] * 6, calls)


def check_float64_on_mps(num_workers):
    samples = [(0.5 * i, i, np.complex128(1j), float("inf")) for i in range(4)]
    loader = ZmqLoader(samples, 2, num_workers=num_workers, device="mps")
    with pytest.warns(UserWarning, match=r"float64.*\(2,\).*float32.*7 digits") as caught:
        batches = [*loader, *loader]
    assert [w.filename for w in caught if "mps" in str(w.message)] == [__file__]
    dtypes = [torch.float32, torch.int64, torch.complex64, torch.float32]
    assert [[tensor.dtype for tensor in batch] for batch in batches] == [dtypes] * 4
    assert batches[1][0].tolist() == [1.0, 1.5]
    return batches


@pytest.mark.parametrize("num_workers", [0, 1])
def test_float64_reaches_mps_as_float32_with_one_warning(mps, num_workers):
    check_float64_on_mps(num_workers)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
def test_float64_reaches_a_real_mps_device():
    assert all(tensor.is_mps for batch in check_float64_on_mps(0) for tensor in batch)


@pytest.mark.filterwarnings("ignore:mps has no")
def test_a_value_too_large_for_mps_is_its_batchs_error(mps):
    batches = iter(ZmqLoader([1e300, 2.0], device="mps"))
    with pytest.raises(ZmqLoaderError, match=r"too large for torch\.float32.*numpy array"):
        next(batches)
    assert next(batches).tolist() == [2.0]


@pytest.mark.filterwarnings("ignore:mps has no")
def test_a_batch_that_could_not_be_moved_counts_as_taken(mps):
    first, second = (ZmqLoader([1e300, 2.0, 3.0], device="mps") for _ in range(2))
    batches = iter(first)
    with pytest.raises(ZmqLoaderError, match="too large"):
        next(batches)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert [batch.item() for batch in second] == [3.0]


def test_the_order_of_cuda_calls(cuda, monkeypatch):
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
    staged = feed.stage([torch.ones(1).as_subclass(Tracked)], is_received=True)
    assert calls == [("enter", side), "copy", "leave", "record event"]
    feed.deliver(staged)
    assert calls[4:] == [("wait for", "copied"), ("keep for", consumer)]
