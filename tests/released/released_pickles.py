"""How the objects in the pickles of release 0.1.0 were made, and how to read those files."""

import pickle

from released_datasets import Draws
from released_scenarios import (
    DATASETS,
    FIXTURES,
    KEY_FILE,
    SAVED,
    STORE,
    advance,
    loader_of,
    run,
    seed_all,
    sharded,
)

from zmqloader import ShardSampler, vision

PICKLES = FIXTURES / "pickles"


class Reader(pickle.Unpickler):
    """Paths and addresses belong to one machine, so the files hold persistent ids for them."""

    def __init__(self, file, **places):
        super().__init__(file)
        self.places = {"store": str(STORE), "key_file": str(KEY_FILE), **places}
        self.named = set()

    def persistent_load(self, name):
        return self.places[name]

    def find_class(self, module, name):
        self.named.add(f"{module}.{name}")
        return super().find_class(module, name)


def unpickle(name, **places):
    with (PICKLES / f"{name}.pickle").open("rb") as file:
        return Reader(file, **places).load()


def _sampler_mid_run():
    sampler = ShardSampler(Draws(29), seed=3, rank=1, world_size=2, block_size=3, open_blocks=2)
    list(sampler)
    next(iter(sampler))
    return sampler


def _sampler_with_set_epoch():
    sampler = ShardSampler(Draws(29), even=False, rank=1, world_size=2)
    sampler.set_epoch(4)
    return sampler


def _after_epochs():
    seed_all(0)
    loader = sharded(DATASETS["shared-crop"]())
    run(loader)
    return loader


def _loaded(name, batches):
    loader = SAVED[name]()
    loader.load_state_dict(advance(SAVED[name](), batches))
    return loader


def with_pools(pools):
    return sharded(
        DATASETS["shared-crop"](), pools=pools, key_file=str(KEY_FILE), pool_timeout=30,
        prefetch_factor=3, persistent_workers=True,
    )  # fmt: skip


SAMPLERS = {"sampler-mid-run": _sampler_mid_run, "sampler-set-epoch": _sampler_with_set_epoch}
LOADERS = {
    "loader-fresh": lambda: loader_of(
        Draws(failing=(5,)), 4, shuffle=True, num_workers=2, device="cpu", check_finite=True,
        hang_timeout=77, on_error="replace", max_replaced=0.5,
    ),
    "loader-worker-seeding": lambda: loader_of(Draws(), 4, num_workers=2, seeding="worker"),
    "loader-after-epochs": _after_epochs,
    "loader-loaded": lambda: _loaded("shuffle", 2),
    "loader-loaded-shard": lambda: _loaded("shard-blocks", 2),
    "loader-loaded-sampler-state": lambda: _loaded("sampler-state", 2),
    "loader-loaded-stream": lambda: _loaded("stream-one-worker-done", 4),
}  # fmt: skip
OBJECTS = {
    **{f"store-{name}": make for name, make in DATASETS.items()},
    **SAMPLERS,
    **LOADERS,
    "stats": lambda: _after_epochs().stats(),
    "normalize": lambda: vision.normalize,
}


def output_of(name, value):
    """Return what an unpickled dataset, sampler or loader gives in two passes."""
    seed_all(1)
    if name in SAMPLERS:
        return [list(value), list(value)]
    return run(value if name.startswith("loader-") else loader_of(value, 3))
