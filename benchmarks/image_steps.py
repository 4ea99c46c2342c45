"""Where the time of one RandomResizedCrop goes, from timers around its steps."""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from contenders.harness import SIDE
from photos import PACKING, describe_photos, pack_photos, photo_folder
from section import figure, print_heading, print_table, print_targets, print_text

from zmqloader import StoreDataset, vision
from zmqloader.vision import _jpeg
from zmqloader.vision._resize import Filter

MOST_FILES = 500
STORES = {"tiled": "tiled", "quality 90": "small"}
# None of these functions calls another of them, so no time is counted twice.
STEPS = {
    "Decoding, in libjpeg-turbo": [(_jpeg, "_decode")],
    "Resizing, with the copies that the resizer needs": [(Filter, "resize")],
    "Finding and joining tiles": [(_jpeg.Jpeg, "tile_ends"), (_jpeg.Jpeg, "_join_tiles")],
}
REST = "The rest: the header, choosing the crop, flipping and the timers"


def measure(files: list[bytes], passes: int) -> dict[str, float]:
    """Return the mean seconds that one crop spends in each step."""
    crop, spent = vision.RandomResizedCrop(SIDE, hflip=0.5), Counter()

    def timed(step: str, function: Callable) -> Callable:
        def wrapper(*arguments, **keywords):
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            spent[step] += time.perf_counter() - start
            return result

        return wrapper

    random.seed(0)
    for data in files:
        crop(data)
    with ExitStack() as patches:
        for step, functions in STEPS.items():
            for owner, name in functions:
                patches.enter_context(patch.object(owner, name, timed(step, getattr(owner, name))))
        start = time.perf_counter()
        for data in files * passes:
            crop(data)
        spent[REST] = time.perf_counter() - start - spent.total()
    assert set(STEPS) <= set(spent), "a crop no longer calls a function that is timed"
    return {step: seconds / len(files) / passes for step, seconds in spent.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=photo_folder, required=True, help="a folder of JPEG files")
    parser.add_argument("--passes", type=int, default=20)
    options, columns = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for kind in STORES.values():
            pack_photos(options.photos, Path(folder, kind), kind)
            dataset = StoreDataset(Path(folder, kind), decoders={"image": vision.Raw()})
            files = [dataset[index]["image"] for index in range(min(len(dataset), MOST_FILES))]
            columns.append(measure(files, options.passes))

    totals = [sum(column.values()) for column in columns]
    rows = [
        [step, *(f"{c[step] / total:.0%}" for c, total in zip(columns, totals, strict=True))]
        for step in (*STEPS, REST)
    ]
    rows.append(["The whole crop, µs", *(figure(1e6 * total) for total in totals)])
    print_heading("Where the time goes")
    print_text(f"""
        This benchmark puts timers around the steps of `RandomResizedCrop({SIDE}, hflip=0.5)`.
        {describe_photos(options.photos)} The tiled store is packed with
        `{" ".join(PACKING["tiled"])}`, and the quality 90 store with
        `{" ".join(PACKING["small"])}`.

        One process holds {len(files):,} files of a store in memory. It crops each file once to warm
        up, and then {options.passes} more times with the timers on. Reading the store, making a
        batch and sending it are not included.
    """)
    print_table("Each step's cell is its share of the time for one crop.", ["step", *STORES], rows)
    return print_targets({})


if __name__ == "__main__":
    sys.exit(main())
