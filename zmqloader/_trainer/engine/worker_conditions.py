"""Gives a trainer that makes a batch itself the conditions that a worker has."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from zmqloader._fetch.collate import any_strides_accepted
from zmqloader._fetch.fetcher import Fetcher
from zmqloader._trainer.engine.turns import Turn

# Torch's thread count as it was, for each thread in a seeded batch. While one is suspended, a new
# thread would otherwise take that batch's count of 1 for its own, and keep it.
_thread_counts: dict[int, int] = {}


@contextmanager
def as_in_a_worker(fetcher: Fetcher) -> Iterator[None]:
    """Let `fetcher` make a batch within the block, and undo its seeding afterwards.

    A seeded batch is made on one thread, because the number of threads changes how a sum is
    rounded.
    """
    if (owned := fetcher.owned) is None:
        with Turn(), any_strides_accepted():
            yield
        return
    turn = Turn(seeds=True, put_aside=owned.put_aside)
    with turn, any_strides_accepted(), owned.all_restored(), _on_one_thread():
        yield


@contextmanager
def _on_one_thread() -> Iterator[None]:
    thread = threading.get_ident()
    if thread in _thread_counts:  # This is a loader inside a dataset.
        yield
        return
    try:
        _thread_counts[thread] = max([torch.get_num_threads(), *_thread_counts.values()])
        torch.set_num_threads(1)
        yield
    finally:
        torch.set_num_threads(_thread_counts.pop(thread))
