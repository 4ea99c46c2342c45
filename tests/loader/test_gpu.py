"""What only a GPU can show. A rehearsal of `make gpu-report` runs it on a stand-in, for typos."""

import os

import numpy as np
import pytest
import torch
from fake_cuda import REHEARSAL, install_if_rehearsing
from samples import Computed, filled
from support import assert_same, run, write_script
from torch.utils.data import DataLoader

from zmqloader import StoreDataset, ZmqLoader, ZmqLoaderError, pack, vision
from zmqloader._trainer.engine.memory import PinnedMemory

GPUS = 2 if os.environ.get(REHEARSAL) else torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs CUDA")

LARGE = 10_000 if os.environ.get(REHEARSAL) else 700_000  # elements in a sample
SLOW_CYCLES = 50_000_000  # tens of milliseconds, in which the host runs several batches ahead


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    install_if_rehearsing(monkeypatch)


def dataset(size):
    arrays = filled(48, size)
    return Computed(48, lambda i: (arrays[i], i))


def on_host(batches):
    return [[tensor.cpu() for tensor in batch] for batch in batches]


@pytest.mark.parametrize("size", [10, LARGE])
def test_batches_are_pinned(anywhere, size):
    batches = list(ZmqLoader(dataset(size), 2, pin_memory=True, **anywhere))
    assert all(tensor.is_pinned() for batch in batches for tensor in batch)
    assert_same(batches, list(DataLoader(dataset(size), 2)))


def test_pinning_makes_no_second_copy(workers, monkeypatch):
    pinned_on_arrival = []
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda t, *_: pinned_on_arrival.append(t.is_pinned()) or t
    )
    list(ZmqLoader(dataset(LARGE), 2, pin_memory=True, **workers))
    assert pinned_on_arrival == [True] * 48


def test_batches_arrive_on_the_gpu(anywhere):
    batches = list(ZmqLoader(dataset(LARGE), 2, device="cuda", **anywhere))
    assert all(tensor.is_cuda for batch in batches for tensor in batch)
    assert_same(on_host(batches), list(DataLoader(dataset(LARGE), 2)))


@pytest.mark.parametrize("arguments", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_slow_consumer_stream_reads_uncorrupted_batches(workers, arguments):
    """Each batch is dropped on the host long before the GPU gets round to reading it."""
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in ZmqLoader(dataset(LARGE), 2, **arguments, **workers):
            torch.cuda._sleep(SLOW_CYCLES)
            copies.append([tensor.to("cuda", non_blocking=True).clone() for tensor in batch])
            del batch
    torch.cuda.synchronize()
    assert_same(on_host(copies), list(DataLoader(dataset(LARGE), 2)))


def test_the_consumer_waits_for_a_slow_copy(workers):
    loader = ZmqLoader(dataset(LARGE), 2, device="cuda", **workers)
    batches, copies = iter(loader), []
    for _ in range(len(loader)):
        with torch.cuda.stream(batches._feed._stream):
            torch.cuda._sleep(SLOW_CYCLES)
        copies.append([tensor.clone() for tensor in next(batches)])
    assert_same(on_host(copies), list(DataLoader(dataset(LARGE), 2)))


def test_normalize_on_the_device():
    images = torch.arange(240, dtype=torch.uint8).view(2, 5, 8, 3)
    result = vision.normalize(images.cuda(), (0.4, 0.5, 0.6), 0.25)
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), vision.normalize(images, (0.4, 0.5, 0.6), 0.25))


@pytest.mark.parametrize("arguments", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_slow_copy_of_a_numpy_array_reads_uncorrupted_bytes(workers, arguments):
    """Torch cannot protect pinned memory that it reaches through a slice of a numpy array."""
    arrays, copies = filled(24, LARGE), []
    for batch in ZmqLoader(arrays, 2, collate_fn=np.stack, **arguments, **workers):
        torch.cuda._sleep(SLOW_CYCLES)
        copies.append([torch.from_numpy(batch[1]).to("cuda", non_blocking=True)])
    assert_same(on_host(copies), [[batch[1]] for batch in DataLoader(arrays, 2)])


@pytest.mark.parametrize("arguments", [{"device": "cuda"}, {"pin_memory": True}])
def test_batches_arrive_while_a_cuda_graph_is_captured(tmp_path, arguments):
    """In a new process, so that the pinned allocator has no block to reuse."""
    script = f"""
        import time, torch
        from fake_cuda import install_if_rehearsing
        from samples import Computed, block_until
        from zmqloader import ZmqLoader

        install_if_rehearsing()

        def sample(index):
            if index:
                block_until("capturing")
            return torch.full((1 << 20 + index,), index)

        batches = iter(ZmqLoader(Computed(3, sample), num_workers=1, **{arguments}))
        first, total, graph = next(batches), torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total += 1
            open("capturing", "w").close()
            deadline = time.monotonic() + 30
            while len(batches._epoch._engine._scheduler._finished) < 2:
                assert time.monotonic() < deadline and batches._epoch._engine.usable
                time.sleep(0.01)
        graph.replay()
        print(total.item(), [batch.unique().tolist() for batch in batches])
    """
    assert run(write_script(tmp_path, script), cwd=tmp_path).stdout == "1.0 [[1], [2]]\n"


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_the_second_gpu_is_fed_without_a_context_on_the_first(tmp_path):
    """In a new process, which has no context yet."""
    script = """
        from concurrent.futures import ThreadPoolExecutor

        import torch
        from fake_cuda import install_if_rehearsing
        from samples import Computed, filled
        from zmqloader import ZmqLoader

        install_if_rehearsing()
        large = filled(12, 70_000)
        dataset = Computed(12, lambda i: (large[i], i))

        def take(batches):
            for number, (_, labels) in enumerate(batches):
                assert labels.device == torch.device("cuda:1")
                assert labels.cpu().tolist() == [2 * number, 2 * number + 1]
            assert number == 5

        for workers in 0, 1:
            for pin in False, True:
                loader = ZmqLoader(dataset, 2, num_workers=workers, pin_memory=pin, device="cuda:1")
                take(loader)
                ThreadPoolExecutor(1).submit(take, iter(loader)).result(60)
        print([torch._C._cuda_hasPrimaryContext(n) for n in (0, 1)], torch.cuda.current_device())
    """
    assert run(write_script(tmp_path, script)).stdout == "[False, True] 0\n"


@pytest.mark.parametrize("arguments", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_slow_consumer_reads_many_small_batches_uncorrupted(workers, arguments):
    """They come in bundles, and each is pinned when it is decoded."""
    copies = []
    for batch in ZmqLoader(filled(600, 10), 2, **arguments, **workers):
        torch.cuda._sleep(SLOW_CYCLES // 100)
        copies.append([batch.to("cuda", non_blocking=True).clone()])
    assert_same(on_host(copies), [[batch] for batch in DataLoader(filled(600, 10), 2)])


@pytest.mark.parametrize("arguments", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_slow_consumer_reads_a_stores_whole_batches_uncorrupted(anywhere, arguments, tmp_path):
    arrays, copies = filled(48, 20_000), []
    pack([{"x": arrays[i]} for i in range(48)], tmp_path / "store")
    for batch in ZmqLoader(StoreDataset(tmp_path / "store"), 2, **arguments, **anywhere):
        torch.cuda._sleep(SLOW_CYCLES // 10)
        copies.append([batch["x"].to("cuda", non_blocking=True).clone()])
    assert_same(on_host(copies), [[batch] for batch in DataLoader(arrays, 2)])


def test_a_collate_fn_may_reuse_its_own_pinned_buffer():
    buffer, copies = torch.empty(2, dtype=torch.int64, pin_memory=True), []
    loader = ZmqLoader(
        range(6), 2, collate_fn=lambda s: buffer.copy_(torch.tensor(s)), device="cuda"
    )
    batches = iter(loader)
    for _ in range(len(loader)):
        with torch.cuda.stream(batches._feed._stream):
            torch.cuda._sleep(SLOW_CYCLES)
        copies.append(next(batches))
    assert [batch.cpu().tolist() for batch in copies] == [[0, 1], [2, 3], [4, 5]]


def test_tensors_of_unusual_layouts_arrive(anywhere):
    def collate(_):
        images = torch.arange(120_000.0).view(2, 3, 100, 200)
        last = images.contiguous(memory_format=torch.channels_last)
        return [torch.arange(3).expand(4, 3), images[..., ::2], last, torch.ones(0, 2)]

    (batch,) = ZmqLoader([0], collate_fn=collate, device="cuda", **anywhere)
    assert all(tensor.is_cuda for tensor in batch)
    assert_same(on_host([batch]), [collate(None)])


def test_tensors_that_are_on_the_gpu_already():
    def sample(index):
        torch.cuda._sleep(SLOW_CYCLES // 10)
        return torch.full((1000,), index, device="cuda"), index

    batches = list(ZmqLoader(Computed(8, sample), 2, device="cuda"))
    assert all(tensor.is_cuda for batch in batches for tensor in batch)
    assert_same(on_host(batches), on_host(DataLoader(Computed(8, sample), 2)))


def test_a_real_failure_to_pin_names_the_remedy():
    with pytest.raises(ZmqLoaderError, match=r"cannot pin .* bytes.*prefetch_factor"):
        PinnedMemory(torch.device("cuda:0")).allocate(1 << 50)
