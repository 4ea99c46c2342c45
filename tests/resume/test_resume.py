"""A loader that is given a saved state yields the batches that the first run would have."""

import copy
import itertools
import json
import random
import warnings

import numpy as np
import pytest
import torch
from resuming import assert_resumes, plain, seed_all, train
from samples import Computed, block_until, noisy, recorded
from support import TESTS
from torch.utils import data

from zmqloader import ShardSampler, StoreDataset, ZmqLoader, ZmqLoaderError, pack
from zmqloader._trainer.resume import history

LENGTH = 11
DATASET = noisy(LENGTH, size=2)


class Eager:
    """Shuffles in iter(), with numpy's global generator, and counts its own epochs."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(np.random.permutation(LENGTH), self.epoch).reshape(-1, 1))


class Lazy:
    """Draws each index from Python's global generator only when it is asked for."""

    def __iter__(self):
        return (random.randrange(LENGTH) for _ in range(LENGTH))


class Rewinding:
    """Has a state, and goes on to its next epoch by itself as it runs out."""

    def __init__(self):
        self.state = {"round": 0, "next": 0}

    def __iter__(self):
        while self.state["next"] < LENGTH:
            self.state["next"] += 1
            yield (self.state["next"] * (3 + self.state["round"])) % LENGTH
        self.state.update(round=self.state["round"] + 1, next=0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Remembering(data.DistributedSampler):
    """Has a state that, once loaded, applies only to its next iteration."""

    given = start = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        for index in list(super().__iter__())[self.given :]:
            self.given += 1
            yield index

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


class Cursor:
    """An iterator whose state is the indices that it has yet to give."""

    def __init__(self, order):
        self.order = order

    def __next__(self):
        if not self.order:
            raise StopIteration
        return self.order.pop()

    def __iter__(self):
        return self

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


class WithCursor:
    """Only its iterator has a state."""

    def __init__(self, source=random):
        self.source = source

    def __iter__(self):
        return Cursor(self.source.sample(range(LENGTH), LENGTH))


def own_generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


SAMPLERS = {
    "sequential": lambda: {"batch_size": 3},
    "shuffle": lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "generator": lambda: {"batch_size": 3, "shuffle": True, "generator": own_generator()},
    "replacement": lambda: {
        "batch_size": 30,
        "sampler": data.RandomSampler(DATASET, True, 100, own_generator()),
    },
    "weighted": lambda: {"batch_size": 3, "sampler": data.WeightedRandomSampler(range(1, 12), 9)},
    "subset": lambda: {"batch_size": 2, "sampler": data.SubsetRandomSampler([1, 3, 5, 7, 9])},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(DATASET, 2, 1)},
    "shard": lambda: {"batch_size": 3, "sampler": ShardSampler(DATASET)},
    "lazy": lambda: {"batch_size": 3, "sampler": Lazy()},
    "rewinding": lambda: {"batch_size": 3, "sampler": Rewinding()},
    "remembering": lambda: {"batch_size": 2, "sampler": Remembering(DATASET, 2, 1)},
    "cursor": lambda: {"batch_size": 3, "sampler": WithCursor()},
}


def set_epoch(loader, epoch):
    """Call set_epoch on the samplers that do not count epochs by themselves."""
    if (
        isinstance(loader.sampler, data.DistributedSampler)
        and type(loader.sampler) is not ShardSampler
    ):
        loader.sampler.set_epoch(epoch)


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 0), (0, 1)])
def test_from_every_position_the_rest_of_the_run_is_the_same(name, before, after):
    def make(workers):
        return ZmqLoader(DATASET, num_workers=workers, **SAMPLERS[name]())

    batches = assert_resumes(
        make, {"workers": before}, {"workers": after}, every=1 + 2 * after, set_epoch=set_epoch
    )
    assert len({str(batch) for _, batch in batches}) == len(batches) > 5


@pytest.mark.parametrize("before", [0, 1])
@pytest.mark.parametrize("eager", [False, True])
def test_seeds_are_drawn_as_they_were_with_the_first_runs_workers(before, eager):
    def make(workers):
        if eager:
            return ZmqLoader(DATASET, batch_sampler=Eager(), num_workers=workers)
        return ZmqLoader(DATASET, 4, True, num_workers=workers, persistent_workers=workers > 0)

    assert_resumes(make, {"workers": before}, {"workers": 1 - before}, 3, every=4 + 5 * eager)


def test_peeks_at_the_loader_and_copies_of_it_are_no_epochs():
    def run(state):
        loader, seen, saved = ZmqLoader(DATASET, 3, sampler=ShardSampler(DATASET)), [], None
        next(iter(loader))
        if state:
            loader.load_state_dict(state)
        for epoch in range(loader.state_dict()["epoch"], 2):
            for batch in loader:
                seen.append(plain(batch))
                if not state and len(seen) == 2:
                    next(iter(loader))
                    list(copy.copy(loader))
                if not state and len(seen) == 3:
                    saved = loader.state_dict()
            assert loader.state_dict()["epoch"] == epoch + 1
        return seen, saved

    seen, state = run(None)
    assert (state["epoch"], state["batches"]) == (0, 3)
    assert run(state)[0] == seen[3:]


def test_a_sampler_with_a_state_around_one_without():
    class Counting:
        given = start = 0

        def __iter__(self):
            self.given, self.start = self.start, 0
            for index in list(data.RandomSampler(DATASET))[self.given :]:
                self.given += 1
                yield index

        state_dict, load_state_dict = Remembering.state_dict, Remembering.load_state_dict

    assert_resumes(lambda: ZmqLoader(DATASET, 3, sampler=Counting()), {}, {})


class Reversed(ShardSampler):
    """Gives other indices than those that its base class computes."""

    def __iter__(self):
        yield from reversed(list(super().__iter__()))


class Lookalike:
    """Has a seekable sampler's attributes, which mean something else here."""

    epoch, rank, world_size = 0, 5, 7

    def __iter__(self):
        return iter(np.roll(range(LENGTH), self.epoch).tolist())

    def set_epoch(self, epoch):
        self.epoch = epoch

    def _indices(self, *_):
        raise AssertionError("the loader took this for a seekable sampler")

    _settings = _indices


@pytest.mark.parametrize("make", [lambda: Reversed(DATASET), Lookalike], ids=["subclass", "other"])
def test_a_sampler_that_only_seems_seekable_is_run_again(make):
    assert_resumes(lambda: ZmqLoader(DATASET, 3, sampler=make()), {}, {})
    state = midway(ZmqLoader(DATASET, 3, sampler=make()))
    with pytest.raises(ZmqLoaderError, match="batch_size was 3 and is now 2"):
        ZmqLoader(DATASET, 2, sampler=make()).load_state_dict(state)


def test_a_subclass_of_shard_sampler_keeps_its_settings_checked():
    state = midway(ZmqLoader(DATASET, 3, sampler=Reversed(DATASET)))
    with pytest.raises(ZmqLoaderError, match="seed was 0 and is now 1"):
        ZmqLoader(DATASET, 3, sampler=Reversed(DATASET, seed=1)).load_state_dict(state)


def test_between_epochs_a_changed_seed_or_generator_is_noted():
    for before, after in [
        ({"sampler": ShardSampler(DATASET)}, {"sampler": ShardSampler(DATASET, seed=1)}),
        ({"generator": own_generator()}, {}),
    ]:
        first = ZmqLoader(DATASET, **before)
        list(first)
        with pytest.warns(UserWarning, match="seed was 0 and is now 1|no longer there"):
            ZmqLoader(DATASET, **after).load_state_dict(first.state_dict())


def test_on_other_workers_and_pools(anywhere):
    def make(**placement):
        return ZmqLoader(DATASET, 3, shuffle=True, **placement)

    assert_resumes(make, {"num_workers": 3, "device": "cpu"}, anywhere, every=3)


def test_persistent_workers_keep_their_seed(workers):
    def make(**placement):
        return ZmqLoader(DATASET, 4, shuffle=True, persistent_workers=True, **placement)

    assert_resumes(make, {"num_workers": 1}, workers, every=2)


def test_a_sampler_that_only_its_state_can_repeat():
    def make(**placement):
        return ZmqLoader(DATASET, 2, sampler=WithCursor(random.SystemRandom()), **placement)

    assert_resumes(make, {"num_workers": 2}, {}, epochs=1)


def test_the_model_draws_what_it_would_have():
    def run(state):
        loader, draws = ZmqLoader(DATASET, 3, shuffle=True), []
        if state:
            loader.load_state_dict(state)
            torch.nn.Linear(3, 3)
        for number, _ in enumerate(loader):
            draws.append(torch.rand(()).item())
            state = loader.state_dict() if number == 1 else state
        return draws, state

    draws, state = run(None)
    assert run(state)[0] == draws[2:]


def test_skipped_samples_are_not_read(tmp_path, workers):
    first = ZmqLoader(range(40), 4, shuffle=True, num_workers=2)
    taken = torch.cat(list(itertools.islice(first, 6))).tolist()
    second = ZmqLoader(recorded(40, tmp_path), 4, shuffle=True, **workers)
    second.load_state_dict(first.state_dict())
    rest = torch.cat(list(second)).tolist()
    assert sorted(taken + rest) == list(range(40))
    assert {int(path.name) for path in tmp_path.iterdir()} == set(rest)


def test_the_state_is_small_and_plain():
    loader = ZmqLoader(range(10**6), 256, shuffle=True, num_workers=2, prefetch_factor=8)
    list(itertools.islice(loader, 3))
    state = loader.state_dict()
    assert (state["epoch"], state["batches"]) == (0, 3)
    assert len(json.dumps(state)) < 16_000


def test_batches_that_came_out_of_order(tmp_path):
    def read(index):
        block_until(tmp_path / "go") if index == 0 else None
        return index

    first = ZmqLoader(Computed(12, read), None, num_workers=2, in_order=False, prefetch_factor=1)
    batches = iter(first)
    taken = list(itertools.islice(batches, 4))
    (tmp_path / "go").touch()
    second = ZmqLoader(range(12), None)
    second.load_state_dict(first.state_dict())
    assert 0 not in taken
    assert list(second) == sorted(set(range(12)) - set(taken))


def test_a_failed_batch_counts_only_once_the_loop_has_gone_on(workers):
    first = ZmqLoader(Computed(6, lambda index: index if index != 1 else 1 / 0), None, **workers)
    batches, second = iter(first), ZmqLoader(range(6), None)
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert list(second) == [1, 2, 3, 4, 5]
    next(batches)
    second.load_state_dict(first.state_dict())
    assert list(second) == [3, 4, 5]


def test_an_unused_iterator_does_not_use_up_the_state():
    seed_all(0)
    batches, states = train(ZmqLoader(DATASET, 3, shuffle=True), 2)
    for count, state in states[2], states[5]:
        loader = ZmqLoader(DATASET, 3, shuffle=True, num_workers=1)
        loader.load_state_dict(state)
        iter(loader)
        assert plain(next(iter(loader))) == batches[count][1]


def midway(loader):
    """Take two batches, and return the loader's state."""
    list(itertools.islice(loader, 2))
    return loader.state_dict()


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"dataset": range(21)}, "length was 20 and is now 21"),
        ({}, {"batch_size": 3}, "batch_size was 2 and is now 3"),
        ({}, {"shuffle": True}, "'SequentialSampler' and is now 'RandomSampler'"),
        ({"seeding": "worker"}, {}, "seeding was 'worker' and is now 'batch'"),
        (
            {"sampler": data.DistributedSampler(range(20), 2, 0)},
            {"sampler": data.DistributedSampler(range(20), 3, 0)},
            "world size was 2 and is now 3, which only a ShardSampler",
        ),
        (
            {"sampler": data.DistributedSampler(range(20), 2, 0)},
            {"sampler": data.DistributedSampler(range(20), 2, 0, seed=1)},
            "does not give the indices that it gave",
        ),
    ],
)
def test_a_state_that_does_not_fit(before, after, message):
    usual = {"dataset": range(20), "batch_size": 2}
    loader = ZmqLoader(**usual | after)
    with pytest.raises(ZmqLoaderError, match=message):
        loader.load_state_dict(midway(ZmqLoader(**usual | before)))
        iter(loader)


def test_another_store_is_refused_within_an_epoch_and_noted_between_two(tmp_path):
    for name, samples in ("a", range(6)), ("b", range(1, 7)):
        pack(samples, tmp_path / name)
    first, second = (ZmqLoader(StoreDataset(tmp_path / name), None) for name in "ab")
    with pytest.raises(ZmqLoaderError, match="content id"):
        second.load_state_dict(midway(first))
    list(first)
    with pytest.warns(UserWarning, match="goes on with epoch 2.*content id") as caught:
        second.load_state_dict(first.state_dict())
    assert caught[0].filename == __file__
    assert len(list(second)) == 6


@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_under_worker_seeding_the_indices_resume_and_no_draw_is_repeated(arguments):
    def run(state):
        seed_all(0)  # as the script would in both runs
        dataset = Computed(8, lambda index: (index, random.random()))
        return train(ZmqLoader(dataset, 2, True, seeding="worker", **arguments), 3, state)

    batches, states = run(None)
    places = [states[2], states[8]] + [states[5]] * ("persistent_workers" in arguments)
    for count, state in places:
        with pytest.warns(UserWarning, match="random draws will differ") as caught:
            rest, _ = run(state)
        assert sum("draws" in str(one.message) for one in caught) == 1
        assert [batch[0] for _, batch in rest] == [batch[0] for _, batch in batches[count:]]
        draws = [draw for _, batch in batches[:count] + rest for draw in batch[1]]
        assert len(set(draws)) == 24


def test_a_peek_inside_a_resumed_epoch_does_not_hold_the_state_back():
    loader = ZmqLoader(range(20), 2)
    loader.load_state_dict(midway(ZmqLoader(range(20), 2)))
    batches = iter(loader)
    next(iter(loader))
    next(batches), next(batches)
    assert loader.state_dict()["batches"] == 4


def test_an_epoch_that_is_run_twice_counts_once_against_the_memory_for_replay(monkeypatch):
    monkeypatch.setattr(history, "_MAX_PAST_BYTES", 2 * history._USUAL_EPOCH_BYTES)
    loader = ZmqLoader(range(4), 2)
    list(loader)
    state = loader.state_dict()
    for _ in range(2):
        list(loader), list(loader)
        loader.load_state_dict(state)
    assert loader.replay(1, epoch=0).tolist() == [2, 3]


def test_a_sampler_that_shares_a_generator_with_the_model_cannot_be_exact():
    first = ZmqLoader(range(LENGTH), 2, sampler=Lazy())
    for _ in itertools.islice(first, 3):
        random.random()
    second = ZmqLoader(range(LENGTH), 2, sampler=Lazy())
    second.load_state_dict(first.state_dict())
    for _ in range(2):  # a second try must not silently start the epoch afresh
        with pytest.raises(ZmqLoaderError, match="nothing else uses"):
            iter(second)


def test_another_ranks_state_serves_only_a_sampler_that_knows_its_rank(monkeypatch):
    def loader(rank, **arguments):
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", str(rank))
        arguments = arguments or {"sampler": Remembering(range(20), 2, rank)}
        return ZmqLoader(range(20), 2, num_workers=1, **arguments)

    for count in 0, 2:
        first = loader(0)
        list(itertools.islice(first, count))
        state, second = first.state_dict(), loader(1)
        second.load_state_dict(state)
        assert torch.cat(list(second)).tolist() == torch.cat(list(loader(1))[count:]).tolist()
    state = midway(loader(0, shuffle=True))
    with pytest.raises(ZmqLoaderError, match="each rank's own state"):
        loader(1, shuffle=True).load_state_dict(state)


def test_setting_another_epoch_gives_up_the_saved_one():
    first, second = (ZmqLoader(range(20), 2, sampler=ShardSampler(range(20))) for _ in "12")
    second.load_state_dict(midway(first))
    second.sampler.set_epoch(7)
    with pytest.warns(UserWarning, match="rest of that epoch is skipped") as caught:
        assert len(list(second)) == 10
    assert caught[0].filename == __file__


def test_a_samplers_state_that_cannot_be_saved_does_not_stop_training():
    class Odd(Rewinding):
        def state_dict(self):
            return {"seen": set()}

    loader = ZmqLoader(range(LENGTH), 2, sampler=Odd())
    with pytest.warns(UserWarning, match="holds a set, which a checkpoint cannot"):
        state = midway(loader)
    with pytest.raises(ZmqLoaderError, match="holds a set"):
        loader.load_state_dict(state)


def test_an_invalid_state_is_refused_with_its_reason():
    loader = ZmqLoader(range(9))
    state = midway(loader)
    for change, message in [
        ({"version": 2}, "Upgrade zmqloader"),
        ({"details": state["details"][:-8]}, "damaged"),
        ({"batches": 0}, "were changed"),
    ]:
        with pytest.raises(ZmqLoaderError, match=message):
            loader.load_state_dict(state | change)
    with pytest.raises(ZmqLoaderError, match="not what a ZmqLoader's"):
        loader.load_state_dict({"_snapshot": {}})


def saved_loaders():
    """Return the loaders whose states are in fixtures/state-v1.json."""
    names = "shuffle", "generator", "distributed", "shard", "lazy", "rewinding", "cursor"
    return {name: ZmqLoader(DATASET, **SAMPLERS[name]()) for name in names}


def test_states_of_version_1_still_resume():
    saved, loaders = json.loads((TESTS / "fixtures/state-v1.json").read_text()), saved_loaders()
    assert saved.keys() >= loaders.keys()
    for name, loader in loaders.items():
        for case in saved[name]:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                rest, _ = train(loader, 2, case["state"], set_epoch)
            assert json.loads(json.dumps(rest)) == case["rest"], name
