"""What seeding="sample" costs on images, and what thousands of generators cost."""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from contenders.harness import BATCH_SIZE, WORKERS
from images import CONTENDERS, SMALL, TILED, prepare, run_once
from photos import describe_photos, photo_folder
from section import median_and_range, print_heading, print_table, print_targets, print_text

from zmqloader import ZmqLoader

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


def measure_images(options: argparse.Namespace) -> dict[str, dict[str, list[float]]]:
    rates = {name: {"batch": [], "sample": []} for name in (TILED, SMALL)}
    with tempfile.TemporaryDirectory() as folder:
        for name, by_seeding in rates.items():
            store = prepare(CONTENDERS[name], options.photos, Path(folder))
            for run in range(options.runs):
                for seeding in sorted(by_seeding, reverse=bool(run % 2)):
                    contender = CONTENDERS[name]._replace(arguments=(seeding,))
                    done = run_once(contender, store, options.seconds, Path(folder))
                    by_seeding[seeding].append(done.rate)
    return rates


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=photo_folder, required=True, help="a folder of JPEG files")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=3)
    options, image_rows, generator_rows, met = parser.parse_args(), [], [], {}
    for name, rates in measure_images(options).items():
        store = name.removeprefix("zmqloader, ")
        ratio = statistics.median(rates["sample"]) / statistics.median(rates["batch"])
        image_rows.append([store, *map(median_and_range, rates.values()), f"{ratio:.3f}"])
        met[f"the {store} store"] = ratio > 0.95
    for name, kind in KINDS.items():
        generators, times = list(map(kind, range(MANY))), ([], [])
        for _ in range(3):
            for count, measured in zip((FEW, MANY), times, strict=True):
                measured.append(milliseconds_per_batch(generators[:count], options.seconds / 6))
        generator_rows.append([name, *map(median_and_range, times)])
    print_heading("Seeding")
    print_text(f"""
        The first table repeats the image benchmark with `seeding="batch"` and with
        `seeding="sample"`, on {WORKERS} workers. {describe_photos(options.photos)} Each has
        {options.runs} alternating runs of {options.seconds:g} s.

        In the second table, a dataset holds generators of one kind, and each sample draws one
        number from the next of them. One worker makes batches of {BATCH_SIZE}, with
        `seeding="batch"`. So of {MANY:,} generators, each batch uses {BATCH_SIZE}. Only those are
        seeded, except that torch's are all seeded for every batch.
    """)
    header = ["store", "batch", "sample", "sample ÷ batch"]
    print_table("Cells show images per second.", header, image_rows)
    header = ["kind", f"{FEW} generators", f"{MANY:,} generators"]
    print_table("Cells show milliseconds per batch.", header, generator_rows)
    return print_targets({'`seeding="sample"` must cost less than 5% of the rate.': met})


if __name__ == "__main__":
    sys.exit(main())
