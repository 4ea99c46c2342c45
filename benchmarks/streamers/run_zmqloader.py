"""zmqloader, set up as docs/sharding.md advises."""

from workload import (
    BATCH_SIZE,
    BLOCK_BYTES,
    RUN_BYTES,
    SHARD_BYTES,
    SIDE,
    WORKERS,
    Jpegs,
    main,
    token_rows,
)

from zmqloader import ShardSampler, StoreDataset, ZmqLoader, pack, vision

OPEN_BLOCKS = WORKERS * SHARD_BYTES // BLOCK_BYTES  # Each of a peer's workers has one shard open.


def write_jpegs(folder, photos, count):
    pack(Jpegs(photos, count), folder, images=["image"])


def write_tiled(folder, photos, count):
    pack(Jpegs(photos, count), folder, images=["image"], tile=True, processes=WORKERS)


def write_tokens(folder, count):
    pack(token_rows(count), folder)


def make_loader(kind, url, cache, seed, crop, variant, run_length, **_):
    decoders = {}
    if kind == "jpeg":
        decoders["image"] = crop if variant == "torchvision" else vision.RandomResizedCrop(SIDE)
    dataset = StoreDataset(url, cache_dir=cache, decoders=decoders)
    block_size = run_length * BLOCK_BYTES // RUN_BYTES
    sampler = ShardSampler(dataset, seed=seed, block_size=block_size, open_blocks=OPEN_BLOCKS)
    return ZmqLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=WORKERS)


if __name__ == "__main__":
    main({"jpeg": write_jpegs, "tiled": write_tiled, "tokens": write_tokens}, make_loader)
