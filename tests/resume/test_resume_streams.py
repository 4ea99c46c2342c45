"""An IterableDataset resumes where each worker's copy of it had got to."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from resuming import assert_resumes, plain, seed_all, through_a_file, train
from samples import block_until
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from zmqloader import ZmqLoader, ZmqLoaderError
from zmqloader._fetch.stream import reader
from zmqloader._trainer.iterator import BatchIterator
from zmqloader._trainer.resources import Resources
from zmqloader._trainer.resume.sampler_state import SamplerParts
from zmqloader._trainer.resume.state import setup_of
from zmqloader._trainer.resume.state_checks import decode_and_check_state
from zmqloader._trainer.settings import Options


def my_samples():
    """Return this worker's samples.

    The workers' lengths differ: one ends on a full batch of 2, and one has only a short batch.
    """
    info = get_worker_info()
    return range(7) if info is None else [range(4), range(10, 17), range(20, 21)][info.id]


class Rewinding(IterableDataset):
    """Has a state, and goes on to its next epoch by itself as it runs out."""

    def __init__(self):
        self.rounds = self.next = 0
        self.own = np.random.default_rng(0)

    def __iter__(self):
        for value in my_samples()[self.next :]:
            self.next += 1
            yield value, self.rounds, random.random(), torch.rand(()), self.own.random()
        self.rounds, self.next = self.rounds + 1, 0

    def state_dict(self):
        return {"rounds": self.rounds, "next": self.next}

    def load_state_dict(self, state):
        self.rounds, self.next = state["rounds"], state["next"]


class Reader:
    """An iterator that has a state."""

    position = 0

    def __next__(self):
        if self.position == len(my_samples()):
            raise StopIteration
        self.position += 1
        return my_samples()[self.position - 1], np.random.random()

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class WithReader(IterableDataset):
    """Only its iterator has a state."""

    def __iter__(self):
        return Reader()


class Stateless(IterableDataset):
    """Neither it nor its iterator has a state."""

    def __iter__(self):
        return ((value, random.random()) for value in my_samples())


@pytest.mark.parametrize("kind", [Rewinding, WithReader])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"drop_last": True},
        {"num_workers": 3},
        {"num_workers": 3, "persistent_workers": True},
        {"num_workers": 2, "persistent_workers": True, "drop_last": True, "device": "cpu"},
    ],
    ids=str,
)
def test_from_every_position_the_rest_of_the_run_is_the_same(kind, arguments):
    assert len(assert_resumes(lambda: ZmqLoader(kind(), 2, **arguments), {}, {})) >= 6


def midway(loader):
    """Take two batches, and return the loader's state."""
    list(itertools.islice(loader, 2))
    return loader.state_dict()


def test_num_workers_must_not_change():
    state = midway(ZmqLoader(Rewinding(), 2, num_workers=2))
    with pytest.raises(ZmqLoaderError, match="num_workers was 2 and is now 3"):
        ZmqLoader(Rewinding(), 2, num_workers=3).load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 2])
def test_without_a_state_it_reads_past_what_was_delivered(workers):
    assert_resumes(lambda: ZmqLoader(Stateless(), 2, num_workers=workers), {}, {}, every=2)


def test_a_shuffle_from_the_generator_that_the_model_uses_too():
    class Shuffled(IterableDataset):
        def __iter__(self):
            for value in torch.randperm(9):
                yield (value,)

    def run(state):
        loader = ZmqLoader(Shuffled(), 2)
        loader.load_state_dict(state) if state else None
        batches, steps = iter(loader), []
        torch.rand(0 if state else 5)
        for batch in batches:
            steps.append((plain(batch), torch.rand(()).item(), loader.state_dict()))
        return steps

    whole = run(None)
    assert [step[:2] for step in run(whole[1][2])] == [step[:2] for step in whole[2:]]


class Made(IterableDataset):
    """Has no state, and gives what a function returns."""

    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return iter(self.function())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (lambda: [(7, n + 1) for n in range(9)], r"sample\[1\] is not what it was"),
        (lambda: [(7, n) for n in range(3)], "gave 3 samples in place of 4"),
    ],
)
def test_a_stream_that_gives_other_samples_is_refused(workers, samples, message):
    first = ZmqLoader(Made(lambda: [(7, n) for n in range(9)]), 2, num_workers=workers)
    second = ZmqLoader(Made(samples), 2, num_workers=workers)
    second.load_state_dict(midway(first))
    with pytest.raises(ZmqLoaderError, match=message):
        next(iter(second))


SAMPLES = {
    "shared start": lambda n: {"tokens": [*range(3000), n]},
    "mixed list": lambda n: [*range(50), None, "a", n],
    "padded tensor": lambda n: torch.tensor([1, 2, 3, n] + [0] * 2044),
    "padded array": lambda n: np.array([1, 2, 3, n] + [0] * 500_000),
    "bfloat16": lambda n: torch.tensor([[0, n], [0, 0]], dtype=torch.bfloat16).T,
    "object": lambda n: SimpleNamespace(inner=SimpleNamespace(_n=n)),
    "many fields": lambda n: {**{f"a{key}": 0 for key in range(99)}, "n": n},
    "set": lambda n: {n, "a"},
    "image": lambda n: Image.new("L", (2, 2), n),
}


def resumed_on(first, second):
    first, second = (ZmqLoader(Made(one), 2, collate_fn=list) for one in (first, second))
    second.load_state_dict(midway(first))
    return list(second)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_samples_that_are_nearly_alike_are_told_apart(name):
    def samples(order):
        return lambda: map(SAMPLES[name], order)

    assert len(resumed_on(samples(range(6)), samples(range(6)))) == 1
    with pytest.raises(ZmqLoaderError, match="would repeat some samples"):
        resumed_on(samples(range(6)), samples(range(6)[::-1]))


def test_samples_that_cannot_be_told_apart_give_a_warning():
    with pytest.warns(UserWarning, match="cannot tell its samples apart"):
        resumed_on(*[lambda: [(7, object()) for _ in range(6)]] * 2)


class Lazy(Rewinding):
    """Makes its generator only when it first needs it."""

    def __init__(self):
        self.rounds, self.next, self.own = 0, 0, None

    def draw(self):
        self.own = self.own or np.random.default_rng(0)
        return self.own.random()

    def __iter__(self):
        for value in my_samples()[self.next :]:
            self.next += 1
            yield value, self.draw() if value > 1 else 0.0
        self.next = 0


class LazyWithoutState(IterableDataset):
    own, draw = None, Lazy.draw

    def __iter__(self):
        return ((value, self.draw()) for value in my_samples())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", [Lazy, LazyWithoutState])
@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_generator_that_is_made_on_first_use(kind, arguments):
    assert_resumes(lambda: ZmqLoader(kind(), 2, **arguments), {}, {}, every=1 + len(arguments))


class LazyShuffle(Lazy):
    """Shuffles as its iterator starts, so the saved generator would give it another order."""

    adds_noise = False

    def __iter__(self):
        self.own = self.own or np.random.default_rng(0)
        for value in self.own.permutation(12)[self.next :]:
            self.next += 1
            yield value, self.adds_noise and self.draw()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_late_generator_that_decides_the_order_is_left_to_the_dataset(monkeypatch):
    assert_resumes(lambda: ZmqLoader(LazyShuffle(), 2), {}, {}, epochs=1)
    monkeypatch.setattr(LazyShuffle, "adds_noise", True)
    whole, states = train(ZmqLoader(LazyShuffle(), 2), 1)
    with pytest.warns(UserWarning, match=r"\[dataset\].own cannot be restored"):
        rest, _ = train(ZmqLoader(LazyShuffle(), 2), 1, states[2][1])
    assert [batch[0] for _, batch in rest] == [batch[0] for _, batch in whole[2:]]


def test_only_other_noise_on_the_same_samples_is_a_warning():
    def noise():
        return torch.from_numpy(np.random.default_rng().random(3))

    first, second = (ZmqLoader(Made(lambda: [(n, noise()) for n in range(6)]), 2) for _ in "12")
    second.load_state_dict(midway(first))
    with pytest.warns(UserWarning, match=r"same order, but sample\[1\] is not"):
        assert [numbers.tolist() for numbers, _ in second] == [[4, 5]]
    first, second = (ZmqLoader(Made(lambda: [(7, noise()) for _ in range(6)]), 2) for _ in "12")
    second.load_state_dict(midway(first))
    with pytest.raises(ZmqLoaderError, match="would repeat some samples"):
        iter(second)


class Numbers(IterableDataset):
    """Each worker goes on from `given`, in its own hundred."""

    def __init__(self, given=0, gate=None):
        self.given, self.gate = given, gate

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        if worker and self.gate:
            block_until(self.gate)
        while self.given < 20:
            self.given += 1
            yield 100 * worker + self.given - 1
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def numbers(batches):
    return [number for batch in batches for number in batch.tolist()]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("place", "taken"), [(12, None), (12, 0), (12, 1), (19, 1)])
def test_a_place_that_the_user_has_set_is_saved(workers, place, taken):
    first, second = (ZmqLoader(Numbers(n), 2, num_workers=workers) for n in (place, 0))
    before = [] if taken is None else numbers(itertools.islice(first, taken))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert before + numbers(second) == list(range(place, 20))


@pytest.mark.parametrize("starts", [False, True])
def test_a_place_that_the_user_has_set_between_epochs_is_saved(starts):
    first, second = ZmqLoader(Numbers(), 2), ZmqLoader(Numbers(), 2)
    list(first)
    first.dataset.load_state_dict({"given": 16})
    iter(first) if starts else None
    second.load_state_dict(first.state_dict())
    assert numbers(second) == [16, 17, 18, 19]


@pytest.mark.parametrize("workers", [0, 1])
def test_set_epoch_has_its_effect_before_and_after_loading(workers):
    class WithEpoch(Restarting):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return ((self.epoch, value) for (value,) in super().__iter__())

        def state_dict(self):
            return {**super().state_dict(), "epoch": self.epoch}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.epoch = state["epoch"]

    def set_epoch(loader, epoch):
        loader.dataset.set_epoch(epoch)

    def make():
        return ZmqLoader(WithEpoch(), 2, num_workers=workers)

    assert_resumes(make, {}, {}, every=1 + 2 * workers, set_epoch=set_epoch)
    first, second = make(), make()
    list(first)
    second.dataset.set_epoch(1)
    second.load_state_dict(first.state_dict())
    assert plain(next(iter(second))) == [[1, 1], [0, 1]]


def skip_two(_):
    get_worker_info().dataset.given += 2


def test_a_worker_that_has_not_produced_keeps_its_place(workers, tmp_path):
    arguments = {**workers, "num_workers": 2, "in_order": False, "worker_init_fn": skip_two}
    first = ZmqLoader(Numbers(10, tmp_path / "go"), 2, **arguments)
    batches, second = iter(first), ZmqLoader(Numbers(), 2, **arguments)
    before = numbers([next(batches)])
    second.load_state_dict(first.state_dict())
    (tmp_path / "go").touch()
    first.close()
    assert sorted(before + numbers(second)) == [*range(12, 20), *range(112, 120)]


class Restarting(IterableDataset):
    """Starts over at each iter(), unless it has just been given a state."""

    given = start = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        for value in my_samples()[self.given :]:
            self.given += 1
            yield (value,)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


class Carrying(IterableDataset):
    """Has no state, but counts its epochs and shuffles a list and an array in place."""

    def __init__(self):
        self.epoch, self.files, self.rows = 0, list("abcdefg"), np.arange(14).reshape(7, 2)

    def __iter__(self):
        self.epoch += 1
        random.shuffle(self.files)
        np.random.shuffle(self.rows)
        for value, name, row in zip(my_samples(), self.files, self.rows, strict=False):
            yield value, ord(name), self.epoch, row.copy()


@pytest.mark.parametrize("kind", [Rewinding, Restarting, Carrying])
@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1}], ids=str
)
def test_at_the_start_of_an_epoch_after_whole_and_broken_off_ones(kind, arguments):
    seed_all(0)
    first, cases = ZmqLoader(kind(), 2, **arguments), []
    for length in 1, 2, None, 0, None:
        batches = iter(first)
        state = first.state_dict()
        cases.append((state, length, list(map(plain, itertools.islice(batches, length)))))
    for state, length, expected in cases[1:3] + cases[4:]:
        seed_all(99)
        with ZmqLoader(kind(), 2, **arguments) as second:
            second.load_state_dict(through_a_file(state))
            iter(second)  # An iterator that is dropped unused changes nothing.
            assert list(map(plain, itertools.islice(second, length))) == expected


def test_a_plain_dataloader_with_persistent_workers_resumes():
    first = ZmqLoader(Numbers(10), 2, num_workers=1, persistent_workers=True)
    state = decode_and_check_state(midway(first))
    second = DataLoader(Numbers(), 2, num_workers=1, persistent_workers=True)
    options = Options("worker")
    batches = BatchIterator(second, options)
    next(batches)
    Resources.of(second).history.load(state, setup_of(second, options), SamplerParts.of(second))
    batches._reset(second)
    assert numbers(batches) == [14, 15, 16, 17, 18, 19]
    batches._shutdown_workers()


def test_a_datapipe_resumes():
    def make():
        pipe = IterableWrapper(range(9)).shuffle(buffer_size=4).sharding_filter().batch(1)
        return ZmqLoader(pipe.map(tuple), 2, num_workers=1, persistent_workers=True)

    assert_resumes(make, {}, {}, every=5)


def test_a_state_dict_that_raises_does_not_stop_training():
    class Broken(Rewinding):
        def state_dict(self):
            raise NotImplementedError

    loader = ZmqLoader(Broken(), 2, num_workers=1)
    with pytest.warns(UserWarning, match="raised NotImplementedError"):
        state = midway(loader)
    with pytest.raises(ZmqLoaderError, match="raised NotImplementedError"):
        loader.load_state_dict(state)


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_state_that_is_slow_to_save_is_saved_less_often(monkeypatch, tmp_path, arguments):
    class Counted(Rewinding):
        def state_dict(self):
            with (tmp_path / "saves").open("a") as log:
                log.write(".")
            return super().state_dict()

    monkeypatch.setattr(reader, "_CHEAP_SECONDS", -1)
    monkeypatch.setattr(reader, "_MAX_TIME_FRACTION", 1e-12)
    assert len(list(ZmqLoader(Counted(), 1, **arguments))) >= 7
    assert len((tmp_path / "saves").read_text()) == arguments.get("num_workers", 1)
    assert_resumes(lambda: ZmqLoader(Rewinding(), 2, **arguments), {}, {})
