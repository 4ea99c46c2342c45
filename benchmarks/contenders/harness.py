"""What every contender of images.py and small_samples.py shares. It needs only numpy."""

import json
import math
import os
import random
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

SIDE = 224
BATCH_SIZE = 64
WORKERS = 2
SMALL_SIDE, PADDING = 32, 4
# Enough to take all that a contender has made ready during a pause.
WARM_UP_BATCHES, WARM_UP_SECONDS = 8, 0.2
FEWEST_SAMPLES = 50_000  # so that an epoch of photographs seldom ends while the clock runs


def photographs(folder):
    files = Path(folder).rglob("*")
    return sorted(str(file) for file in files if file.suffix.lower() in (".jpg", ".jpeg"))


def long_epoch(items):
    """Shuffled. Every contender reads and decodes a file anew each time that it comes up."""
    repeated = list(items) * math.ceil(FEWEST_SAMPLES / len(items))
    random.Random(0).shuffle(repeated)
    return repeated


def labelled_epoch(folder):
    """Pairs of a path and a label, which is the photograph's number."""
    return long_epoch([(path, label) for label, path in enumerate(photographs(folder))])


def random_box(width, height):
    """Left, top, width and height, for the peers that have no RandomResizedCrop."""
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        w, h = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
        if 0 < w <= width and 0 < h <= height:
            return random.randint(0, width - w), random.randint(0, height - h), w, h
    return 0, 0, width, height


def for_ever(loader):
    while True:
        yield from loader


def main(loaders, writers=()):
    """Do the task in the first argument: write a source, or take a turn for each line of stdin.

    Both arguments have a function for each kind of work, which takes the task. A loader returns an
    endless iterator over pairs of a batch of samples and their labels.
    """
    task = SimpleNamespace(**json.loads(sys.argv[1]))
    if task.write:
        return writers[task.work](task)
    _report("imported")
    batches = None
    for seconds in sys.stdin:
        batches = batches or loaders[task.work](task)
        _report(_take_turn(batches, float(seconds), task.delivered))
    os._exit(0)


def _take_turn(batches, seconds, path):
    """Return the samples per second. Save all labels and the last batch for rig.py to check."""
    taken = []

    def take(seconds, fewest=1):
        first, start = len(taken), time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or len(taken) < first + fewest:
            for _ in range(WORKERS):  # in whole rounds, as workers tend to finish together
                samples, labels = next(batches)
                samples = np.asarray(samples)
                # Memory that is only mapped has not been paid for yet.
                samples.ravel("K").view(np.uint8)[::4096].copy()
                taken.append(np.asarray(labels).flatten())
        return sum(map(len, taken[first:])) / elapsed, samples

    take(WARM_UP_SECONDS, WARM_UP_BATCHES)
    rate, samples = take(seconds)
    np.savez(path, labels=np.concatenate(taken), samples=samples)
    return rate


def _report(value):
    print(f"\nRESULT {value}", flush=True)
