import numpy as np
import pytest
import torch
from samples import Computed, filled
from support import assert_same, run, write_script
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader, ZmqLoaderError, vision
from zmqloader._trainer.engine.memory import PinnedMemory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

SLOW_CYCLES = 50_000_000  # tens of milliseconds, in which the host runs several batches ahead


def dataset(size):
    arrays = filled(48, size)
    return Computed(48, lambda i: (arrays[i], i))


def on_host(batches):
    return [[tensor.cpu() for tensor in batch] for batch in batches]


@pytest.mark.parametrize("size", [10, 700_000])
def test_batches_are_pinned(anywhere, size):
    batches = list(ZmqLoader(dataset(size), 2, pin_memory=True, **anywhere))
    assert all(tensor.is_pinned() for batch in batches for tensor in batch)
    assert_same(batches, list(DataLoader(dataset(size), 2)))


def test_pinning_makes_no_second_copy(workers, monkeypatch):
    pinned_on_arrival = []
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda t, *_: pinned_on_arrival.append(t.is_pinned()) or t
    )
    list(ZmqLoader(dataset(700_000), 2, pin_memory=True, **workers))
    assert pinned_on_arrival == [True] * 48


def test_batches_arrive_on_the_gpu(anywhere):
    batches = list(ZmqLoader(dataset(700_000), 2, device="cuda", **anywhere))
    assert all(tensor.is_cuda for batch in batches for tensor in batch)
    assert_same(on_host(batches), list(DataLoader(dataset(700_000), 2)))


@pytest.mark.parametrize("arguments", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_slow_consumer_stream_reads_uncorrupted_batches(workers, arguments):
    """Each batch is dropped on the host long before the GPU gets round to reading it."""
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in ZmqLoader(dataset(700_000), 2, **arguments, **workers):
            torch.cuda._sleep(SLOW_CYCLES)
            copies.append([tensor.to("cuda", non_blocking=True).clone() for tensor in batch])
            del batch
    torch.cuda.synchronize()
    assert_same(on_host(copies), list(DataLoader(dataset(700_000), 2)))


def test_the_consumer_waits_for_a_slow_copy(workers):
    loader = ZmqLoader(dataset(700_000), 2, device="cuda", **workers)
    batches, copies = iter(loader), []
    for _ in range(len(loader)):
        with torch.cuda.stream(batches._feed._stream):
            torch.cuda._sleep(SLOW_CYCLES)
        copies.append([tensor.clone() for tensor in next(batches)])
    assert_same(on_host(copies), list(DataLoader(dataset(700_000), 2)))


def test_normalize_on_the_device():
    images = torch.arange(240, dtype=torch.uint8).view(2, 5, 8, 3)
    result = vision.normalize(images.cuda(), (0.4, 0.5, 0.6), 0.25)
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), vision.normalize(images, (0.4, 0.5, 0.6), 0.25))


@pytest.mark.parametrize("arguments", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_slow_copy_of_a_numpy_array_reads_uncorrupted_bytes(workers, arguments):
    """Torch cannot protect pinned memory that it reaches through a slice of a numpy array."""
    arrays, copies = filled(24, 700_000), []
    for batch in ZmqLoader(arrays, 2, collate_fn=np.stack, **arguments, **workers):
        torch.cuda._sleep(SLOW_CYCLES)
        copies.append([torch.from_numpy(batch[1]).to("cuda", non_blocking=True)])
    assert_same(on_host(copies), [[batch[1]] for batch in DataLoader(arrays, 2)])


@pytest.mark.parametrize("arguments", [{"device": "cuda"}, {"pin_memory": True}])
def test_batches_arrive_while_a_cuda_graph_is_captured(tmp_path, arguments):
    """In a new process, so that the pinned allocator has no block to reuse."""
    script = f"""
        import os, time, torch
        from samples import Computed, block_until
        from zmqloader import ZmqLoader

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
