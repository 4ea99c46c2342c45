"""ZmqLoader on a store."""

from harness import BATCH_SIZE, SIDE, WORKERS, long_epoch, measure

from zmqloader import StoreDataset, ZmqLoader, vision


def batches(store):
    dataset = StoreDataset(store, decoders={"image": vision.RandomResizedCrop(SIDE, hflip=0.5)})
    order = long_epoch(range(len(dataset)))
    loader = ZmqLoader(dataset, BATCH_SIZE, sampler=order, num_workers=WORKERS)
    return (batch["image"] for batch in loader)


measure(batches)
