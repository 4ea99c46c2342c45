"""num_workers="auto" with real workers. A test waits for a count, and never for a rate."""

import copy
import os
import pickle
import random
import signal
import time

import psutil
import pytest
import torch
from support import DEADLINE, ZMQLOADER, cli_error, in_container, run, wait_until, write_script
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from zmqloader import ZmqLoader
from zmqloader._trainer.resources import Resources


class Sleepy:
    """Waits as if for I/O, and gives a random number and who made it."""

    def __init__(self, length=10**6, seconds=0.04):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if worker := get_worker_info():
            time.sleep(self.seconds)
            return index, random.random(), worker.id, worker.num_workers, os.getpid()
        return index, random.random()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


def auto(dataset, num_workers="auto", **options):
    generator = torch.Generator().manual_seed(0)
    return ZmqLoader(dataset, None, num_workers=num_workers, generator=generator, **options)


def count_of(loader):
    return Resources.of(loader).sizer.count


def take_until(iterator, is_done, step=0.0):
    """Return the samples up to the first for which `is_done` is true."""
    samples, deadline = [], time.monotonic() + DEADLINE
    while not (samples and is_done(samples[-1])):
        assert time.monotonic() < deadline
        samples.append(next(iterator))
        time.sleep(step)
    return samples


def test_workers_come_and_go_and_the_batches_stay_the_same(monkeypatch, leftovers, caplog):
    monkeypatch.setattr("zmqloader._trainer.auto.policy._LONG_PERIOD_SECONDS", 0.1)
    monkeypatch.setattr("zmqloader._trainer.auto.sizer.cpu_share", lambda: 2)
    monkeypatch.setattr("zmqloader._trainer.settings.cpu_share", lambda: 3)
    monkeypatch.setattr("zmqloader._trainer.settings._MOST_AUTO_WORKERS", 6)
    with auto(Sleepy(seconds=0.02)) as loader:
        iterator = iter(loader)
        samples = take_until(iterator, lambda sample: sample[2] >= 4)
        assert "num_workers='auto' has chosen" in loader.stats().advice
        pid = samples[-1][4]
        samples += take_until(iterator, lambda _: count_of(loader) <= 3, step=0.02)
        wait_until(lambda: not psutil.pid_exists(pid), "the worker has ended")
        samples += [next(iterator) for _ in range(10)]
    expected = zip(samples, auto(Sleepy(), 0), strict=False)
    assert all(sample[:2] == same for sample, same in expected)
    assert {sample[3] for sample in samples} == {6}
    assert all(sample[2] < sample[3] for sample in samples)
    assert not caplog.records
    del iterator
    leftovers()


@pytest.mark.parametrize("persistent", [False, True])
def test_short_epochs_add_up_and_the_count_is_kept(persistent):
    with auto(Sleepy(12), persistent_workers=persistent) as loader:
        epochs = iter(lambda: list(loader), None)
        last = take_until(epochs, lambda epoch: max(sample[2] for sample in epoch[:4]) == 3)[-1]
        assert [sample[0] for sample in last] == list(range(12))


def test_short_epochs_that_compute_stay_within_the_cpus(monkeypatch):
    def compute(index):
        done = time.thread_time() + 0.02
        while time.thread_time() < done:
            pass
        return get_worker_info().id

    monkeypatch.setattr("zmqloader._trainer.auto.sizer.cpu_share", lambda: 1)
    with auto(range(4), collate_fn=compute) as loader:
        epochs = iter(lambda: list(loader), None)
        seen = take_until(epochs, lambda _: Resources.of(loader).sizer.policy.limit == "cpus")
    assert max(map(max, seen)) <= 1


def test_workers_that_are_slow_to_start_and_one_that_dies():
    with auto(Sleepy(), worker_init_fn=lambda _: time.sleep(0.4)) as loader:
        iterator = iter(loader)
        samples = take_until(iterator, lambda sample: sample[2] >= 2)
        os.kill(samples[-1][4], signal.SIGKILL)
        samples += [next(iterator) for _ in range(40)]
    assert [sample[0] for sample in samples] == list(range(len(samples)))


def test_no_worker_is_added_without_memory(monkeypatch):
    monkeypatch.setattr("zmqloader._trainer.auto.sizer.memory_share", lambda: 0)
    with auto(Sleepy(20)) as loader:
        assert max(sample[2] for sample in loader) <= 1
        assert "no memory" in loader.stats().advice


def test_beside_a_pool(pool, patient):
    with auto(Sleepy(), pools=pool.address) as loader:
        samples = take_until(
            iter(loader), lambda _: count_of(loader) > 2 and len(loader.stats().sources) == 2
        )
    assert [sample[0] for sample in samples] == list(range(len(samples)))


def test_the_count_may_be_saved_in_a_checkpoint(tmp_path):
    count = auto(Sleepy(6)).num_workers
    torch.save({"workers": count}, tmp_path / "checkpoint")
    assert torch.load(tmp_path / "checkpoint", weights_only=True) == {"workers": count}


def test_states_copies_and_assignments():
    loader = auto(Sleepy(6, seconds=0), persistent_workers=True)
    assert isinstance(loader.num_workers, int) and loader.num_workers >= 1
    iterator = iter(loader)
    first, state = next(iterator), loader.state_dict()
    fixed = auto(Sleepy(6), 0)
    fixed.load_state_dict(state)
    assert [sample[:2] for sample in iterator] == list(fixed)
    for other in pickle.loads(pickle.dumps(loader)), copy.copy(loader):
        assert next(iter(other))[3] == first[3] >= 64
    loader.num_workers = number = int(loader.num_workers)
    assert next(iter(loader))[3] == number
    loader.num_workers = "auto"
    assert next(iter(loader))[3] == first[3]
    assert next(iter(DataLoader(Sleepy(1), None, num_workers=loader.num_workers)))[3] == number


def test_it_is_refused_where_the_batches_would_change():
    with pytest.raises(ValueError, match=r"an IterableDataset.*Give num_workers a number\.$"):
        auto(Stream())
    with pytest.raises(ValueError, match="or use seeding='batch'"):
        auto(range(3), seeding="worker")
    with pytest.raises(ValueError, match="a number or 'auto', not 'many'"):
        auto(range(3), "many")
    loader, stream = auto(range(3)), auto(Stream(), 1)
    with pytest.raises(ValueError, match="depend on the number of workers"):
        loader.seeding = "worker"
    with pytest.raises(ValueError, match="depend on the number of workers"):
        stream.num_workers = "auto"
    assert (loader.seeding, stream.num_workers) == ("batch", 1)
    error = cli_error("run", "--workers", "auto", "--seeding", "worker", "true")
    assert "Use --seeding batch" in error


def test_a_sampler_that_keeps_drawing_from_a_global_generator_is_reported(recwarn):
    list(auto(range(9), sampler=torch.utils.data.SubsetRandomSampler(range(9))))
    assert not [warning for warning in recwarn if "sampler" in str(warning.message)]
    with pytest.warns(UserWarning, match="Give the sampler a generator of its own"):
        list(auto(range(9), sampler=(random.randrange(9) for _ in range(5))))


PROGRAM = """
    import time
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Sleepy:
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            time.sleep(0.04)
            return get_worker_info().id

    class Stream(IterableDataset):
        def __iter__(self):
            yield get_worker_info().num_workers

    print(any(worker >= 2 for worker in DataLoader(Sleepy(), None, num_workers=1)))
    print(list(DataLoader(Stream(), None, num_workers=2)))
    print(list(DataLoader(range(2), None)))
"""


def test_run_changes_the_count_of_each_loader_that_allows_it(tmp_path):
    script = write_script(tmp_path, PROGRAM, "train.py")[-1]
    result = run(in_container([*ZMQLOADER, "run", "--workers", "auto", script]))
    assert result.stdout.splitlines() == ["True", "[2, 2]", "[0, 1]"]
    assert "this loader keeps num_workers=2. With an IterableDataset" in result.stderr
    assert "this loader has num_workers=0" in result.stderr
