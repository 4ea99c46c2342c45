"""Seeds the global random generators: anew for each batch, or once per worker as DataLoader does.

Torch and OpenCV are never imported here. If the dataset imports one later, it is seeded then.
"""

import hashlib
import random
import struct
from typing import Any, NamedTuple

import numpy as np
import numpy.random  # loaded lazily otherwise, which every forked worker would pay for

from zmqloader._base.import_hooks import when_imported

_INPUT = struct.Struct(">qqqq")
_SEEDS = struct.Struct(">QIQi")

_latest_seeds = {"torch": 0, "opencv": 0}


class BatchSeed(NamedTuple):
    base_seed: int
    epoch: int
    rank: int
    number: int

    def to_bytes(self) -> bytes:
        return _INPUT.pack(*self)


def seed_for_batch(seed: BatchSeed) -> None:
    # One seed each, because numpy and torch turn the same seed into the same integers.
    digest = hashlib.blake2b(seed.to_bytes(), digest_size=_SEEDS.size).digest()
    for_python, for_numpy, _latest_seeds["torch"], _latest_seeds["opencv"] = _SEEDS.unpack(digest)
    random.seed(for_python)
    np.random.seed(for_numpy)
    when_imported("torch", _seed_torch_on_cpu)
    when_imported("cv2", _seed_opencv)


def seed_for_worker(base_seed: int, worker_id: int) -> None:
    seed = base_seed + worker_id
    random.seed(seed)
    entropy = [worker_id, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    when_imported("torch", lambda torch: torch.manual_seed(seed))


def _seed_torch_on_cpu(torch: Any) -> None:
    torch.default_generator.manual_seed(
        _latest_seeds["torch"]
    )  # torch.manual_seed is 100 times slower


def _seed_opencv(cv2: Any) -> None:
    cv2.setRNGSeed(_latest_seeds["opencv"])
