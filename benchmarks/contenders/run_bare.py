"""Our limit: the same decoder in bare processes, on files in memory, and nothing is sent."""

import itertools
import os
import random

import numpy as np
from harness import BATCH_SIZE, SIDE, WORKERS, long_epoch, main

from zmqloader import StoreDataset, vision

MOST_FILES = 5000


def decode_on_request(files, requests, done):
    random.seed()
    crop, order = vision.RandomResizedCrop(SIDE, hflip=0.5), long_epoch(files)
    random.shuffle(order)
    order = itertools.cycle(order)
    while os.read(requests, 1):
        for data in itertools.islice(order, BATCH_SIZE):
            crop(data)
        os.write(done, b".")


def photos(task):
    dataset = StoreDataset(task.source, decoders={"image": vision.Raw()})
    files = [dataset[index]["image"] for index in range(min(len(dataset), MOST_FILES))]
    (requests, ask), (news, done) = os.pipe(), os.pipe()
    for _ in range(WORKERS):
        if os.fork() == 0:
            decode_on_request(files, requests, done)
    os.close(done)
    os.write(ask, b".." * WORKERS)
    stand_in = np.empty((BATCH_SIZE, SIDE, SIDE, 3), np.uint8), np.zeros(BATCH_SIZE)
    while os.read(news, 1):
        os.write(ask, b".")
        yield stand_in


main({"photos": photos})
