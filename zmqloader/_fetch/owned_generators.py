"""The random generators that a dataset or its transforms own.

Every worker starts with a copy of each, so without reseeding they would all draw the same numbers.
"""

import hashlib
from contextlib import AbstractContextManager

from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import find_generators, restored, seed_generator
from zmqloader._fetch.job import Job
from zmqloader._fetch.seeding import BatchSeed


class OwnedGenerators:
    def __init__(self, job: Job) -> None:
        self.by_path = find_generators({"dataset": job.dataset, "collate_fn": job.collate_fn})

    def seed(self, seed: BatchSeed) -> None:
        for path, generator in self.by_path.items():
            text = seed.to_bytes() + path.encode(errors="backslashreplace")
            digest = hashlib.blake2b(text, digest_size=8).digest()
            seed_generator(generator, int.from_bytes(digest, "big"))

    def all_restored(self) -> AbstractContextManager[None]:
        """For the trainer's process, whose model uses these and the global ones too."""
        return restored([*self.by_path.values(), *global_generators().values()])
