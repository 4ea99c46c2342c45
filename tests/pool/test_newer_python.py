"""The annotations and the bytecode of each Python reach a worker in another interpreter."""

import dataclasses
import functools
import os
import random
import sys
import textwrap
from typing import ClassVar

import pytest
import torch
from support import run
from test_remote_code import write_project

from zmqloader import ZmqLoader
from zmqloader._fetch.generators import find_generators
from zmqloader._ship.modules.import_graph import read_names
from zmqloader._ship.reducers.raw_descriptors import _descriptor_attributes

# For each Python, what it adds. Each function in CHECKS returns True if its code has arrived.
SOURCES = {
    (3, 10): """
        import abc, dataclasses, functools, typing
        import mine

        P, Id = typing.ParamSpec("P"), typing.NewType("Id", int)
        CHECKS = [mine.Base().works]

        class Row(typing.NamedTuple):
            a: int

        class Plain(abc.ABC):
            a: int
            b: "Plain"

            @functools.lru_cache
            def cached(self, x: int) -> int: return x

        @CHECKS.append
        def classes():
            found = Plain.__annotations__, Row.__annotations__, Plain().cached(1)
            return found == ({"a": int, "b": "Plain"}, {"a": int}, 1)

        def call(f: typing.Callable[P, int], *args: P.args) -> Id: return Id(3)

        @CHECKS.append
        def functions():
            return call(1) == 3 and call.__annotations__["return"] is Id
    """,
    (3, 12): """
        type Pair = tuple[int, int]
        type Tree[T] = list[T | Tree[T]]
        type Later = Undefined

        class Box[T]:
            def get(self, x: T) -> T: return x

        def first[T: Undefined, *Ts, **Q](x: T, *rest: *Ts, y: Later = 0) -> Tree[Pair]: return x

        @CHECKS.append
        def generics():
            return (first(Box[int]().get(2)), Pair.__value__) == (2, tuple[int, int])
    """,
    (3, 13): """
        class Two[T, U = str]: ...

        @CHECKS.append
        def defaults():
            return Two[int].__args__ == (int, str)
    """,
    (3, 14): """
        @dataclasses.dataclass(slots=True)
        class Sample:
            a: Undefined = 1
            b: list[Undefined] | None = None

        class Named(typing.NamedTuple):
            a: Undefined

        @functools.lru_cache
        def load(x: Undefined) -> Sample: return Sample(x)

        @CHECKS.append
        def undefined_names() -> Undefined:
            return dataclasses.asdict(load(2)) == {"a": 2, "b": None} and Named(1).a == 1
    """,
}
MINE = """
    import abc

    class Base(abc.ABC):
        size: int = 1

        def works(self) -> bool: return Base.__annotations__ == {"size": int}
"""
MAIN = """
    import sys
    from zmqloader import ZmqLoader

    for where in {"pools": sys.argv[1]}, {"num_workers": 1, "multiprocessing_context": "spawn"}:
        print(set(ZmqLoader(CHECKS, None, collate_fn=lambda check: check(), **where)))
"""


def test_annotations_travel(tmp_path, pool):
    parts = [source for version, source in SOURCES.items() if version <= sys.version_info]
    script = "".join(map(textwrap.dedent, [*parts, MAIN]))
    write_project(tmp_path, {"script.py": script, "mine.py": MINE})
    done = run([sys.executable, "script.py", pool.address], cwd=tmp_path)
    assert done.stdout == "{True}\n{True}\n"
    assert "cannot be sent" not in done.stderr


def test_annotations_leave_generators_their_names(pool):
    """A seed is hashed from a name, which must be the same in each copy and on each Python."""

    class Flip:
        rng = random.Random(0)

    class Blur:
        rng = random.Random(0)

    @dataclasses.dataclass
    class Noisy:
        flip: Flip
        rng: ClassVar[random.Random] = random.Random(0)
        other = Blur()

        @functools.cache  # noqa: B019
        def cached(self, blur: Blur) -> None: ...

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return [one.rng.random() for one in (self, self.flip, self.other)]

    dataset = Noisy(Flip())
    assert list(find_generators({"dataset": dataset})) == [
        "[dataset].class.__annotations__[flip].rng",
        "[dataset].class.__dataclass_fields__[rng].default",
        "[dataset].class.cached.__annotations__[blur].rng",
    ]
    here, there = (
        list(ZmqLoader(dataset, None, generator=torch.Generator().manual_seed(1), **where))
        for where in ({}, {"pools": pool.address})
    )
    assert here == there


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs annotations that are computed late")
def test_an_undefined_annotation_leads_to_no_other_global():
    namespace = {"__name__": __name__, "dataclasses": dataclasses, "unrelated": random.Random(0)}
    exec("@dataclasses.dataclass\nclass Options: size: Undefined = 1", namespace)
    assert not find_generators({"dataset": namespace["Options"]()})


@pytest.mark.parametrize(
    ("function", "reads_any"),
    [
        (lambda self, name: getattr(self, name), False),
        (lambda self, other: print(other, self.__dict__), False),
        (lambda self, other: print(self, other.__dict__), True),
        (lambda other, name: getattr(other, name), True),
        (lambda other: getattr(other, "name", 1), False),
    ],
)
def test_computed_names_are_seen_in_any_bytecode(function, reads_any):
    assert read_names(function.__code__).reads_any_attribute == reads_any


def test_a_descriptor_is_seen_in_any_bytecode():
    def read(self, index):
        return os.pread(self.handles[index], index, index)

    assert _descriptor_attributes(read.__code__) == {"handles"}
