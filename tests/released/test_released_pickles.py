"""What was pickled under release 0.1.0 still loads, and gives the same batches."""

import dataclasses
import pickle
import sys

import pytest
from released_pickles import OBJECTS, PICKLES, Reader, output_of, unpickle
from released_scenarios import plain, recorded
from support import run

from zmqloader import vision

OUTPUTS = recorded("pickles.json")
# test_released_pools.py runs the loader that needs a pool.
RUNNABLE = [name for name in OUTPUTS if name not in ("stats", "loader-pools")]
PATHS = """
    _dataset.StoreDataset _store.manifest.Manifest _store.fields.Field
    vision._crops.CenterCrop vision._crops.RandomCrop vision._crops.RandomResizedCrop
    vision._decode.Decode vision._decode.Raw vision._normalize.normalize vision._resize.Filter
    _trainer.loader.ZmqLoader _trainer.resources.Resources _trainer.options.TaggedTimeout
    _trainer.options.Options _trainer.sampler.ShardSampler _trainer.stats.Stats
    _trainer.stats.SourceStats _trainer.history.History _trainer.state.State
    _trainer.position.Position _trainer.passes.Habit _pool.job.Bookmark
"""


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_pickle_gives_the_same_batches(name):
    assert output_of(name, unpickle(name)) == OUTPUTS[name]


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_pickle_can_be_pickled_again(name):
    assert output_of(name, pickle.loads(pickle.dumps(unpickle(name)))) == OUTPUTS[name]


@pytest.mark.parametrize(
    "path",
    ["_install.install", "_pack.from_python.pack", "_pack.from_python.StoreWriter"],
)
def test_a_pickled_reference_to_a_public_name_loads_in_a_new_process(path):
    module, _, name = f"zmqloader.{path}".rpartition(".")
    reference = f"c{module}\n{name}\n.".encode()
    code = f"import pickle; found = pickle.loads({reference}); import zmqloader as z; "
    assert run([sys.executable, "-c", f"{code}print(found is z.{name})"]).stdout == "True\n"


def test_a_pickled_dataset_knows_its_store():
    dataset = unpickle("store-no-decoders")
    assert (len(dataset), dataset.classes, dataset.source(4)) == (6, ["even", "odd"], "4")
    assert "6 samples" in repr(dataset)


def test_pickled_stats():
    stats, released = unpickle("stats"), OUTPUTS["stats"]
    now = plain(dataclasses.asdict(stats))
    for name, source in released["sources"].items():
        now["sources"][name] = {field: now["sources"][name][field] for field in source}
    assert {field: now[field] for field in released} == released
    assert released["advice"] in str(stats)


def test_a_pickled_function():
    assert unpickle("normalize") is vision.normalize


def test_the_pickles_name_every_pinned_path():
    named = set()
    for path in PICKLES.iterdir():
        with path.open("rb") as file:
            reader = Reader(file, address="never used")
            reader.load()
        named |= reader.named
    ours = {name.removeprefix("zmqloader.") for name in named if name.startswith("zmqloader.")}
    assert ours == set(PATHS.split())


def attributes_of(value):
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return {name: getattr(value, name) for name in names}


def assert_same_attributes(old, new, path):
    if type(old).__module__.startswith("zmqloader"):
        assert type(old) is type(new), path
        before, now = attributes_of(old), attributes_of(new)
        renamed = [name for name in before if not hasattr(new, name)]
        assert renamed == [], f"{path} no longer has these attributes"
        added = [name for name in now if not hasattr(old, name)]
        assert added == [], f"{path} needs class-level defaults for these attributes"
        for name in before.keys() & now.keys():
            assert_same_attributes(before[name], now[name], f"{path}.{name}")
    if isinstance(old, dict):
        for key in old.keys() & new.keys():
            assert_same_attributes(old[key], new[key], f"{path}[{key}]")
    elif isinstance(old, list | tuple):
        for position, pair in enumerate(zip(old, new, strict=False)):
            assert_same_attributes(*pair, f"{path}[{position}]")


@pytest.mark.parametrize("name", [*RUNNABLE, "stats"])
def test_a_pickle_has_the_attributes_of_a_new_object(name):
    """A renamed attribute that has a default would lose its value without any error."""
    new = pickle.loads(pickle.dumps(OBJECTS[name]()))
    assert_same_attributes(unpickle(name), new, name)
