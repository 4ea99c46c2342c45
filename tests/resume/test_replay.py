"""`ZmqLoader.replay` makes an earlier batch again, without affecting the run."""

import itertools
import os
import random
import re
import traceback

import numpy as np
import pytest
from resuming import plain, seed_all, train
from samples import Computed
from test_resume import DATASET, SAMPLERS, set_epoch

from zmqloader import ZmqLoader, ZmqLoaderError


@pytest.mark.parametrize("name", SAMPLERS)
def test_any_batch_can_be_replayed_without_affecting_the_run(name):
    def run(replaying):
        seed_all(0)
        loader, made = ZmqLoader(DATASET, num_workers=1, **SAMPLERS[name]()), {}
        for epoch in range(2):
            set_epoch(loader, epoch)
            for number, batch in enumerate(loader):
                made[epoch, number] = plain(batch)
                if replaying:
                    assert plain(loader.replay()) == plain(batch)
                    assert plain(loader.replay(0, epoch=0)) == made[0, 0]
        return loader, made

    loader, made = run(True)
    assert run(False)[1] == made
    assert {key: plain(loader.replay(key[1], epoch=key[0])) for key in made} == made


@pytest.mark.parametrize("name", ["shuffle", "shard"])
def test_after_a_resume(name):
    batches, states = train(ZmqLoader(DATASET, **SAMPLERS[name]()), 1)
    loader = ZmqLoader(DATASET, **SAMPLERS[name]())
    train(loader, 1, states[2][1])
    assert [plain(loader.replay(n)) for n in range(3)] == [batch for _, batch in batches[:3]]


def test_an_error_says_how_to_make_it_again_in_any_process(workers):
    def fails_by_chance(index):
        if (value := random.random()) < 0.1:
            raise ValueError(f"{index} drew {value}.")
        return index

    dataset = Computed(500, fails_by_chance)
    loader = ZmqLoader(dataset, 4, shuffle=True, **workers)
    with pytest.raises(ValueError) as first:
        list(loader)
    call = re.search(r"loader\.replay\(.*\)", str(first.value))[0]
    for text, subject in ("loader.replay()", loader), (call, ZmqLoader(dataset, 4)):
        with pytest.raises(ValueError) as again:
            eval(text, {"loader": subject})
        assert str(again.value).splitlines()[0] == str(first.value).splitlines()[0]
        assert traceback.extract_tb(again.tb)[-1].name == "fails_by_chance"


def test_a_crash_says_how_to_replay_its_batch():
    loader = ZmqLoader(Computed(4, lambda _: os._exit(1)), 2, num_workers=1)
    with pytest.raises(ZmqLoaderError, match=r"loader\.replay\(0, seed=.*indices=\[0, 1\]\)"):
        list(loader)


def test_what_cannot_be_replayed():
    loader = ZmqLoader(range(4), 2)
    with pytest.raises(ZmqLoaderError, match="no batch to replay yet"):
        loader.replay()
    list(itertools.islice(loader, 1))
    with pytest.raises(ZmqLoaderError, match="has not run epoch 3"):
        loader.replay(0, epoch=3)
    for number in -1, 2:
        with pytest.raises(ZmqLoaderError, match=f"had no batch {number}"):
            loader.replay(number)
    with pytest.raises(ZmqLoaderError, match="seeding='batch'"):
        ZmqLoader(range(4), seeding="worker").replay(0)


def test_odd_indices_do_not_hide_the_error():
    for indices in list(np.arange(8).reshape(4, 2)), [range(2)] * 4, [object] * 4:
        loader = ZmqLoader(Computed(4, lambda _: 1 / 0), 2, sampler=indices, num_workers=1)
        for _ in range(2):
            with pytest.raises(ZeroDivisionError, match=r"loader\.replay\(0, "):
                list(loader)
