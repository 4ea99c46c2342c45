"""Our limit: the same decoder in bare processes, on files in memory, and nothing is sent."""

import itertools
import os
import random
import signal

import numpy as np
from harness import BATCH_SIZE, SIDE, WORKERS, long_epoch, measure

from zmqloader import StoreDataset, vision

MOST_FILES = 5000


def decode_for_ever(files, done):
    random.seed()
    crop, order = vision.RandomResizedCrop(SIDE, hflip=0.5), long_epoch(files)
    random.shuffle(order)
    for count, data in enumerate(itertools.cycle(order), 1):
        crop(data)
        if count % BATCH_SIZE == 0:
            os.write(done, b".")


def batches(store):
    dataset = StoreDataset(store, decoders={"image": vision.Raw()})
    files = [dataset[index]["image"] for index in range(min(len(dataset), MOST_FILES))]
    news, done = os.pipe()
    for _ in range(WORKERS):
        if os.fork() == 0:
            os.close(news)
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # which ends it once its parent has gone
            decode_for_ever(files, done)
    stand_in = np.empty((BATCH_SIZE, SIDE, SIDE, 3), np.uint8)
    while os.read(news, 1):
        yield stand_in


measure(batches)
