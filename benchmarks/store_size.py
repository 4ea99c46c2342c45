"""The size on disk of small rows, beside plain LMDB, and the cost of a store of many parts."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lmdb
import numpy as np
from section import figure, print_heading, print_table, print_targets, progress

from zmqloader import StoreDataset, pack

ROW_BYTES = [100, 256, 1024, 2048, 4096]
VOCABULARY = 50_000
MOST_GROWTH, MOST_SECONDS, MOST_DESCRIPTORS = 1.1, 1, 64
ROWS_PER_PART, PART_ROW_BYTES, OPENINGS = 4, 256, 5


def zmqloader(*arguments: object, folder: Path | None = None) -> None:
    command = [sys.executable, "-m", "zmqloader", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def on_disk(folder: Path) -> int:
    return sum(512 * path.stat().st_blocks for path in folder.rglob("*"))


def make_rows(size: int, total: int, varying: bool, skewed: bool) -> list[np.ndarray]:
    """Rows of uint16 with a mean of `size` bytes. Unless they are skewed, nothing shrinks them."""
    rng, count, tokens = np.random.default_rng(0), total // size, size // 2
    spread = tokens // 2 * varying
    ends = rng.integers(tokens - spread, tokens + spread + 1, count).cumsum()
    values = VOCABULARY ** rng.random(ends[-1]) if skewed else rng.integers(0, 1 << 16, ends[-1])
    return np.split(values.astype(np.uint16), ends[:-1])


def store_size(rows: list[np.ndarray], varying: bool, compress: bool) -> int:
    with tempfile.TemporaryDirectory() as folder:
        store, file = Path(folder, "store"), Path(folder, "tokens.npy")
        if varying:
            pack(rows, store, compress=compress)
        else:
            np.save(file, np.stack(rows))
            zmqloader("pack", file, store, *["--compress"] * compress)
        dataset = StoreDataset(store, fields=["0" if varying else "tokens"])
        assert len(dataset) == len(rows)
        for index in range(0, len(rows), 97):
            assert np.array_equal(dataset[index][0], rows[index])
        return on_disk(store)


def lmdb_size(rows: list[np.ndarray]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        with lmdb.open(folder, 1 << 36, lock=False) as file, file.begin(write=True) as transaction:
            for index, row in enumerate(rows):
                transaction.put(index.to_bytes(8, "big"), row.tobytes(), append=True)
        return on_disk(Path(folder))


def measure_sizes(sizes: list[int], total: int) -> tuple[list[list[str]], dict[str, bool]]:
    table, met = [], {}
    for lengths, varying in ("fixed", False), ("varying", True):
        for size in sizes:
            progress(f"{lengths} lengths, {size} bytes")
            rows, skewed = (make_rows(size, total, varying, skew) for skew in (False, True))
            raw = sum(row.nbytes for row in rows)
            ours = [store_size(rows, varying, compress) / raw for compress in (False, True)]
            others = store_size(skewed, varying, True) / raw, lmdb_size(rows) / raw
            table.append([f"{size:,}", lengths, *(f"{ratio:.3f}" for ratio in (*ours, *others))])
            met[f"{lengths} lengths of {size:,} bytes"] = max(ours) <= MOST_GROWTH
    return table, met


def part_row(index: int) -> np.ndarray:
    return np.full(PART_ROW_BYTES // 4, index, np.int32)


def make_parts(folder: Path, parts: int) -> tuple[Path, float]:
    """Pack that many stores. Return their merge, and the seconds that merging took."""
    names = [f"{number // 100}/{number}" for number in range(parts)]
    for number, name in enumerate(names):
        first = number * ROWS_PER_PART
        pack(map(part_row, range(first, first + ROWS_PER_PART)), folder / name)
    started = time.perf_counter()
    zmqloader("merge", *names, "merged", folder=folder)
    return folder / "merged", time.perf_counter() - started


def descriptors() -> int:
    return len(os.listdir("/proc/self/fd")) - 1


def read_parts(store: Path) -> tuple[float, float, float, int]:
    """Return the seconds to open, those for each sample of two passes, and the most descriptors."""
    before, started = descriptors(), time.perf_counter()
    dataset = StoreDataset(store)
    dataset[-1]
    opening, most, passes = time.perf_counter() - started, 0, [0.0, 0.0]
    for number in range(2):
        for index in np.random.default_rng(number).permutation(len(dataset)).tolist():
            started = time.perf_counter()
            row = dataset[index]
            passes[number] += (time.perf_counter() - started) / len(dataset)
            assert np.array_equal(row, part_row(index))
            most = max(most, descriptors() - before)
    return opening, *passes, most


def measure_parts(parts: int) -> tuple[list[list[str]], float, int]:
    progress(f"{parts:,} parts")
    table = []
    with tempfile.TemporaryDirectory() as folder:
        store, merging = make_parts(Path(folder), parts)
        pack(map(part_row, range(parts * ROWS_PER_PART)), whole := Path(folder, "whole"))
        for count, path, merged in (1, whole, ""), (parts, store, figure(merging)):
            runs = [read_parts(path) for _ in range(OPENINGS)]
            openings, first, second, held = zip(*runs, strict=True)
            costs = [figure(1e6 * statistics.median(times)) for times in (first, second)]
            table.append(
                [f"{count:,}", merged, figure(1e3 * max(openings)), *costs, str(max(held))]
            )
    return table, max(openings), max(held)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=ROW_BYTES, help="sizes in bytes")
    parser.add_argument("--megabytes", type=int, default=10, help="of rows in each store")
    parser.add_argument("--parts", type=int, default=10_000)
    options = parser.parse_args()
    size_rows, sizes_met = measure_sizes(options.rows, options.megabytes * 10**6)
    part_rows, opening, held = measure_parts(options.parts)

    print_heading("Small rows and many parts")
    caption = f"""
        The table divides the space that a store takes on disk by the size of its rows, which are
        {options.megabytes} MB of uint16. Rows of a fixed length are packed from an npy file by
        `zmqloader pack`. Rows of varying lengths have from half to one and a half times the given
        size, and are packed from Python. The values are random, so compression cannot shrink them.
        Only the skewed values can be compressed: they are made-up ids of {VOCABULARY:,} tokens,
        whose frequencies follow Zipf's law. Plain LMDB has one row's bytes under each 8-byte key,
        with no type, shape or checksum.
    """
    header = ["bytes per row", "lengths", "store ÷ raw", "compressed ÷ raw"]
    print_table(caption, [*header, "skewed, compressed ÷ raw", "plain LMDB ÷ raw"], size_rows)
    caption = f"""
        The same {options.parts * ROWS_PER_PART:,} rows of {PART_ROW_BYTES} bytes are packed once as
        one store, and once as {options.parts:,} stores that `zmqloader merge` joins. A run opens
        the store and reads its last sample, and then reads all samples twice in a random order,
        with a warm page cache. The table has the slowest opening of {OPENINGS} runs, the median
        cost of a sample, and the most file descriptors that the store held after any sample.
    """
    header = ["parts", "merge, s", "open, ms", "first pass, µs", "second pass, µs", "descriptors"]
    print_table(caption, header, part_rows)
    many = f"The store of {options.parts:,} parts"
    return print_targets(
        {
            f"Random rows must take at most {MOST_GROWTH:g} times their size.": sizes_met,
            f"{many} must open in under {MOST_SECONDS} s.": opening < MOST_SECONDS,
            f"It must hold at most {MOST_DESCRIPTORS} descriptors.": held <= MOST_DESCRIPTORS,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
