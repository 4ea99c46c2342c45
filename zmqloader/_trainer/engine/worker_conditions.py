"""Gives a trainer that makes a batch itself the conditions that a worker has."""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from zmqloader._fetch.collate import any_strides_accepted
from zmqloader._fetch.fetcher import Fetcher
from zmqloader._trainer.engine.turns import Turn
from zmqloader._workers.spawner import limits_blas_threads

# Torch's thread count as it was, for each thread in a seeded batch. While one is suspended, a new
# thread would otherwise take that batch's count of 1 for its own, and keep it.
_thread_counts: dict[int, int] = {}
_blas_limit = ExitStack()  # It holds for all threads, so the last batch to end lifts it.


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
        if len(_thread_counts) == 1 and limits_blas_threads():
            _blas_limit.enter_context(_blas_libraries(len(sys.modules)).limit(limits=1))
        yield
    finally:
        if len(_thread_counts) == 1:
            _blas_limit.close()
        torch.set_num_threads(_thread_counts.pop(thread))


@functools.lru_cache(maxsize=1)
def _blas_libraries(_module_count: int) -> Any:
    """Finding the libraries is slow, so it is done again only after an import."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")
