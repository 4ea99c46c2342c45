"""Packing's time and memory by size, the cost of opening, and npz frames against a store."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from common import WORKERS, touch
from PIL import Image
from section import (
    figure,
    median_and_range,
    print_heading,
    print_table,
    print_targets,
    progress,
)
from torch.utils.data import DataLoader

from zmqloader import StoreDataset, ZmqLoader

SIZES = [100_000, 300_000, 1_000_000]
MOST_SLOWDOWN, MOST_HEAP_MB, LEAST_GAIN = 1.5, 300, 3
CROP, OPENINGS, FRAME_BATCH_SIZE, FRAME_PASSES = 224, 25, 8, 4


def make_rows(folder: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    np.savez(
        folder / "rows.npz", x=rng.integers(0, 256, (count, 784), "u1"), label=np.arange(count) % 10
    )
    return folder / "rows.npz"


def make_images(folder: Path, count: int) -> Path:
    """A thousand links to one small JPEG in each class folder."""
    noise = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    for label in range(count // 1000):
        (place := folder / f"images/{label}").mkdir(parents=True)
        Image.fromarray(noise).save(place / "sample_0.jpg")
        for number in range(1, 1000):
            os.link(place / "sample_0.jpg", place / f"sample_{number}.jpg")
    return folder / "images"


def make_table(folder: Path, count: int) -> Path:
    with open(folder / "table.csv", "w") as table:
        table.write("id,label,score\n")
        table.writelines(f"{n:07},class {n % 10},{n / 8}\n" for n in range(count))
    return folder / "table.csv"


def pack(source: Path, store: Path) -> tuple[float, float]:
    """Return the seconds, and the peak of anonymous memory in MB, which leaves out mapped files."""
    command = [sys.executable, "-m", "zmqloader", "pack", source, store, f"--workers={WORKERS}"]
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as packer:
        while packer.poll() is None:
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{packer.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.02)
    assert packer.returncode == 0
    return time.perf_counter() - started, peak * 1024 / 1e6


def open_store(store: Path) -> tuple[float, float]:
    """Return the milliseconds and the KB that it takes to open it and read its last record."""
    times = []
    for _ in range(OPENINGS):
        started = time.perf_counter()
        StoreDataset(store).source(-1)
        times.append(1000 * (time.perf_counter() - started))
    tracemalloc.start()
    StoreDataset(store).source(-1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return statistics.median(times), peak / 1000


def measure_growth(sizes: list[int]) -> tuple[list[list[str]], dict[str, bool]]:
    rows, met = [], {}
    for name, make in ("npz rows", make_rows), ("CSV", make_table), ("JPEG files", make_images):
        costs = []
        for count in sizes:
            progress(f"{name}: {count:,}")
            with tempfile.TemporaryDirectory() as folder:
                seconds, heap = pack(make(Path(folder), count), Path(folder, "store"))
                opening = open_store(Path(folder, "store"))
            costs.append(1e6 * seconds / count)
            growth = costs[-1] / costs[0]
            rows.append([name, f"{count:,}", *map(figure, (costs[-1], growth, heap, *opening))])
            met[f"{name} at {count:,}"] = growth <= MOST_SLOWDOWN and heap <= MOST_HEAP_MB
    return rows, met


def crop(sample: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    top, left = np.random.randint(256 - CROP), np.random.randint(448 - CROP)
    return {name: array[top : top + CROP, left : left + CROP] for name, array in sample.items()}


class NpzFrames:
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.iterdir())

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        with np.load(self.paths[index]) as arrays:
            return crop(dict(arrays))


def make_frames(folder: Path, count: int) -> None:
    """Smooth pictures with a little noise, and smooth flow."""
    rng = np.random.default_rng(0)

    def smooth(channels: int) -> np.ndarray:
        coarse = (Image.fromarray(rng.random((8, 14), np.float32)) for _ in range(channels))
        return np.dstack([plane.resize((448, 256), Image.Resampling.BICUBIC) for plane in coarse])

    folder.mkdir()
    for number in range(count):
        frames = (200 * smooth(9) + rng.normal(25, 2, (256, 448, 9))).clip(0, 255).astype(np.uint8)
        np.savez_compressed(folder / f"{number}.npz", frames=frames, flow=20 * smooth(4) - 10)


def measure_frames(frames: int, runs: int) -> tuple[list[list[str]], bool]:
    with tempfile.TemporaryDirectory() as folder:
        files, store = Path(folder, "npz"), Path(folder, "store")
        make_frames(files, frames)
        pack(files, store)
        order = list(range(frames)) * FRAME_PASSES
        options = {"batch_size": FRAME_BATCH_SIZE, "num_workers": WORKERS, "sampler": order}
        loaders = {
            "DataLoader, npz files": DataLoader(NpzFrames(files), **options),
            "ZmqLoader, store": ZmqLoader(StoreDataset(store, transform=crop), **options),
        }
        rates: dict[str, list[float]] = {name: [] for name in loaders}
        for _ in range(runs):
            for name, loader in loaders.items():
                started = time.perf_counter()
                count = 0
                for batch in loader:
                    touch(list(batch.values()))
                    count += len(batch["frames"])
                rates[name].append(count / (time.perf_counter() - started))
        sizes = [
            sum(path.stat().st_size for path in place.iterdir()) / 1e6 for place in (files, store)
        ]
    medians = list(map(statistics.median, rates.values()))
    rows = [
        [name, median_and_range(rates[name]), f"{median / medians[0]:.2f}", figure(size)]
        for name, median, size in zip(rates, medians, sizes, strict=True)
    ]
    return rows, medians[1] >= LEAST_GAIN * medians[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="multiples of 1,000")
    parser.add_argument("--frames", type=int, default=96)
    parser.add_argument("--runs", type=int, default=5, help="over the frames")
    options = parser.parse_args()
    frame_rows, frames_met = measure_frames(options.frames, options.runs)
    growth_rows, growth_met = measure_growth(options.sizes)

    first = f"{options.sizes[0]:,}"
    print_heading("Packing")
    caption = f"""
        This benchmark times `zmqloader pack` with {WORKERS} workers, once for each row, on samples
        of under 1 KB. The time includes starting the command. The heap is the peak of anonymous
        memory in the command's main process, which leaves out mapped files.

        The last two columns show the cost of opening the store and reading its last record: the
        median time of {OPENINGS} openings, and the peak of Python's allocations. Opening reads the
        names of the classes, and the JPEG files have one class for every 1,000 samples.
    """
    header = ["source", "samples", "µs per sample", f"÷ at {first}", "heap, MB"]
    print_table(caption, [*header, "open, ms", "open, KB"], growth_rows)
    caption = f"""
        The benchmark also loads {options.frames} video frames, from compressed npz files and from a
        store that was packed from them. A frame is 256 by 448 pixels, with 9 uint8 and 4 float32
        channels, and is cropped to {CROP} by {CROP}. The frames are made up: they are smooth, with
        a little noise. A store is not compressed, so it is larger by as much as the npz files had
        shrunk. Each loader has {WORKERS} workers, batches of {FRAME_BATCH_SIZE} and a warm page
        cache. It has {options.runs} alternating runs, and a run reads every frame {FRAME_PASSES}
        times.
    """
    header = ["loader", "samples per second", "÷ DataLoader", "on disk, MB"]
    print_table(caption, header, frame_rows)
    growth = f"""
        Packing must take at most {MOST_SLOWDOWN:g} times as long for each sample as it does at
        {first} samples, with a heap of at most {MOST_HEAP_MB} MB.
    """
    gain = f"The store must deliver frames at least {LEAST_GAIN} times as fast as the npz files."
    return print_targets({growth: growth_met, gain: frames_met})


if __name__ == "__main__":
    sys.exit(main())
