"""The first epoch from an S3 server with an empty cache, beside LitData and Mosaic Streaming.

`make bench` installs the server, and an environment for each peer. Run this with the Python of
.venv-integration, which has the same torch and torchvision as the peers. Tiling needs jpegtran.
"""

import argparse
import statistics
import sys
from collections.abc import Mapping
from typing import NamedTuple

from photos import describe_photos, photo_folder
from section import (
    figure,
    listed,
    median_and_range,
    print_heading,
    print_table,
    print_targets,
    print_text,
    progress,
)
from streamers.rig import Run, missing_programs, open_rig, version_of
from streamers.workload import BATCH_SIZE, BLOCK_BYTES, SHARD_BYTES, SIDE, TOKENS, WORKERS

LATENCY = 0.03
LEAST_GAIN, MOST_FETCHED = 1.3, 1.1
# About six of the peers' shards, so that their two workers get equal shares.
COUNTS = {"jpeg": 3456, "tokens": 196_608}
TITLES = {"jpeg": "JPEGs", "tokens": "token rows"}


class Loader(NamedTuple):
    library: str
    variant: str = ""
    stores: Mapping[str, str] = {"jpeg": "jpeg", "tokens": "tokens"}  # for each kind of data


# In the order in which they take turns.
LOADERS = {
    "zmqloader, tiled": Loader("zmqloader", "", {"jpeg": "tiled"}),
    "LitData, processes": Loader("litdata", "process"),
    "zmqloader": Loader("zmqloader"),
    "LitData, threads": Loader("litdata", "thread"),
    "zmqloader, torchvision's decoder": Loader("zmqloader", "torchvision", {"jpeg": "jpeg"}),
    "Mosaic Streaming": Loader("mosaic"),
}


def is_ours(name: str) -> bool:
    return LOADERS[name].library == "zmqloader"


def print_method(options: argparse.Namespace, libraries: set[str]) -> None:
    packages = {"litdata": "litdata", "mosaic": "mosaicml-streaming"}
    peers = [
        f"`{package}=={version_of(library, package)}`"
        for library, package in packages.items()
        if library in libraries
    ]
    torches = sorted({version_of(library, "torch") for library in libraries})
    print_heading("Streaming from S3", ".venv-integration/bin/python")
    print_text(f"""
        Each loader reads one shuffled epoch from the same SeaweedFS server, in batches of
        {BATCH_SIZE}, with {WORKERS} workers. A proxy adds {1000 * LATENCY:g} ms to each request,
        and does not limit the bandwidth. Each loader has {options.runs} alternating runs. A run
        starts a new process with an empty cache that has room for the whole store. The clock starts
        after the imports, when the dataset is made. A run fails unless every sample comes exactly
        once and every token row is intact.

        The peers are {listed(peers or ["left out"])}. Every loader uses torch {listed(torches)}.
        Each library writes its own store, without compression. The peers' shards have the advised
        {SHARD_BYTES >> 20} MiB. `benchmarks/streamers/` shows how each is set up. Both peers need
        one private setting for a server without TLS.

        zmqloader uses a block shuffle, with blocks of about {BLOCK_BYTES >> 20} MiB. Its open
        blocks hold as much as one shard for each worker. LitData shuffles its shards, and in each
        shard it shuffles windows of 256 samples and the samples in each window. It runs with each
        of its two kinds of workers, and reads tokens with its `TokensLoader`. Mosaic Streaming uses
        `py1s`, which shuffles the shards and the samples in each. Its default algorithm mixes more
        shards, and so waits longer for the first batch. The column "MiB mixed" shows how well each
        shuffles: it counts the different MiB of the store that a batch draws on, on average.

        The server and the proxy share the cores with the loader, so the last two columns show the
        CPU time of each side. The loader's includes all of its processes.
    """)


def describe(kind: str, options: argparse.Namespace, size: int) -> str:
    count = f"{getattr(options, kind):,}"
    if kind == "tokens":
        return f"""
            The stores of tokens have {count} rows of {TOKENS:,} random uint16, or
            {size / 1e6:,.0f} MB.
        """
    return f"""
        The stores of JPEGs have {count} samples, or {size / 1e6:,.0f} MB, and repeat the files of a
        folder. {describe_photos(options.photos)} Every loader delivers
        `RandomResizedCrop({SIDE})` as uint8. The peers decode and crop with torchvision. In the
        row with torchvision's decoder, zmqloader calls the same function, so only the loading
        differs. In its other rows it uses its own `vision`. The tiled store is packed with
        `--tile`, which changes no pixel and lets a worker decode only the part that a crop needs.
    """


def print_results(kind: str, caption: str, runs: dict[str, list[Run]]) -> list[dict[str, bool]]:
    """Print a table, and return each target's verdicts."""
    medians = {
        name: Run(*map(statistics.median, zip(*done, strict=True))) for name, done in runs.items()
    }
    peers = [run for name, run in medians.items() if not is_ours(name)]
    fastest = max(run.rate for run in peers or medians.values())
    soonest = min(run.first for run in peers or medians.values())
    rows, faster, sooner, leaner = [], {}, {}, {}
    for name in sorted(runs, key=is_ours, reverse=True):
        run = medians[name]
        rows.append(
            [
                name,
                median_and_range([run.rate for run in runs[name]]),
                f"{run.rate / fastest:.2f}",
                median_and_range([run.first for run in runs[name]]),
                f"{run.first / soonest:.2f}",
                f"{run.fetched:.3f}",
                *map(figure, (run.requests, run.spread, run.cpu, run.server_cpu)),
            ]
        )
        if is_ours(name):
            detail = name.partition(", ")[2]
            case = TITLES[kind] + f" ({detail})" * bool(detail)
            leaner[case] = max(run.fetched for run in runs[name]) <= MOST_FETCHED
            if peers:
                faster[case], sooner[case] = run.rate >= LEAST_GAIN * fastest, run.first < soonest
    best = "÷ best peer" if peers else "÷ best"
    header = ["loader", "samples per second", best, "first batch, s", best, "fetched ÷ store"]
    print_table(caption, [*header, "requests", "MiB mixed", "CPU, s", "server's CPU, s"], rows)
    return [faster, sooner, leaner]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=photo_folder, required=True, help="a folder of JPEG files")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of loaders' names")
    parser.add_argument("--kinds", nargs="+", choices=COUNTS, default=list(COUNTS))
    for kind, count in COUNTS.items():
        parser.add_argument(f"--{kind}", type=int, default=count, help=f"how many {TITLES[kind]}")
    options = parser.parse_args()
    options.loaders = {
        name: loader
        for name, loader in LOADERS.items()
        if any(part in name for part in options.only)
    }
    options.libraries = {loader.library for loader in options.loaders.values()}
    if not options.loaders:
        parser.error(f"the loaders are {listed(LOADERS)}")
    if missing := missing_programs(options.libraries):
        parser.error(f"this needs {listed(missing)}, which `make bench` installs")
    return options


def main() -> int:
    options = parse()
    counts = {kind: getattr(options, kind) for kind in options.kinds}
    runs: dict[str, dict[str, list[Run]]] = {kind: {} for kind in counts}
    with open_rig(LATENCY) as rig:
        for library in sorted(options.libraries):
            progress(f"Writing the stores of {library}")
            stores = {
                store: counts[kind]
                for loader in options.loaders.values()
                for kind, store in loader.stores.items()
                if loader.library == library and kind in counts
            }
            if stores:
                rig.upload(library, stores, options.photos)
        for seed in range(options.runs):
            for kind in counts:
                for name, loader in options.loaders.items():
                    if store := loader.stores.get(kind):
                        run = rig.run(loader.library, loader.variant, kind, store, seed)
                        runs[kind].setdefault(name, []).append(run)
                        progress(f"{kind}, {name}: {run.rate:,.0f} a second, first {run.first:.2f}")

    print_method(options, options.libraries)
    targets: dict[str, dict[str, bool]] = {
        f"zmqloader must be at least {LEAST_GAIN:g} times as fast as the fastest peer.": {},
        "Its first batch must come sooner than any peer's.": {},
        f"It must never fetch more than {MOST_FETCHED:g} times its store.": {},
    }
    for kind in filter(runs.get, counts):
        last = LOADERS[next(reversed(runs[kind]))]
        caption = describe(kind, options, rig.sizes[last.library, last.stores[kind]])
        verdicts = print_results(kind, caption, runs[kind])
        for cases, more in zip(targets.values(), verdicts, strict=True):
            cases.update(more)
    return print_targets({sentence: cases for sentence, cases in targets.items() if cases})


if __name__ == "__main__":
    sys.exit(main())
