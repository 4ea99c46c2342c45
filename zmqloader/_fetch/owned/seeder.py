"""This module seeds all generators for a batch or a sample, and restores them in a trainer."""

import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Reversible
from contextlib import contextmanager
from typing import Any

import numpy as np

from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import get_state, restored, seed_generator, set_state
from zmqloader._fetch.job import Job
from zmqloader._fetch.owned.first_use import arm, bits_of, can_arm, listen
from zmqloader._fetch.owned.search import GeneratorSearch
from zmqloader._fetch.seeding import seed_globals

# A job with more generators has each seeded on its first use. The numbers drawn are the same.
_MOST_SEEDED_AT_ONCE = 64


class Seeder:
    """Seeds the global generators, and those that a job's dataset or `collate_fn` may draw from."""

    def __init__(self, job: Job, in_trainer: bool) -> None:
        self._search = GeneratorSearch(job, rescans=in_trainer)
        self._at_once: list[tuple[bytes, Any]] = []  # with their names
        self._on_use: dict[int, tuple[bytes, Any]] = {}  # the same, by the generators' ids
        self._reached_count = 0
        self._bits_users: Counter[int] = Counter()
        self._seed = b""
        self._seeded: set[int] = set()  # the ids of those that have been used since `seed`
        self._saved: dict[int, tuple[Any, Any, Any]] | None = None  # what is to be restored
        self._module_count: int | None = None  # at the first `seed` of a batch
        self._add(self._search.found)

    def seed(self, seed: bytes) -> None:
        """Seed each generator from a hash of `seed`, and of its name unless it is a global one."""
        self._seed = seed
        self._module_count = self._module_count or len(sys.modules)
        seed_globals(seed)
        if self._on_use:
            self._seeded.clear()
            listen(self._seed_on_use)
        for name, generator in self._at_once:
            self._seed_one(name, generator)

    def should_make_again(self) -> bool:
        """Return True if the last batch has made a generator, and so drawn from it unseeded."""
        before, self._module_count = self._module_count or 0, None
        imported = list(sys.modules)[before:] if len(sys.modules) > before else []
        new = self._search.find_new(imported)
        if new or self._reached_count != len(self._search.reached_inside):
            self._add(new)
        return bool(new) and not self._search.has_iterator

    @contextmanager
    def all_restored(self) -> Iterator[None]:
        """Restore the generators that were seeded when the block ends.

        A trainer that makes batches itself needs this, because its model uses them too.
        """
        outer_listener = listen(None)
        saved = self._saved = {}
        try:
            with restored(global_generators().values()):
                yield
        finally:
            listen(None)
            _restore(saved.values())
            self._saved = None
            listen(outer_listener)

    def put_aside(self) -> Callable[[], None]:
        """Undo the seeding while another thread has its turn. Return the function to redo it."""
        listener, saved = listen(None), (self._saved or {}).values()
        seeded = [_save(generator) for generator, _, _ in saved]
        _restore(saved)

        def bring_back() -> None:
            _restore(seeded)
            listen(listener)

        return bring_back

    def _add(self, new: dict[str, Any]) -> None:
        """Take in new generators, and decide anew which can wait for their first use."""
        reached, self._reached_count = self._search.reached_inside, len(self._search.reached_inside)
        self._bits_users.update(id(bits) for one in new.values() if (bits := bits_of(one)))
        are_many = len(self._at_once) + len(self._on_use) + len(new) > _MOST_SEEDED_AT_ONCE
        for path, generator in new.items():
            name, bits = path.encode(errors="backslashreplace"), id(bits_of(generator) or generator)
            if (
                are_many
                and can_arm(generator)
                and self._bits_users[bits] <= 1
                and bits not in reached
            ):
                self._on_use[id(generator)] = name, generator
                arm(generator)
            else:
                self._at_once.append((name, generator))
        self._at_once += map(self._on_use.pop, sorted(self._on_use.keys() & reached))

    def _seed_on_use(self, generator: Any) -> None:
        if id(generator) in self._on_use and id(generator) not in self._seeded:
            self._seeded.add(id(generator))
            self._seed_one(*self._on_use[id(generator)])

    def _seed_one(self, name: bytes, generator: Any) -> None:
        if self._saved is not None and id(generator) not in self._saved:
            self._saved[id(generator)] = _save(generator)
        digest = hashlib.blake2b(self._seed + name, digest_size=8).digest()
        seed_generator(generator, int.from_bytes(digest, "big"))


def _save(generator: Any) -> tuple[Any, Any, Any]:
    if isinstance(generator, np.random.SeedSequence):
        return generator, generator.state, None
    # Seeding a numpy Generator also replaces the SeedSequence that it spawns others from.
    is_numpy = isinstance(generator, np.random.Generator)
    return generator, get_state(generator), generator.bit_generator._seed_seq if is_numpy else None


def _restore(saved: Reversible[tuple[Any, Any, Any]]) -> None:
    # Two generators may share their bits, so the oldest state must be set last.
    for generator, state, seed_sequence in reversed(saved):
        if seed_sequence is not None:
            generator.bit_generator.__init__(seed_sequence)
        if isinstance(generator, np.random.SeedSequence):
            generator.__init__(**state)  # type: ignore[misc]
        else:
            set_state(generator, state)
