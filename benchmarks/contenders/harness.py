"""What every contender of benchmarks/images.py shares. It needs only the standard library."""

import math
import random
import sys
import time
from pathlib import Path

SIDE = 224
BATCH_SIZE = 64
WORKERS = 2
WARM_UP_BATCHES = 12
FEWEST_SAMPLES = 50_000  # so that no epoch ends while the clock runs


def photographs(folder):
    files = Path(folder).rglob("*")
    return sorted(str(file) for file in files if file.suffix.lower() in (".jpg", ".jpeg"))


def long_epoch(items):
    """Shuffled. Every contender reads and decodes a file anew each time that it comes up."""
    repeated = list(items) * math.ceil(FEWEST_SAMPLES / len(items))
    random.Random(0).shuffle(repeated)
    return repeated


def random_box(width, height):
    """Left, top, width and height, for the peers that have no RandomResizedCrop."""
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        w, h = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
        if 0 < w <= width and 0 < h <= height:
            return random.randint(0, width - w), random.randint(0, height - h), w, h
    return 0, 0, width, height


def measure(make_batches):
    """`make_batches` takes the folder or store, and yields arrays or tensors of images."""
    source, seconds = sys.argv[1], float(sys.argv[2])
    _report("imported")
    batches = iter(make_batches(source))
    for _ in range(WARM_UP_BATCHES):
        shape = tuple(next(batches).shape)
        assert shape in ((BATCH_SIZE, SIDE, SIDE, 3), (BATCH_SIZE, 3, SIDE, SIDE)), shape
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        count += len(next(batches))
    _report(count / elapsed)


def _report(value):
    """And wait, while the driver reads our memory."""
    print(f"\nRESULT {value}", flush=True)
    sys.stdin.readline()
