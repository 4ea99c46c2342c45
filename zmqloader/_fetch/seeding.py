"""This module makes a batch's seeds, and seeds the global generators with them.

With `seeding="batch"`, the default, a batch's random numbers depend only on its BatchSeed. So any
worker, on any attempt, makes the same batch.

1. At the start of an epoch, the trainer draws the base seed from the loader's `generator`, or from
   torch's global one, as DataLoader does. Persistent workers keep their base seed, and a resumed
   epoch takes it from the state. See `open_epoch` in _trainer/resume/opening.py.
2. Each task carries the base seed, the epoch, the rank and the batch's number. A worker puts them
   together as a BatchSeed in _workers/batch_maker.py. A trainer without workers, and `replay()`, do
   so in _trainer/engine/epochs.py, and restore the trainer's generators after the batch.
3. `seed_globals` hashes the BatchSeed into one seed each for the global generators of Python,
   numpy, torch and OpenCV.
4. `Seeder.seed` in owned/seeder.py calls that, and seeds every other generator that the job may
   draw from, from a hash of the BatchSeed and the generator's name.

With `seeding="sample"`, steps 3 and 4 are done for each sample, with `BatchSeed.for_sample` in
place of the BatchSeed, and then for `collate_fn`. The base seed is drawn once for all epochs, and
_trainer/resume/repeats.py numbers the indices that an epoch has more than once.

These seeds also choose the samples that replace bad ones, in fetcher.py. The order of the samples
does not come from them: that is up to the sampler.

With `seeding="worker"`, and for an IterableDataset, `seed_for_worker` instead seeds each worker
once, as DataLoader does. The dataset's own generators are then left alone.

A change to any of these hashes would change the batches of existing runs and saved states.

This module never imports torch or OpenCV. If the dataset imports one later, it is seeded then.
"""

import hashlib
import random
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import numpy.random  # loaded lazily otherwise, which every forked worker would pay for

from zmqloader._base.import_hooks import when_imported
from zmqloader._fetch.indices import key_of

_INPUT = struct.Struct(">qqqq")
_SEEDS = struct.Struct(">QIQi")  # for Python, numpy, torch and OpenCV

# The current batch's seeds are kept for a library that is imported in the middle of the batch.
_latest_seeds = {"torch": 0, "opencv": 0}


class BatchSeed(NamedTuple):
    """The four numbers from which all of a batch's seeds are computed."""

    base_seed: int
    epoch: int  # counts every iter() of the loader, so it may differ from the user's count
    rank: int
    number: int  # the batch's number in its epoch

    def to_bytes(self) -> bytes:
        return _INPUT.pack(*self)

    def for_sample(self, index: Any, repeat: int) -> bytes:
        """Return the seed of one sample, which depends on neither the rank nor the batch."""
        return b"sample %d %d %d %a;" % (self.base_seed, self.epoch, repeat, key_of(index))


def seed_for_collation(sample_seeds: Iterable[bytes]) -> bytes:
    return b"collation " + hashlib.blake2b(b"".join(sample_seeds)).digest()


def seed_for_batch(seed: BatchSeed) -> None:
    seed_globals(seed.to_bytes())


def seed_globals(seed: bytes) -> None:
    """Seed the global generators of Python, numpy, torch and OpenCV."""
    # Each gets its own seed, because numpy and torch turn the same seed into the same integers.
    digest = hashlib.blake2b(seed, digest_size=_SEEDS.size).digest()
    for_python, for_numpy, _latest_seeds["torch"], _latest_seeds["opencv"] = _SEEDS.unpack(digest)
    random.seed(for_python)
    np.random.seed(for_numpy)
    when_imported("torch", _seed_torch_on_cpu)
    when_imported("cv2", _seed_opencv)


def seed_for_worker(base_seed: int, worker_id: int) -> None:
    """Seed the global generators of Python, numpy and torch exactly as a DataLoader worker does."""
    seed = base_seed + worker_id
    random.seed(seed)
    entropy = [worker_id, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    when_imported("torch", lambda torch: torch.manual_seed(seed))


def _seed_torch_on_cpu(torch: Any) -> None:
    # torch.manual_seed, which seeds every device, is 100 times slower.
    torch.default_generator.manual_seed(_latest_seeds["torch"])


def _seed_opencv(cv2: Any) -> None:
    cv2.setRNGSeed(_latest_seeds["opencv"])
