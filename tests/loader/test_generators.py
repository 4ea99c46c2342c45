"""Every generator that a sample draws from is seeded, wherever and whenever it is made."""

import copy
import functools
import importlib
import os
import pickle
import random
import sys
import textwrap
import threading
import types
from collections import defaultdict

import numpy as np
import pytest
import torch
from samples import Computed
from support import in_container, run, write_script

from zmqloader import ZmqLoader
from zmqloader._fetch.owned import seeder
from zmqloader._fetch.owned.search import GeneratorSearch

LIBRARY = {
    "noisy_core/__init__.py": """
        import random
        import types

        SHARED = random.Random(0)
        HOLDER = types.SimpleNamespace(parts={"rng": random.Random(1)})
    """,
    "noisy_late.py": """
        import numpy as np

        RNG = np.random.default_rng(0)
    """,
    "noisy_library.py": """
        import functools
        import random

        import noisy_core
        import numpy as np
        import torch

        RNG = np.random.RandomState(0)
        bound = random.Random(0).random
        _rng = None

        @functools.lru_cache
        def get_rng():
            return random.Random(0)

        class Base:
            of_the_class = torch.Generator()

        class Jitter(Base):
            def __call__(self):
                return torch.rand((), generator=self.of_the_class, dtype=torch.float64).item()

        def draws():
            global _rng
            import noisy_late

            _rng = _rng or random.Random(0)
            return {
                "global": RNG.rand(),
                "bound method": bound(),
                "global made later": _rng.random(),
                "cached": get_rng().random(),
                "another package": noisy_core.SHARED.random(),
                "inside a global": noisy_core.HOLDER.parts["rng"].random(),
                "imported later": noisy_late.RNG.random(),
            }
    """,
}
PROJECT = {
    "noisy_project/__init__.py": "",
    "noisy_project/deep.py": "import random\nRNG = random.Random(0)",
    "noisy_project/late.py": "import random\nRNG = random.Random(0)",
    "noisy_project/data.py": """
        import noisy_library
        import noisy_project.deep

        class Data:
            jitter = noisy_library.Jitter()

            def __len__(self):
                return 12

            def __getitem__(self, index):
                from .late import RNG

                own = {"submodule": noisy_project.deep.RNG.random(), "own, later": RNG.random()}
                return {"class": self.jitter(), **noisy_library.draws(), **own}
    """,
}


def spawned(generator):
    """Before numpy 1.25, a generator has no children."""
    return generator.spawn(1)[0] if hasattr(np.random.Generator, "spawn") else generator


def draws_of(dataset, epochs=2, **arguments):
    """Return each field's values over the epochs."""
    loader = ZmqLoader(dataset, 2, generator=torch.Generator().manual_seed(0), **arguments)
    batches = [batch for _ in range(epochs) for batch in loader]
    return {name: torch.cat([batch[name] for batch in batches]).tolist() for name in batches[0]}


def assert_seeded(drawn, expected):
    assert [name for name, values in drawn.items() if len(set(values)) < len(values)] == []
    assert [name for name in expected if drawn[name] != expected[name]] == []


@pytest.fixture
def project(tmp_path, monkeypatch):
    for folder, files in (tmp_path / "site-packages", LIBRARY), (tmp_path / "project", PROJECT):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("noisy_project.data")
    for name in [name for name in sys.modules if name.startswith("noisy_")]:
        del sys.modules[name]


@pytest.mark.parametrize("seeding", ["batch", "sample"])
def test_generators_of_libraries_and_modules(project, seeding):
    expected = draws_of(project.Data(), num_workers=3, seeding=seeding)
    # The last of these finds the generators that the one before has made in this process.
    ways = [{"num_workers": 1, "multiprocessing_context": "spawn"}] * (seeding == "batch")
    for way in *ways, {"num_workers": 1}, {}, {"num_workers": 2}:
        assert_seeded(draws_of(project.Data(), seeding=seeding, **way), expected)


def test_a_library_that_the_job_does_not_use_is_left_alone(project):
    def peek(index):
        return {"state": sys.modules["noisy" + "_core"].SHARED.getstate()[1][1]}

    state = sys.modules["noisy_core"].SHARED.getstate()[1][1]
    assert set(draws_of(Computed(4, peek))["state"]) == {state}


class Jitter:
    def __init__(self, seed=0):
        self.rng = None if seed is None else np.random.default_rng(seed)

    def __call__(self):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random()


class OfItsClass:
    rng = random.Random(0)


def closed_over(rng):
    return lambda: rng.random()


class Comparing(type):
    def __eq__(cls, other):
        return cls is other


class Slotted:
    __slots__ = ("rng",)


def made_in_a_cell():
    rng = None

    def draw():
        nonlocal rng
        rng = rng or random.Random(0)
        return rng.random()

    return draw


class Hidden:
    """Keeps generators where a quick search would not look."""

    def __init__(self):
        self.long = [None, *map(Jitter, range(100))]
        self.pairs = [("name", None)] * 5000 + [("name", {"steps": [Jitter()]})]
        self.by_name = {str(n): torch.Generator() if n == 99 else n for n in range(100)}
        self.classes = [0] * 100 + [OfItsClass()]
        self.closures = [0] * 100 + [closed_over(random.Random(0))]
        self.members = {Jitter(1), Jitter(2), Jitter(3)}
        self.weights = {Jitter(): 1.0}
        self.array = np.array([Jitter()], dtype=object)
        self.bits = np.random.SFC64(0)
        self.parent = np.random.default_rng(0)
        self.sequence = np.random.SeedSequence(0)
        self.frozen = types.MappingProxyType({"step": Jitter()})
        self.unhashable = [Comparing("Odd", (), {})()] * 100

    def __len__(self):
        return 12

    def __getitem__(self, index):
        by_name = torch.rand((), generator=self.by_name["99"], dtype=torch.float64)
        return {
            "long list": self.long[-1 - index % 2](),
            "deep in a long list": self.pairs[-1][1]["steps"][0](),
            "long dict": by_name,
            "class of an item": self.classes[-1].rng.random(),
            "closure": self.closures[-1](),
            "set": max(member() for member in self.members),
            "key": next(iter(self.weights))(),
            "array": self.array[0](),
            "bit generator": np.random.Generator(self.bits).random(),
            "sequence": np.random.default_rng(self.sequence.spawn(1)[0]).random(),
            "read-only dict": self.frozen["step"](),
            "spawned": spawned(self.parent).random(),
        }


class Lazy:
    """Makes its generators when it first needs them, some only in the middle of an epoch."""

    def __init__(self):
        self.none_at_first = Jitter(None)
        self.by_label = defaultdict(functools.partial(random.Random, 0))
        self.appended = []
        self.cached = functools.cache(lambda label: np.random.RandomState(0))
        self.local = threading.local()
        self.parts = [Jitter(None) for _ in range(100)]
        self.empty, self.named, self.slotted = [None] * 100, {"rng": None}, Slotted()
        self.slotted.rng, self.in_a_cell = None, made_in_a_cell()
        self.pid, self.replaced, self.by_pid = os.getpid(), Jitter(), defaultdict(Jitter)
        self.by_object = functools.lru_cache(lambda owner: Jitter())

    @functools.cached_property
    def computed(self):
        return torch.Generator()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.appended += [] if self.appended else [Jitter()]
        if not hasattr(self.local, "rng"):
            self.local.rng = random.Random(0)
        if self.pid != os.getpid():
            self.pid, self.replaced = os.getpid(), Jitter()
        self.empty[index % 3] = self.empty[index % 3] or Jitter()
        self.named["rng"] = self.named["rng"] or random.Random(0)
        self.slotted.rng = self.slotted.rng or random.Random(0)
        return {
            "one of many": self.parts[index % 3](),
            "empty item": self.empty[index % 3](),
            "empty key": self.named["rng"].random(),
            "slot": self.slotted.rng.random(),
            "cell": self.in_a_cell(),
            "replaced": self.replaced(),
            "by pid": self.by_pid[os.getpid()](),
            "cached transform": self.by_object(self)(),
            "None at first": self.none_at_first(),
            "by label": self.by_label[index // 5].random(),
            "appended": self.appended[0](),
            "cached": self.cached(index // 7).rand(),
            "thread's own": self.local.rng.random(),
            "property": torch.rand((), generator=self.computed, dtype=torch.float64),
        }


@pytest.mark.parametrize("kind", [Hidden, Lazy])
@pytest.mark.parametrize("seeding", ["batch", "sample"])
def test_generators_in_any_place_and_made_at_any_time(kind, seeding):
    expected = draws_of(kind(), num_workers=3, seeding=seeding)
    for workers in 0, 1:
        assert_seeded(draws_of(kind(), num_workers=workers, seeding=seeding), expected)


def test_dicts_of_generators_where_process_ids_are_small(tmp_path):
    """In a container, the trainer is process 1, and the workers' ids look like indices too."""
    script = """
        import collections, functools, multiprocessing, os, random, torch
        from zmqloader import ZmqLoader

        @functools.cache
        def generator_of(_):
            return random.Random()

        class Keyed:
            def __init__(self):
                self.by_index, self.a, self.b = (
                    collections.defaultdict(random.Random) for _ in range(3)
                )

            def __len__(self):
                return 40

            def __getitem__(self, index):
                key = multiprocessing.current_process().pid
                used = self.a[os.getpid()], self.b[key], generator_of(os.getpid())
                return sum(one.random() for one in used) + self.by_index[index].random()

        def draws(workers):
            torch.manual_seed(0)
            return list(ZmqLoader(Keyed(), None, num_workers=workers))

        print(os.getpid(), len(set(draws(0))), draws(0) == draws(1) == draws(3))
    """
    done = run(in_container(write_script(tmp_path, script), alone=True))
    assert done.stdout == "1 40 True\n"


def test_a_pool_gives_the_same_names(pool):
    def dataset():
        steps = [None, *map(Jitter, range(100)), Jitter(None)]
        return Computed(12, lambda index: {"long": steps[5](), "lazy": steps[-1]()})

    assert_seeded(draws_of(dataset(), pools=pool.address), draws_of(dataset()))


def test_a_generator_that_is_made_for_each_sample_keeps_its_own_seed():
    class Fixed:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.rng = random.Random(index)
            return {"value": self.rng.random()}

    expected = [random.Random(index).random() for index in range(4)]
    assert draws_of(Fixed(), num_workers=1) == draws_of(Fixed()) == {"value": expected * 2}


def test_fixed_copies_stay_fixed_and_an_iterator_loses_nothing():
    class Fixed:
        def __init__(self):
            self.bits, self.numbers = np.random.PCG64(7), iter(range(99))

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.rng = np.random.Generator(self.bits.jumped(index))
            return {"noise": self.rng.random(), "number": next(self.numbers)}

    noise = [np.random.Generator(np.random.PCG64(7).jumped(n)).random() for n in range(4)]
    assert draws_of(Fixed()) == {"noise": noise * 2, "number": list(range(8))}


def test_only_the_item_of_a_long_list_that_has_a_generator_is_visited(monkeypatch):
    items, visited = [{"box": [n]} for n in range(5000)], []
    items[4321]["rng"] = random.Random(0)
    entered = GeneratorSearch.entered
    monkeypatch.setattr(GeneratorSearch, "entered", lambda *a: visited.append(a) or entered(*a))
    drawn = draws_of(Computed(4, lambda _: {"x": items[4321]["rng"].random()}), epochs=1)
    assert len(visited) < 100
    assert drawn == draws_of(
        Computed(4, lambda _: {"x": items[4321]["rng"].random()}), 1, num_workers=2
    )


def test_an_item_that_is_replaced_between_epochs_is_seen():
    steps = [float] * 100
    loader = ZmqLoader(Computed(8, lambda index: steps[-1]()), 2, num_workers=2)
    assert torch.cat(list(loader)).tolist() == [0] * 8
    steps[-1] = Jitter()
    assert len(torch.cat(list(loader)).unique()) == 8


KINDS = [random.Random, np.random.RandomState, np.random.default_rng]


class Crowd:
    """Has many generators, and uses a few of them in every way that there is."""

    def __init__(self, count=200):
        self.python, self.legacy, self.modern = ([*map(kind, range(count))] for kind in KINDS)
        self.bound = [self.python[-1].random, self.modern[-1].random]
        self.bits = self.modern[-2].bit_generator
        self.twins = [np.random.Generator(bits) for bits in [np.random.Philox(0)] * 2]

    def __len__(self):
        return 12

    def __getitem__(self, index):
        python, legacy, modern = self.python, self.legacy, self.modern
        python[index + 20].seed(index)
        legacy[index + 20].seed(index)
        modern[index + 20].bit_generator.state = np.random.PCG64(index).state
        shuffled = list(range(9))
        modern[index + 60].shuffle(shuffled)
        drawn = [python[index].gauss(0, 1), legacy[index].normal(), modern[index].normal()]
        drawn += [one[index + 20].random() for one in (python, legacy, modern)]
        drawn += [copy.deepcopy(one[index + 40]).random() for one in (python, legacy, modern)]
        drawn += [pickle.loads(pickle.dumps(one[1 + 80])).random() for one in (python, modern)]
        drawn += [one[0].random() for one in (python, legacy, modern)]
        drawn += [modern[index + 100].bit_generator.random_raw(), self.bits.random_raw()]
        drawn += [legacy[index + 100].choice(1000), spawned(modern[index + 120]).random()]
        self.bound[2:] = self.bound[2:] or [python[150].random]
        drawn += [draw() for draw in self.bound] + [twin.random() for twin in self.twins]
        return {"drawn": np.array([*drawn, *shuffled], np.float64)}


@pytest.mark.parametrize("workers", [0, 2])
def test_seeding_on_first_use_draws_what_seeding_at_once_draws(workers, monkeypatch):
    drawn = draws_of(Crowd(), num_workers=workers)
    monkeypatch.setattr(seeder, "_MOST_SEEDED_AT_ONCE", 10**9)
    assert drawn == draws_of(Crowd(), num_workers=workers)


def test_of_thousands_only_those_that_are_used_are_seeded(monkeypatch):
    generators = [kind(seed) for seed in range(700) for kind in KINDS]
    seeded = []
    monkeypatch.setattr(seeder, "seed_generator", lambda generator, _: seeded.append(generator))
    draws_of(Computed(12, lambda index: {"x": generators[index].random()}), epochs=1)
    assert seeded == generators[:12]


def test_the_trainers_generators_go_on_as_if_nothing_had_been_loaded():
    def after(load):
        crowd = Crowd()
        for legacy in crowd.legacy:
            legacy.normal()  # This leaves a spare number.
        load(crowd)
        drawn = [one.normal() for one in crowd.legacy + crowd.modern + crowd.twins]
        drawn += [spawned(one).random() for one in crowd.modern]
        return drawn + [one.random() for one in crowd.python], set(map(type, crowd.python))

    assert after(draws_of) == after(lambda crowd: None)
