"""ZmqLoader on a store, with its default settings."""

from harness import PADDING, SIDE, SMALL_SIDE, WORKERS, for_ever, long_epoch, main

from zmqloader import StoreDataset, ZmqLoader, vision


def epochs(dataset, task, **order):
    options = {"num_workers": WORKERS, "persistent_workers": True}
    return for_ever(ZmqLoader(dataset, task.batch_size, **order, **options))


def photos(task):
    crop = vision.RandomResizedCrop(SIDE, hflip=0.5)
    dataset = StoreDataset(task.source, decoders={"image": crop})
    batches = epochs(dataset, task, sampler=long_epoch(range(len(dataset))))
    return ((batch["image"], batch["label"]) for batch in batches)


def cifar(task):
    crop = vision.RandomCrop(SMALL_SIDE, padding=PADDING, hflip=0.5)
    batches = epochs(StoreDataset(task.source, decoders={"image": crop}), task, shuffle=True)
    return ((batch["image"], batch["label"]) for batch in batches)


def tokens(task):
    batches = epochs(StoreDataset(task.source), task, shuffle=True)
    return ((batch["tokens"], batch["tokens"].numpy()[:, 0]) for batch in batches)


main({"photos": photos, "cifar": cifar, "tokens": tokens})
