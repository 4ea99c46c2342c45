import pytest
import torch
from samples import Computed, filled
from support import assert_same
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader, vision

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
