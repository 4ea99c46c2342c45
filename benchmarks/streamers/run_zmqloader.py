"""zmqloader, set up as docs/cloud.md advises."""

from workload import BATCH_SIZE, SIDE, WORKERS, jpegs, main, token_rows

from zmqloader import ShardSampler, StoreDataset, ZmqLoader, pack, vision


def write_jpegs(folder, photos, count):
    pack(jpegs(photos, count), folder, images=["image"])


def write_tokens(folder, count):
    pack(token_rows(count), folder)


def make_loader(kind, url, cache, seed, crop, variant, run_length, **_):
    decoders = {}
    if kind == "jpeg":
        decoders["image"] = crop if variant == "torchvision" else vision.RandomResizedCrop(SIDE)
    dataset = StoreDataset(url, cache_dir=cache, decoders=decoders)
    sampler = ShardSampler(dataset, seed=seed, block_size=run_length)
    return ZmqLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=WORKERS)


if __name__ == "__main__":
    main({"jpeg": write_jpegs, "tokens": write_tokens}, make_loader)
