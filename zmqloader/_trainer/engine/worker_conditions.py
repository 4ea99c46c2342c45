"""Gives a trainer that makes a batch itself the conditions that a worker has."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from zmqloader._fetch.collate import any_strides_accepted
from zmqloader._fetch.fetcher import Fetcher


@contextmanager
def as_in_a_worker(fetcher: Fetcher) -> Iterator[None]:
    """Let `fetcher` make a batch within the block, and undo its seeding afterwards.

    A seeded batch is made on one thread, because the number of threads changes how a sum is
    rounded.
    """
    with any_strides_accepted():
        if fetcher.owned is None:
            yield
            return
        threads = torch.get_num_threads()
        with fetcher.owned.all_restored():
            try:
                torch.set_num_threads(1)
                yield
            finally:
                torch.set_num_threads(threads)
