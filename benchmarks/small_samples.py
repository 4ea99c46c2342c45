"""Small samples per second from a store, beside DataLoader on arrays in memory, and FFCV.

images.py says how the peers are installed.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from contenders import rig
from contenders.checks import check_small_images, check_tokens
from contenders.harness import PADDING, SMALL_SIDE, WORKERS
from contenders.rig import Contender, Result
from section import print_heading, print_table, print_targets, print_text

import zmqloader

TOKENS = 512  # of int32, in a row
IMAGES, ROWS = "zmqloader, images", "zmqloader, tokens"
WORK = {
    "cifar": {
        "DataLoader, images": Contender(
            "dataloader", "litdata", "all.npy", ("v2", "PIL"), IMAGES, 10
        ),
        IMAGES: Contender("zmqloader", None, "store"),
        "FFCV, images": Contender("ffcv", "ffcv", "beton", ("quasi-random", "random"), IMAGES, 1),
    },
    "tokens": {
        "DataLoader, tokens": Contender("dataloader", "litdata", "all.npy", rival=ROWS, target=2),
        ROWS: Contender("zmqloader", None, "store"),
        "DataLoader without workers, tokens": Contender(
            "dataloader", "litdata", "all.npy", ("no workers",), ROWS
        ),
    },
}


def measure(
    work: str, chosen: dict[str, Contender], scratch: Path, options: argparse.Namespace
) -> dict[str, Result]:
    rng = np.random.default_rng(0)
    if work == "cifar":
        source = rng.integers(0, 256, (options.samples, SMALL_SIDE, SMALL_SIDE, 3), np.uint8)
        samples = ({"image": image, "label": number} for number, image in enumerate(source))
        check, batch_size = check_small_images, options.image_batch
    else:
        source = rng.integers(0, 100_000, (options.samples, TOKENS), np.int32)
        source[:, 0] = np.arange(len(source))
        samples = ({"tokens": row} for row in source)
        check, batch_size = check_tokens, options.token_batch
    np.save(scratch / "all.npy", source)
    zmqloader.pack(samples, scratch / "store")
    for contender in chosen.values():
        if contender.source == "beton":
            rig.write_source(contender, scratch, work, scratch / "all.npy")
    check = partial(check, source)
    return rig.race(chosen, scratch, check, options, work=work, batch_size=batch_size)


def print_method(contenders: dict[str, Contender], options: argparse.Namespace) -> None:
    print_heading("Small samples")
    print_text(f"""
        Each loader reads shuffled epochs of {options.samples:,} made-up samples, with {WORKERS}
        persistent workers or threads. The time between two epochs counts. zmqloader reads a store
        and FFCV a raw file of its own format, both from a warm page cache. `DataLoader` has all
        samples in memory.

        The images have CIFAR's size, {SMALL_SIDE} by {SMALL_SIDE} pixels, and a label each. They
        are padded by {PADDING} pixels, cropped and flipped at random, and delivered as uint8 in
        batches of {options.image_batch}. `DataLoader` uses torchvision's transforms. A row of
        tokens has {TOKENS} int32 values, or 2 KB, and a batch has {options.token_batch} rows.
        `DataLoader` reads them from a `TensorDataset`.

        {rig.describe_runs(contenders.values(), options)}

        Each epoch is checked to be shuffled and to hold every sample once. The last batch of each
        run is compared with the source, byte for byte.
    """)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    rig.add_options(parser, runs=5, seconds=1)
    parser.add_argument("--samples", type=int, default=50_000, help="in an epoch")
    parser.add_argument("--image-batch", type=int, default=256, help="images in a batch")
    parser.add_argument("--token-batch", type=int, default=64, help="rows in a batch")
    options = parser.parse_args()
    contenders, results = {}, {}
    for work, candidates in WORK.items():
        if chosen := rig.choose(candidates, options.only):
            contenders |= chosen
            with tempfile.TemporaryDirectory() as scratch:
                results |= measure(work, chosen, Path(scratch), options)
    if not results:
        parser.error("no contender has such a name")

    print_method(contenders, options)
    rows, met = rig.compare(contenders, results)
    caption = f"""
        {rig.describe_trials(results)}

        The ratio divides zmqloader's rate on the same samples by the row's rate.
    """
    print_table(caption, ["loader", "samples per second", "zmqloader ÷ it", "target"], rows)
    return print_targets({"Each ratio must reach the target in its row.": met} if met else {})


if __name__ == "__main__":
    sys.exit(main())
