"""Workers with a state of their own, on pools: `seeding="worker"` and IterableDatasets."""

import os
import random
import signal

import psutil
import pytest
import torch
from samples import Computed
from support import DEADLINE, KILL, assert_same, environment, wait_until
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from zmqloader import PoolError, ZmqLoader
from zmqloader._trainer.engine.pinned import choose_pool


class Stream(IterableDataset):
    """Worker w gives `lengths[w]` samples, each with a random number and the worker's pid."""

    def __init__(self, *lengths):
        self.lengths, self.position = lengths, 0

    def __iter__(self):
        worker = get_worker_info().id
        while self.position < self.lengths[worker]:
            self.position += 1
            yield 1000 * worker + self.position, random.random(), os.getpid()
        self.position = 0


class Resumable(Stream):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def make(kind, dataset, **arguments):
    generator = torch.Generator().manual_seed(0)
    return kind(dataset, 2, generator=generator, timeout=DEADLINE, **arguments)


def values(batches, events=None):
    """`events` maps a batch's number to a function, which gets the pid that made the batch."""
    result = []
    for number, (*fields, pids) in enumerate(batches):
        result.append(fields)
        (events or {}).get(number, int)(int(pids[0]))
    return result


def kill(pid):
    os.kill(pid, KILL)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("iterable", [False, True])
def test_the_batches_are_dataloaders_with_more_workers_than_slots(pool, iterable, persistent):
    def draw(index):
        info = get_worker_info()
        return index, random.random(), info.id, info.num_workers, info.seed % 1000, os.getpid()

    def epochs(kind, **where):
        # How far DataLoader reads ahead is a matter of timing once a stream has run out.
        lengths = (15, 13, 30, 14, 17) if persistent else (9, 0, 30, 4, 17)
        dataset = Stream(*lengths) if iterable else Computed(61, draw)
        loader = make(kind, dataset, num_workers=5, persistent_workers=persistent, **where)
        first = values(loader)
        iter(loader)  # Persistent workers make these batches too, which uses up random numbers.
        return first, values([next(iter(loader))]), values(loader)

    before = pool.status()["batches"]
    assert_same(epochs(ZmqLoader, pools=pool.address, seeding="worker"), epochs(DataLoader))
    assert pool.status()["batches"] - before > 60


def test_workers_are_spread_over_the_pools_by_their_sizes(start_pool):
    pools = [start_pool(workers=size, env=environment(SIZE=str(size))) for size in (1, 3)]
    dataset = Computed(8, lambda _: os.environ["SIZE"])
    addresses = [pool.address for pool in pools]
    loader = ZmqLoader(dataset, None, num_workers=8, seeding="worker", pools=addresses)
    assert sorted(loader) == ["1"] * 2 + ["3"] * 6
    assert {name: each.batches for name, each in loader.stats().sources.items()} == dict(
        zip(addresses, (2, 6), strict=True)
    )


def test_ranks_with_one_worker_each_do_not_all_choose_the_same_pool():
    assert [choose_pool(rank, {"a": 32, "b": 32}) for rank in range(4)] == ["a", "b", "a", "b"]


def test_a_stream_with_a_state_goes_on_after_its_worker_is_killed(workers, caplog):
    dataset, where = Resumable(60, 41), {**workers, "num_workers": 2}
    expected = values(make(DataLoader, dataset, num_workers=2))
    events = dict.fromkeys([0, 11, 30], kill)
    assert_same(values(make(ZmqLoader, dataset, **where), events), expected)
    assert "A new one starts from its last state_dict()" in caplog.text


@pytest.mark.parametrize("ending", sorted({KILL, signal.SIGTERM}))
def test_a_stream_with_a_state_goes_on_elsewhere_when_its_pool_ends(start_pool, ending):
    pools, dataset = [start_pool(), start_pool()], Resumable(60, 3, 60, 3)
    expected = values(make(DataLoader, dataset, num_workers=4))
    loader = make(ZmqLoader, dataset, num_workers=4, pools=[pool.address for pool in pools])

    def end_pool_of(pid):
        (pool,) = (
            p for p in pools if psutil.Process(p.process.pid) in psutil.Process(pid).parents()
        )
        pool.process.send_signal(ending)
        pool.process.wait(DEADLINE)

    assert_same(values(loader, {12: end_pool_of}), expected)


def test_a_plain_dataloaders_stream_goes_on_too():
    dataset = Resumable(30)
    ours = make(ZmqLoader, dataset, num_workers=1)
    with pytest.warns(UserWarning, match="takes none of its options"):
        rebuilt = DataLoader(
            dataset, 2, num_workers=1, generator=ours.generator, timeout=ours.timeout
        )
    assert_same(values(rebuilt, {3: kill}), values(make(DataLoader, dataset, num_workers=1)))


def test_a_persistent_stream_that_is_lost_between_epochs_goes_on(pool):
    dataset, arguments = Resumable(7, 8), {"num_workers": 2, "persistent_workers": True}
    theirs = make(DataLoader, dataset, **arguments)
    ours = make(ZmqLoader, dataset, pools=pool.address, **arguments)
    for _ in range(3):
        batches = list(ours)
        assert_same(values(batches), values(theirs))
        kill(int(batches[0][-1][0]))


@pytest.mark.parametrize(
    ("dataset", "remedy"),
    [
        (Stream(99, 99), r"Give the dataset state_dict\(\) and load_state_dict\(\)"),
        (Computed(99, lambda index: (index, os.getpid())), "--seeding batch"),
    ],
)
def test_any_other_lost_worker_is_an_error_that_names_the_remedy(workers, dataset, remedy):
    loader = make(ZmqLoader, dataset, seeding="worker", **{**workers, "num_workers": 2})
    with pytest.raises(PoolError, match=f"(?s)lost worker 1: .*killed by SIGKILL.*{remedy}"):
        values(loader, {3: kill})


def test_a_pool_that_is_lost_between_epochs_is_an_error_only_for_persistent_workers(start_pool):
    pool, dataset = start_pool(), Computed(4, lambda index: (index, 0))
    arguments = {"num_workers": 1, "seeding": "worker", "pools": pool.address}
    kept, fresh = (make(ZmqLoader, dataset, persistent_workers=p, **arguments) for p in (1, 0))
    assert len(list(kept)) == len(list(fresh)) == 2
    pool.process.kill()
    pool = start_pool(bind=pool.address)
    assert len(list(fresh)) == 2
    with pytest.raises(PoolError, match=f"lost worker 0: the pool at {pool.address} "):
        list(kept)


def test_a_stream_that_kills_every_worker_is_given_up(pool):
    class Fatal(Resumable):
        def __iter__(self):
            for sample in super().__iter__():
                yield os._exit(3) if self.position == 5 else sample

    with pytest.raises(PoolError, match=r"lost worker 0 3 times.*exited with code 3"):
        list(make(ZmqLoader, Fatal(9), num_workers=1, pools=pool.address))


def test_a_stream_on_a_pool_resumes_from_a_saved_state(pool):
    arguments = {"dataset": Resumable(20, 9, 14), "num_workers": 3}
    expected = values(make(DataLoader, **arguments))
    first, second = (make(ZmqLoader, pools=pool.address, **arguments) for _ in range(2))
    batches = iter(first)
    taken = values([next(batches) for _ in range(7)])
    second.load_state_dict(first.state_dict())
    assert_same(taken + values(second), expected)


def test_workers_wait_for_a_pool_that_starts_late(start_pool, tmp_path, caplog):
    (tmp_path / "pools").mkdir()
    batches = iter(make(ZmqLoader, Stream(4, 4), num_workers=2, pools=tmp_path / "pools"))
    pool = start_pool("--announce", tmp_path / "pools")
    assert len(list(batches)) == 4
    wait_until(lambda: pool.status()["batches"] == 4, "the pool has counted them")


def test_a_stream_waits_out_a_pool_that_is_slow_to_drain(start_pool, tmp_path, caplog):
    pool, dataset = start_pool("--announce", tmp_path / "pools"), Resumable(40)
    where = {"num_workers": 1, "pools": [pool.address, tmp_path / "pools"]}
    unmovable = iter(make(ZmqLoader, Stream(99), **where))
    next(unmovable)

    def replace_pool(_):
        pool.process.terminate()
        wait_until(lambda: pool.status()["draining"], "it drains")
        start_pool("--announce", tmp_path / "pools")

    expected = values(make(DataLoader, dataset, num_workers=1))
    assert_same(values(make(ZmqLoader, dataset, **where), {3: replace_pool}), expected)
    assert caplog.text.count("lost worker 0") == 1
    assert len(list(unmovable)) == 49
