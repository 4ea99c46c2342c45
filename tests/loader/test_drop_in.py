"""ZmqLoader against DataLoader, argument for argument."""

import itertools
import multiprocessing
import os
import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import Computed
from support import assert_same
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

from zmqloader import PoolError, ZmqLoader


def augmented(index):
    info = get_worker_info()
    return {
        "index": index,
        "worker": (info.id, info.num_workers, info.seed) if info else (),
        "draws": (random.random(), np.random.random(), torch.rand(())),
    }


class Stream(IterableDataset):
    """Worker i yields `lengths[i]` samples."""

    def __init__(self, lengths, make=augmented):
        self.lengths = lengths
        self.make = make

    def __iter__(self):
        worker = getattr(get_worker_info(), "id", 0)
        start = random.randrange(1000)
        return (self.make(start + i) for i in range(self.lengths[worker]))


class EagerSampler:
    """Draws from the trainer's generator on every call of iter(), and again for each batch."""

    def __iter__(self):
        return ([int(torch.randint(9, ())), i] for i in torch.randperm(7).tolist())


def reseed_numpy(worker_id):
    np.random.seed(worker_id + random.randrange(100))


@st.composite
def arguments(draw, iterable):
    chosen = {
        "num_workers": draw(st.integers(0, 3)),
        "generator": draw(st.booleans()),
        "worker_init_fn": draw(st.sampled_from([None, reseed_numpy])),
        "collate_fn": draw(st.sampled_from([None, lambda samples: (samples, random.random())])),
    }
    if chosen["num_workers"]:
        chosen["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        chosen["persistent_workers"] = draw(st.booleans())
    order = None if iterable else draw(st.sampled_from([None, "shuffle", "weighted", "batches"]))
    if order == "batches":
        return {**chosen, "batch_sampler": EagerSampler()}
    chosen["batch_size"] = draw(st.sampled_from([None, 1, 2, 4]))
    chosen["drop_last"] = bool(chosen["batch_size"]) and draw(st.booleans())
    if order == "shuffle":
        chosen["shuffle"] = True
    elif order == "weighted":
        chosen["sampler"] = WeightedRandomSampler(range(1, 10), 11)
    return chosen


def history(make_loader, dataset, chosen, stops):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(5) if chosen["generator"] else None
    loader = make_loader(dataset, **{**chosen, "generator": generator})
    seen = [[(batch, torch.rand(())) for batch in itertools.islice(loader, stop)] for stop in stops]
    return seen, torch.get_rng_state(), generator and generator.get_state(), random.random()


def with_worker_seeds(dataset, **chosen):
    return ZmqLoader(dataset, seeding="worker", **chosen)


STOPS = st.sampled_from([(None, None), (2, None)])


@pytest.mark.timeout(300)
@settings(max_examples=50)
@given(arguments(iterable=False), STOPS)
def test_worker_seeding_gives_dataloaders_batches_bit_for_bit(chosen, stops):
    dataset = Computed(13, augmented)
    expected = history(DataLoader, dataset, chosen, stops)
    assert_same(history(with_worker_seeds, dataset, chosen, stops), expected)


@pytest.mark.timeout(300)
@settings(max_examples=30)
@given(arguments(iterable=False), STOPS)
def test_batch_seeding_gives_dataloaders_order_and_random_state(chosen, stops):
    chosen["collate_fn"] = None
    assert_same(
        history(ZmqLoader, range(13), chosen, stops), history(DataLoader, range(13), chosen, stops)
    )


@settings(max_examples=40)
@given(arguments(iterable=True), st.lists(st.integers(0, 9), min_size=3, max_size=3))
def test_an_iterable_dataset_gives_dataloaders_batches(chosen, lengths):
    expected = history(DataLoader, Stream(lengths), chosen, (None, None))
    assert_same(history(ZmqLoader, Stream(lengths), chosen, (None, None)), expected)


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("source", [IterableWrapper, SequenceWrapper])
def test_datapipes_shuffle_and_shard_as_in_dataloader(workers, source):
    def pipe():
        numbers = source(list(range(20)))
        return numbers.shuffle().sharding_filter() if source is IterableWrapper else numbers

    chosen = {"batch_size": 3, "shuffle": True, "generator": False, **workers}
    expected = history(DataLoader, pipe(), chosen, (None, None))
    assert_same(history(ZmqLoader, pipe(), chosen, (None, None)), expected)


def test_spawned_workers_have_the_same_seeds():
    def draw(_):
        import torch  # only now, in a fresh worker

        return random.random(), torch.rand(()), torch.utils.data.get_worker_info().seed

    chosen = {"batch_size": 2, "num_workers": 2, "generator": True}
    spawned = {**chosen, "multiprocessing_context": "spawn"}
    expected = history(DataLoader, Computed(8, draw), chosen, [None])
    assert_same(history(with_worker_seeds, Computed(8, draw), spawned, [None]), expected)


def test_streams_out_of_order_still_give_each_sample_once():
    dataset = Stream([1, 9, 4], lambda _: get_worker_info().id)
    assert sorted(ZmqLoader(dataset, None, num_workers=3, in_order=False)) == [
        0,
        *[1] * 9,
        *[2] * 4,
    ]


def test_an_abandoned_stream_starts_over():
    loader = ZmqLoader(Stream([5, 3], bool), None, num_workers=2, persistent_workers=True)
    next(iter(loader))
    assert len(list(loader)) == 8


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_error_in_a_stream_names_its_place(num_workers):
    count = itertools.count()
    dataset = Stream([3], lambda _: 1 / (2 - next(count)))
    with pytest.raises(ZeroDivisionError, match="sample 2 of the IterableDataset"):
        list(ZmqLoader(dataset, num_workers=num_workers))


def test_a_stream_whose_worker_cannot_start_ends_after_the_error():
    batches = iter(ZmqLoader(Stream([5]), num_workers=1, worker_init_fn=lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == []


def test_new_persistent_workers_do_not_repeat_the_old_ones_draws():
    dataset = Computed(2, lambda _: random.random())
    loader = ZmqLoader(dataset, None, num_workers=1, persistent_workers=True, seeding="worker")
    first = list(loader)
    loader._iterator._engines._idle[0].close()  # as after a death between epochs
    assert not set(first) & set(loader)


def test_a_stream_longer_than_its_length_is_pointed_out():
    class Sized(Stream):
        def __len__(self):
            return 2

    loader = ZmqLoader(Sized([2, 2]), num_workers=2)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="reported to be 2"):
        assert len(list(loader)) == 4


def test_the_death_of_a_worker_with_a_state_is_an_error():
    with pytest.raises(PoolError, match=r"exited with code 4\.\sUnder seeding='worker'"):
        list(ZmqLoader(Computed(4, lambda _: os._exit(4)), num_workers=1, seeding="worker"))


def test_pools_must_be_told_the_number_of_workers_with_a_state():
    for dataset, seeding in (range(3), "worker"), (Stream([1]), "batch"):
        with pytest.raises(ValueError, match="Set num_workers to the number that the pools"):
            ZmqLoader(dataset, seeding=seeding, pools="tcp://127.0.0.1:1")
    with pytest.raises(ValueError, match="seeding must be"):
        ZmqLoader(range(3), seeding="epoch")


def test_an_endless_sampler_is_read_lazily_on_the_callers_thread(anywhere):
    threads = set()

    def endless():
        for index in itertools.count():
            threads.add(threading.current_thread())
            yield index, "extra"

    loader = ZmqLoader(
        Computed(0, lambda pair: pair[0]),
        batch_sampler=BatchSampler(endless(), 2, False),
        **anywhere,
    )
    assert [b.tolist() for b in itertools.islice(loader, 20)][-1] == [38, 39]
    assert threads == {threading.current_thread()}


def test_each_call_of_get_iterator_sees_the_dataset_afresh(leftovers):
    dataset = [0] * 4
    loader = ZmqLoader(dataset, None, num_workers=1, persistent_workers=True)
    first = loader._get_iterator()
    assert list(first) == [0] * 4
    dataset[:] = [1] * 4
    assert list(loader._get_iterator()) == [1] * 4
    first._shutdown_workers()
    leftovers()


def test_what_workers_put_on_a_queue_arrives():
    queue, received = multiprocessing.get_context("fork").Queue(), []
    reader = threading.Thread(target=lambda: received.extend(iter(queue.get, None)), daemon=True)
    reader.start()
    list(ZmqLoader(Computed(2000, lambda i: queue.put("line" * 50) or i), 500, num_workers=2))
    queue.put(None)
    reader.join(30)
    queue.cancel_join_thread()
    assert len(received) == 2000


@pytest.mark.filterwarnings("ignore:OnDevice.device is the subclass")
@pytest.mark.parametrize("early", [False, True])
def test_a_subclass_may_have_a_device_of_its_own(early):
    class OnDevice(ZmqLoader):
        def __init__(self, dataset, device):
            if early:
                self.device = device
            super().__init__(dataset)
            if not early:
                self.device = device

    loader = OnDevice([1], "meta")
    assert (loader.device, next(iter(loader)).is_cpu) == ("meta", True)


def test_the_profiler_sees_the_loader():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(ZmqLoader(range(2)))
    assert any(event.name.startswith("enumerate(DataLoader)#") for event in profile.events())


def test_multiprocessing_knows_a_worker_from_the_trainer(any_copy):
    def ask(_):
        parent = multiprocessing.parent_process()
        return multiprocessing.current_process().name, parent is not None and parent.is_alive()

    answers = set(ZmqLoader(Computed(8, ask), None, collate_fn=tuple, **any_copy))
    if any_copy == {"num_workers": 0}:
        assert answers == {("MainProcess", False)}
    else:
        assert answers <= {("Process-1", True), ("Process-2", True)}
