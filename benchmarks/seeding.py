"""What seeding="sample" costs on images, and what thousands of generators cost."""

import argparse
import operator
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from contenders.harness import BATCH_SIZE, SIDE, WORKERS, long_epoch
from photos import describe_photos, pack_photos, photo_folder
from section import median_and_range, print_heading, print_table, print_targets, print_text

from zmqloader import StoreDataset, ZmqLoader, vision

STORES = {"tiled": "tiled", "quality 90": "small"}
WINDOW, TURN_BATCHES, SETTLE_SECONDS = 2 * WORKERS, 8, 0.3
FEW, MANY = 2, 5000
KINDS = {
    "`random.Random`": random.Random,
    "`numpy.random.Generator`": np.random.default_rng,
    "`numpy.random.RandomState`": np.random.RandomState,
    "`torch.Generator`": lambda _: torch.Generator(),
}


class Draws:
    """Each sample is one number from one of the dataset's generators."""

    def __init__(self, generators: list) -> None:
        self.generators = generators

    def __len__(self) -> int:
        return 10**8

    def __getitem__(self, index: int) -> float:
        generator = self.generators[index % len(self.generators)]
        if isinstance(generator, torch.Generator):
            return torch.rand((), generator=generator).item()
        return generator.random()


def milliseconds_per_batch(generators: list, seconds: float) -> float:
    with ZmqLoader(Draws(generators), BATCH_SIZE, num_workers=1) as loader:
        next(batches := iter(loader))
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            next(batches)
            count += 1
    return elapsed / count * 1000


def images_per_second(batches) -> float:
    """Time one turn of a loader that has stood still, with a full window."""
    time.sleep(SETTLE_SECONDS)  # The other loader's workers are still filling its window.
    for _ in range(WINDOW):
        next(batches)
    start = time.perf_counter()
    count = sum(len(next(batches)["image"]) for _ in range(TURN_BATCHES))
    return count / (time.perf_counter() - start)


def measure_images(store: Path, turns: int) -> dict[str, list[float]]:
    dataset = StoreDataset(store, decoders={"image": vision.RandomResizedCrop(SIDE, hflip=0.5)})
    order = long_epoch(range(len(dataset)))
    order *= 1 + turns * (WINDOW + TURN_BATCHES) * BATCH_SIZE // len(order)
    rates = {"batch": [], "sample": []}
    loaders = {
        seeding: iter(
            ZmqLoader(dataset, BATCH_SIZE, sampler=order, num_workers=WORKERS, seeding=seeding)
        )
        for seeding in rates
    }
    for turn in range(turns):
        for seeding in sorted(rates, reverse=bool(turn % 2)):
            rates[seeding].append(images_per_second(loaders[seeding]))
    return rates


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=photo_folder, required=True, help="a folder of JPEG files")
    parser.add_argument("--turns", type=int, default=100)
    options, image_rows, generator_rows, met = parser.parse_args(), [], [], {}
    for name, packing in STORES.items():
        with tempfile.TemporaryDirectory() as folder:
            pack_photos(options.photos, store := Path(folder, "store"), packing)
            rates = measure_images(store, options.turns)
        ratios = list(map(operator.truediv, rates["sample"], rates["batch"]))
        ratio, error = statistics.median(ratios), statistics.stdev(ratios) / len(ratios) ** 0.5
        image_rows.append(
            [name, *map(median_and_range, rates.values()), f"{ratio:.3f}", f"{error:.3f}"]
        )
        met[f"the {name} store"] = ratio > 0.95
    for name, kind in KINDS.items():
        generators, times = list(map(kind, range(MANY))), ([], [])
        for _ in range(3):
            for count, measured in zip((FEW, MANY), times, strict=True):
                measured.append(milliseconds_per_batch(generators[:count], 0.5))
        generator_rows.append([name, *map(median_and_range, times)])
    print_heading("Seeding")
    print_text(f"""
        The first table repeats the image benchmark with `seeding="batch"` and with
        `seeding="sample"`, on {WORKERS} workers. {describe_photos(options.photos)} The machine's
        speed varies by more than the difference, so the two loaders take {options.turns} short
        turns each. A turn empties the window, and then times {TURN_BATCHES} batches. The ratio is
        the median over the pairs of turns.

        In the second table, a dataset holds generators of one kind, and each sample draws one
        number from the next of them. One worker makes batches of {BATCH_SIZE}, with
        `seeding="batch"`. So of {MANY:,} generators, each batch uses {BATCH_SIZE}. Only those are
        seeded, except that torch's are all seeded for every batch.
    """)
    header = ["store", "batch", "sample", "sample ÷ batch", "standard error"]
    print_table("Cells show images per second.", header, image_rows)
    header = ["kind", f"{FEW} generators", f"{MANY:,} generators"]
    print_table("Cells show milliseconds per batch.", header, generator_rows)
    return print_targets({'`seeding="sample"` must cost less than 5% of the rate.': met})


if __name__ == "__main__":
    sys.exit(main())
