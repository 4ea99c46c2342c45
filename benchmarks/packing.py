"""Packing's time and memory by size, the cost of opening, and npz frames against a store."""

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
from common import WORKERS, describe_machine, figure, median_and_range, print_table, touch
from PIL import Image
from torch.utils.data import DataLoader

from zmqloader import StoreDataset, ZmqLoader

SIZES = 100_000, 300_000, 1_000_000
MOST_SLOWDOWN, MOST_HEAP_MB, LEAST_GAIN = 1.5, 300, 3
FRAMES, CROP, RUNS = 96, 224, 5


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
    for _ in range(25):
        started = time.perf_counter()
        StoreDataset(store).source(-1)
        times.append(1000 * (time.perf_counter() - started))
    tracemalloc.start()
    StoreDataset(store).source(-1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return statistics.median(times), peak / 1000


def measure_growth() -> list[str]:
    rows, misses = [], []
    for name, make in ("npz rows", make_rows), ("CSV", make_table), ("JPEG files", make_images):
        costs = []
        for count in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                seconds, heap = pack(make(Path(folder), count), Path(folder, "store"))
                opening = open_store(Path(folder, "store"))
            costs.append(1e6 * seconds / count)
            growth = costs[-1] / costs[0]
            rows.append([name, f"{count:,}", *map(figure, (costs[-1], growth, heap, *opening))])
            misses += [f"{name} at {count:,}"] * (growth > MOST_SLOWDOWN or heap > MOST_HEAP_MB)
    header = [
        "source",
        "samples",
        "µs per sample",
        "÷ at 100,000",
        "heap, MB",
        "open, ms",
        "open, KB",
    ]
    print_table("Packing and opening", header, rows)
    return misses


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


def make_frames(folder: Path) -> None:
    """Smooth pictures with a little noise, and smooth flow."""
    rng = np.random.default_rng(0)

    def smooth(channels: int) -> np.ndarray:
        coarse = (Image.fromarray(rng.random((8, 14), np.float32)) for _ in range(channels))
        return np.dstack([plane.resize((448, 256), Image.Resampling.BICUBIC) for plane in coarse])

    folder.mkdir()
    for number in range(FRAMES):
        frames = (200 * smooth(9) + rng.normal(25, 2, (256, 448, 9))).clip(0, 255).astype(np.uint8)
        np.savez_compressed(folder / f"{number}.npz", frames=frames, flow=20 * smooth(4) - 10)


def measure_frames() -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        files, store = Path(folder, "npz"), Path(folder, "store")
        make_frames(files)
        pack(files, store)
        options = {"batch_size": 8, "num_workers": WORKERS, "sampler": list(range(FRAMES)) * 4}
        loaders = {
            "DataLoader, npz files": DataLoader(NpzFrames(files), **options),
            "ZmqLoader, store": ZmqLoader(StoreDataset(store, transform=crop), **options),
        }
        rates: dict[str, list[float]] = {name: [] for name in loaders}
        for _ in range(RUNS):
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
    print_table("Video frames", ["loader", "samples per second", "ratio", "on disk, MB"], rows)
    return ["video frames"] * (medians[1] < LEAST_GAIN * medians[0])


if __name__ == "__main__":
    print(describe_machine())
    misses = measure_frames() + measure_growth()
    sys.exit(f"Targets missed: {', '.join(misses)}" if misses else 0)
