"""How the loaders behind the fixtures of release 0.1.0 were made and run.

The fixtures hold what these functions gave then. So add scenarios, but change none.
"""

import gzip
import hashlib
import json
import random
from functools import partial

import numpy as np
import torch
from released_datasets import (
    Cursor,
    Draws,
    IteratorSampler,
    IteratorStream,
    Noise,
    Owner,
    Stream,
    corners,
)
from support import DEADLINE, TESTS
from torch.utils.data import DistributedSampler

from zmqloader import ShardSampler, StoreDataset, ZmqLoader, vision

FIXTURES = TESTS / "fixtures/release-0.1.0"
STORE = FIXTURES / "store"
KEY_FILE = FIXTURES / "test-only.key"


def recorded(name):
    data = (FIXTURES / name).read_bytes()
    return json.loads(gzip.decompress(data) if name.endswith(".gz") else data)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def plain(value):
    """Return it as JSON holds it, with digests in place of images and files."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()[:16]
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.ndim < 3:
            return value.tolist()
        return f"{value.dtype} {list(value.shape)} {plain(repr(value.tolist()).encode())}"
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def run(loader, epochs=2):
    """Return the batches of that many passes."""
    with loader:
        return [list(map(plain, loader)) for _ in range(epochs)]


def loader_of(dataset, batch_size=2, **options):
    has_workers = options.get("num_workers") or options.get("pools")
    return ZmqLoader(dataset, batch_size, timeout=DEADLINE if has_workers else 0, **options)


def sharded(dataset, batch_size=2, sharding=None, kind=ShardSampler, **options):
    return loader_of(dataset, batch_size, sampler=kind(dataset, **sharding or {}), **options)


# The store has 6 samples. Each has a PNG image and two masks, 12 high and 16 wide, and a label.
# No crop here resamples an image, as those pixels depend on the processor and the library.
DATASETS = {
    "no-decoders": lambda: StoreDataset(STORE),
    "whole-images": lambda: StoreDataset(
        STORE,
        fields=("edges", "mask", "image"),
        decoders={
            "image": vision.Decode(exif=False),
            "mask": vision.Decode(native=False),
            "edges": vision.Raw(),
        },
    ),
    "random-crop": lambda: StoreDataset(
        STORE,
        fields=("mask", "label"),
        decoders={("image", "mask"): vision.RandomCrop((6, 20), 1, True, hflip=0.5)},
    ),
    "shared-crop": lambda: StoreDataset(
        STORE,
        decoders={
            ("image", "mask"): vision.RandomResizedCrop(
                8, (1 / 3, 1 / 3), (1, 1), hflip=0.5, interpolation="bicubic", masks=(1,)
            )
        },
    ),
    "crop-boxes": lambda: StoreDataset(
        STORE,
        fields=("mask",),
        decoders={"mask": vision.RandomResizedCrop((24, 32), hflip=0.5)},
        transform=corners,
    ),
    "center-crop": lambda: StoreDataset(
        STORE,
        decoders={"image": vision.CenterCrop((4, 6)), "mask": vision.CenterCrop(20, resize=24)},
    ),
    "own-generators": lambda: StoreDataset(
        STORE,
        fields=("label", "edges"),
        decoders={"label": Noise(), "image": vision.Raw(), "edges": Noise()},
        transform=Noise(),
    ),
}


def _of_store(name, **options):
    return loader_of(DATASETS[name](), 3, **options)


# Each takes the arguments that say where batches are made. The batches do not depend on those.
SEEDED = {
    "global-generators": lambda **where: loader_of(Draws(), 4, **where),
    "unbatched": lambda **where: loader_of(Draws(3), None, **where),
    "owned-generators": lambda **where: loader_of(Owner(), collate_fn=Noise(), **where),
    "replace-from-dataset": lambda **where: loader_of(
        Draws(failing=(1, 2, 3, 8)), 4, on_error="replace", **where
    ),
    "replace-from-batch": lambda **where: loader_of(
        Draws(failing=(1, 7)), 4, sampler=range(8), on_error="replace", **where
    ),
    "shuffle": lambda **where: loader_of(Draws(), 4, shuffle=True, **where),
    "shard": lambda **where: sharded(Draws(), 4, {"seed": 3}, **where),
    **{f"store-{name}": partial(_of_store, name) for name in DATASETS},
}

# These are seeded once for each worker, so their batches depend on the workers.
SEEDED_BY_WORKER = {
    "in-process": lambda: loader_of(Draws(), 4, shuffle=True, seeding="worker"),
    "workers": lambda: loader_of(Draws(), 4, shuffle=True, seeding="worker", num_workers=2),
    "persistent": lambda: loader_of(
        Draws(), 4, seeding="worker", num_workers=2, persistent_workers=True
    ),
    "owned-generators": lambda: loader_of(
        DATASETS["own-generators"](), seeding="worker", num_workers=2
    ),
    "stream-in-process": lambda: loader_of(Stream(), 4),
    "stream": lambda: loader_of(Stream(), 4, num_workers=2),
}

# Each is the dataset's length and the sampler's arguments.
ORDERS = {
    "default": (23, {}),
    "one-sample": (1, {}),
    "no-shuffle": (23, {"shuffle": False, "rank": 2, "world_size": 3}),
    "padded": (23, {"seed": 7, "rank": 2, "world_size": 3}),
    "uneven": (23, {"seed": 7, "rank": 2, "world_size": 3, "even": False}),
    "long": (20_011, {"seed": -1}),
    "blocks": (23, {"block_size": 4}),
    "few-open-blocks": (101, {"block_size": 4, "open_blocks": 3, "rank": 1, "world_size": 3}),
    "long-blocks": (20_011, {"seed": 2**40, "block_size": 16, "rank": 0, "world_size": 2}),
}


def orders(name):
    """Return epochs 0, 1 and 1000, each as its first indices and a digest of all."""
    length, options = ORDERS[name]
    sampler = ShardSampler(range(length), **options)
    epochs = [list(sampler), list(sampler)]
    sampler.set_epoch(1000)
    return [[order[:24], plain(repr(order).encode())] for order in (*epochs, list(sampler))]


def _rank(rank, world_size, batch_size=2, **sharding):
    return sharded(Draws(29), batch_size, {"rank": rank, "world_size": world_size, **sharding})


def _shuffled(**options):
    return loader_of(Draws(), shuffle=True, **options)


def _own_generator(**options):
    return _shuffled(generator=torch.Generator().manual_seed(5), **options)


def _stream(batch_size=2, seconds_to_save=0, **options):
    return loader_of(Stream(seconds_to_save), batch_size, **options)


_PERSISTENT = {"num_workers": 2, "persistent_workers": True}
_BLOCKS = {"seed": 3, "block_size": 3, "open_blocks": 2}

# Each makes the loader whose state of the same name was saved. See `advance` for the place.
SAVED = {
    "shard": lambda: _rank(0, 2, seed=3),
    "shard-blocks": lambda: _rank(1, 2, **_BLOCKS),
    "store": lambda: sharded(DATASETS["shared-crop"]()),
    "distributed": lambda: sharded(
        Draws(), 2, {"num_replicas": 2, "rank": 1, "shuffle": False}, DistributedSampler
    ),
    "shuffle": lambda: _shuffled(num_workers=2),
    "own-generator": _own_generator,
    "sampler-state": lambda: loader_of(Draws(), sampler=Cursor()),
    "sampler-state-first-batch": lambda: loader_of(Draws(), sampler=Cursor()),
    "sampler-state-between-epochs": lambda: loader_of(Draws(), sampler=Cursor()),
    "sampler-iterator-state": lambda: loader_of(Draws(), sampler=IteratorSampler()),
    "between-epochs": _shuffled,
    "persistent": lambda: sharded(Draws(), **_PERSISTENT),
    "persistent-between-epochs": lambda: sharded(Draws(), **_PERSISTENT),
    "out-of-order": lambda: sharded(Draws(), in_order=False),
    "stream-in-process": _stream,
    "stream-iterator-state": lambda: loader_of(IteratorStream()),
    "stream-workers": lambda: _stream(num_workers=2),
    "stream-one-worker-done": lambda: _stream(3, num_workers=2),
    "stream-slow-state": lambda: _stream(seconds_to_save=0.005),
    "stream-persistent-between-epochs": lambda: _stream(**_PERSISTENT),
}

# Each is the name of a state, and another loader than the one that saved it.
RESUMED_OTHERWISE = {
    "other-rank": ("shard", lambda: _rank(1, 2, seed=3)),
    "larger-world": ("shard", lambda: _rank(2, 3, seed=3)),
    "smaller-world-and-other-batch-size": ("shard-blocks", lambda: _rank(0, 1, 5, **_BLOCKS)),
    "without-workers": ("shuffle", _shuffled),
    "with-workers": ("own-generator", lambda: _own_generator(num_workers=2)),
    "without-persistent-workers": ("persistent", lambda: sharded(Draws())),
}


def advance(loader, batches):
    """Run epoch 0, and return the state after that many batches of epoch 1, or None for all."""
    seed_all(0)
    with loader:
        list(loader)
        for number, _ in enumerate(loader, 1):
            if number == batches:
                break
        return loader.state_dict()


def resume(loader, state):
    """Return the batches of two passes, from other seeds than the first run had."""
    seed_all(99)
    loader.load_state_dict(state)
    return run(loader)
