"""An option that is assigned to a loader or a dataset later takes effect, or is refused."""

import math
import os
import random

import pytest
import torch
from samples import Computed
from torch.utils.data import DataLoader, Subset

from zmqloader import StoreDataset, StoreWriter, ZmqLoader

PIDS = Computed(2, lambda _: os.getpid())


@pytest.fixture(params=["local", "pool"])
def persistent(request):
    if request.param == "local":
        return {"num_workers": 1, "persistent_workers": True}
    return {"pools": request.getfixturevalue("pool").address, "persistent_workers": True}


@pytest.fixture
def store(tmp_path):
    with StoreWriter(tmp_path / "store") as writer:
        writer.write(3)
    return StoreDataset(tmp_path / "store")


def test_our_options_reach_persistent_workers(persistent):
    loader = ZmqLoader([0.0, math.nan], None, **persistent)
    assert len(list(loader)) == 2
    loader.check_finite = True
    with pytest.raises(ValueError, match="not finite"):
        list(loader)
    loader.on_error = "replace"
    assert list(loader) == [0, 0]


def test_dataloaders_options_reach_persistent_workers(persistent):
    loader = ZmqLoader(Computed(1, lambda _: os.environ.get("LABEL")), None, **persistent)
    assert list(loader) == [None]
    loader.worker_init_fn = lambda _: os.environ.update(LABEL="set")
    assert list(loader) == ["set"]
    loader.collate_fn = str.upper
    assert list(loader) == ["SET"]


def test_persistent_workers_stay_until_something_changes():
    loader = ZmqLoader(PIDS, None, num_workers=1, persistent_workers=True, seeding="worker")
    first = set(loader)
    loader.num_workers, loader.check_finite, loader.timeout = 1, False, 50
    assert set(loader) == first
    loader.num_workers = 2
    assert len(set(loader) - first) == 2


def test_a_running_epoch_goes_on_as_it_began():
    loader = ZmqLoader([0.0, math.nan], None, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    loader.check_finite = True
    assert len(list(batches)) == 2


def test_pools_device_and_seeding(pool):
    loader = ZmqLoader(PIDS)
    loader.pools = pool.address
    assert loader.pools == (pool.address,)
    assert os.getpid() not in list(loader)
    loader.pools, loader.device = None, "meta"
    assert (loader.device, next(iter(loader)).is_meta) == (torch.device("meta"), True)

    def draws(loader):
        torch.manual_seed(0)
        return list(loader)

    noise = Computed(2, lambda _: random.random())
    loader = ZmqLoader(noise, num_workers=1)
    loader.seeding = "worker"
    assert draws(loader) == draws(DataLoader(noise, num_workers=1))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("seeding", "sample"), ("seeding", "epoch"), ("on_error", "skip"), ("max_replaced", 2),
        ("hang_timeout", 0), ("pool_timeout", -1), ("prefetch_factor", 0), ("num_workers", -1),
        ("shuffle", True), ("persistent_workers", True),
    ],
)  # fmt: skip
def test_what_cannot_take_effect_is_refused_by_name(name, value):
    loader = ZmqLoader(range(2))
    list(loader)
    with pytest.raises(ValueError, match=name):
        setattr(loader, name, value)
    assert getattr(loader, name, None) != value
    assert len(list(loader)) == 2


class Assigning(ZmqLoader):
    def assign(self, name, value):
        self.__assign(name, value)

    def __assign(self, name, value):
        setattr(self, name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("on_error", "skip"), ("pools", [[0, 1]]), ("seeding", True), ("max_replaced", "all"),
        ("device", "meta"), ("device", "tpu 3"), ("check_finite", True), ("pools", ["max", "avg"]),
    ],
)  # fmt: skip
def test_a_subclass_keeps_what_it_assigns_and_is_told_that_it_is_no_option(name, value):
    loader = Assigning([math.nan])
    with pytest.warns(UserWarning, match=f"Assigning.{name} .*pass {name}=") as caught:
        loader.assign(name, value)
    assert len(caught) == 1
    assert getattr(loader, name) is value
    assert next(iter(loader)).isnan()


@pytest.mark.filterwarnings("error:.*the subclass's own attribute")
def test_a_subclass_is_not_warned_where_its_meaning_is_plain():
    class Declaring(Assigning):
        on_error, device = "skip", "meta"

    loader = Declaring([0.0, math.nan], check_finite=True)
    loader.assign("check_finite", True)
    loader.assign("pools", None)
    loader.on_error, loader.device = "retry", "not even a device"
    batches = iter(loader)
    assert next(batches).is_cpu
    with pytest.raises(ValueError, match="not finite"):
        next(batches)
    with pytest.warns(UserWarning, match="check_finite"):
        loader.check_finite = False


def test_an_option_of_a_subclass_is_assigned_from_outside_and_not_in_the_class():
    loader = Assigning([0.0])
    loader.device = "meta"
    assert next(iter(loader)).is_meta

    class Checking(ZmqLoader):
        check_finite = True

    with pytest.warns(UserWarning, match="Checking.check_finite"):
        Checking([0.0])


def test_a_stores_transform_reaches_persistent_workers(store, persistent):
    loader = ZmqLoader(Subset(store, [0]), None, **persistent)
    assert list(loader) == [3]
    store.transform = str
    assert list(loader) == ["3"]


@pytest.mark.parametrize("name", ["fields", "decoders"])
def test_a_stores_other_arguments_are_refused(store, name):
    with pytest.raises(AttributeError, match=name):
        setattr(store, name, ())
