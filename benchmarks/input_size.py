"""Packing's peak memory when a parquet, HDF5 or zip input grows tenfold. It needs Linux."""

import argparse
import io
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
from packing import pack
from PIL import Image
from section import figure, print_heading, print_table, print_targets, progress

SIDE, ROWS_IN_A_GROUP, MOST_GROWTH = 256, 100, 1.25


def pictures(count: int) -> Iterator[np.ndarray]:
    noise = np.random.default_rng(0).integers(0, 256, (SIDE + count, SIDE, 3), np.uint8)
    return (noise[start : start + SIDE] for start in range(count))


def jpegs(count: int) -> Iterator[bytes]:
    for pixels in pictures(count):
        Image.fromarray(pixels).save(output := io.BytesIO(), "JPEG", quality=90)
        yield output.getvalue()


def write_parquet(path: Path, count: int) -> None:
    rows = [{"image": {"bytes": data, "path": "a.jpg"}, "label": 0} for data in jpegs(count)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, ROWS_IN_A_GROUP)


def write_hdf5(path: Path, count: int) -> None:
    with h5py.File(path, "w") as file:
        rows = file.create_dataset("x", (count, SIDE // 2, SIDE // 2, 3), "u1", chunks=True)
        rows[:] = [pixels[::2, ::2] for pixels in pictures(count)]
        file["y"] = np.arange(count)


def write_zip(path: Path, count: int) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for number, data in enumerate(jpegs(count)):
            archive.writestr(f"photos/class{number % 10}/{number}.jpg", data)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000, help="in the smaller input")
    counts = (smaller := parser.parse_args().samples), 10 * smaller
    rows, met = [], {}
    for name, write in ("a.parquet", write_parquet), ("a.h5", write_hdf5), ("a.zip", write_zip):
        sizes, heaps = [], []
        for count in counts:
            progress(f"{name}: {count:,}")
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, name), count)
                sizes.append(path.stat().st_size / 1e6)
                heaps.append(pack(path, Path(folder, "store"))[1])
        more = 1e6 * (heaps[1] - heaps[0]) / (counts[1] - counts[0])
        rows.append(
            [name[1:], *map(figure, [*sizes, *heaps]), f"{heaps[1] / heaps[0]:.2f}", f"{more:,.0f}"]
        )
        met[name[1:]] = heaps[1] <= MOST_GROWTH * heaps[0]

    print_heading("Large inputs")
    caption = f"""
        This benchmark packs one file of {counts[0]:,} images, and one of {counts[1]:,}, once each.
        The heap is the peak of anonymous memory in the command. The parquet file has
        {ROWS_IN_A_GROUP} rows in a group, as Hugging Face writes images. The list of a zip file's
        members is held in memory, so that part grows with their number, though not with their size.
    """
    header = ["input", "small, MB", "large, MB", "heap for small, MB", "heap for large, MB"]
    print_table(caption, [*header, "large ÷ small", "bytes for each more sample"], rows)
    return print_targets({f"The heap must grow at most {MOST_GROWTH} times.": met})


if __name__ == "__main__":
    sys.exit(main())
