"""The buffers that are reused from one batch to the next."""

import random

import pytest
import torch

from zmqloader._codec import buffers
from zmqloader._codec.buffers import BufferPool

MB = 1 << 20


@pytest.mark.parametrize("size", [1, 1000, MB + 1])
def test_buffers_are_aligned_and_writable(size):
    buffer = BufferPool().take(size)
    assert (len(buffer), buffer.ctypes.data % 64, buffer.flags.writeable) == (size, 0, True)


@pytest.mark.parametrize(
    "view",
    [
        lambda buffer: buffer[5:][::2],
        lambda buffer: buffer.data[3:],
        lambda buffer: torch.from_numpy(buffer).view(torch.int32)[7].numpy(),
        lambda buffer: torch.from_numpy(buffer).untyped_storage(),
    ],
)
def test_a_block_is_reused_only_when_its_last_view_is_gone(view):
    pool = BufferPool()
    buffer = pool.take(MB)
    buffer[0] = 1  # a fresh block would hold zeros
    kept = view(buffer)
    del buffer
    other = pool.take(MB)
    assert other[0] == 0
    del kept
    assert pool.take(MB)[0] == 1


def test_varying_sizes_do_not_pile_up_blocks():
    pool, rng, held = BufferPool(), random.Random(0), []
    for _ in range(2000):
        held = [*held[-3:], pool.take(rng.randint(MB, 2 * MB))]
    assert len(pool._spare) + len(pool._lent) <= 5


def test_idle_blocks_are_freed(monkeypatch):
    pool = BufferPool()
    pool.take(MB)[0] = 1
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", -1)
    assert pool.take(MB)[0] == 0
