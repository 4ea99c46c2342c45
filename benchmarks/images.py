"""Images per second through RandomResizedCrop(224) and a flip, beside seven other loaders.

Each peer is installed from PyPI into an environment named .venv-NAME, on first use. On Debian they
need: libjpeg-turbo-progs libturbojpeg0-dev libopencv-dev pkg-config libavdevice59 iproute2.
"""

import argparse
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from contenders import rig
from contenders.checks import PhotoCheck
from contenders.harness import BATCH_SIZE, SIDE, WORKERS, photographs
from contenders.rig import Contender, Result
from photos import PACKING, describe_photos, pack_photos, photo_folder
from section import print_heading, print_table, print_targets, print_text

TILED, UNTILED = "zmqloader, tiled", "zmqloader, not tiled"
SMALL, DECODED = "zmqloader, quality 90", "zmqloader, decoded"
SPDL = ("OpenCV by batch", "OpenCV by image", "FFmpeg by batch", "FFmpeg by image")
LITDATA = ("bytes in a thread", "Jpeg in a thread", "bytes in a process", "Jpeg in a process")
CONTENDERS = {
    "DataLoader, PIL, float32": Contender("dataloader", "litdata", "files", ("PIL",), TILED, 3),
    "DataLoader, v2, uint8": Contender("dataloader", "litdata", "files", ("v2",), TILED, 1.6),
    TILED: Contender("zmqloader", None, "tiled"),
    "bare processes, tiled": Contender("bare", None, "tiled", rival=TILED, target=0.9),
    "DALI on the CPU": Contender("dali", "dali", "files", rival=TILED, target=1.5),
    "SPDL": Contender("spdl", "spdl", "files", SPDL, TILED, 1.5),
    "Grain": Contender("grain", "grain", "records", ("threads", "processes"), TILED, 1.5),
    "LitData": Contender("litdata", "litdata", "litdata", LITDATA, TILED, 1.5),
    UNTILED: Contender("zmqloader", None, "plain", rival=TILED),
    "Ray Data": Contender("ray_data", "ray", "files", rival=TILED, target=1.5, pauses=False),
    "FFCV, quality 90": Contender("ffcv", "ffcv", "jpg.beton", rival=SMALL, target=1.5),
    SMALL: Contender("zmqloader", None, "small", rival=DECODED, target=2),
    "bare processes, quality 90": Contender("bare", None, "small", rival=SMALL, target=0.9),
    DECODED: Contender("zmqloader", None, "decoded"),
    "FFCV, raw": Contender("ffcv", "ffcv", "raw.beton", rival=DECODED, target=1.2),
}
# The chart's panels, and the sources in each.
GROUPS = {
    "Original pixels": ("files", "tiled", "plain", "records", "litdata"),
    "Quality 90, longest side 500": ("jpg.beton", "small"),
    "Decoded, longest side 500": ("raw.beton", "decoded"),
}


def write_sources(contenders: dict[str, Contender], photos: Path, scratch: Path) -> str | None:
    """Each photograph gets a class of its own. Return what packing said about tiling."""
    files, tiling = scratch / "files", None
    for label, path in enumerate(photographs(photos)):
        (files / f"{label:07}").mkdir(parents=True)
        shutil.copyfile(path, files / f"{label:07}/photo.jpg")
    for source, contender in {c.source: c for c in contenders.values()}.items():
        if source in PACKING:
            log = pack_photos(files, scratch / source, source, layout="class-folders")
            tiling = re.search("^Tiled .*", log, re.MULTILINE)[0] if source == "tiled" else tiling
        elif source != "files":
            rig.write_source(contender, scratch, "photos", files, format=Path(source).stem)
    return tiling


def draw(rates: dict[str, list[float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "zmqloader"})
    shown = [name for name in rates if CONTENDERS[name].script != "bare"]
    groups = {
        title: names
        for title, sources in GROUPS.items()
        if (names := [name for name in shown if CONTENDERS[name].source in sources])
    }
    heights = [len(names) for names in groups.values()]
    figure, panels = plt.subplots(
        len(groups),
        sharex=True,
        squeeze=False,
        figsize=(7.5, 5.5),
        height_ratios=heights,
        layout="constrained",
    )
    for panel, (title, names) in zip(panels.flat, groups.items(), strict=True):
        for name in sorted(names, key=lambda name: statistics.median(rates[name])):
            low, middle, high = min(rates[name]), statistics.median(rates[name]), max(rates[name])
            colour = "#1f6feb" if name.startswith("zmqloader") else "#afb8c1"
            label = name.removesuffix(", quality 90")
            panel.barh(label, middle, xerr=[[middle - low], [high - middle]], color=colour)
            panel.annotate(f"  {middle:,.0f}", (high, label), va="center")
        panel.set_title(title, loc="left", fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panel.set_xlabel(f"Images per second with {WORKERS} workers: median and range")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def print_method(
    contenders: dict[str, Contender], options: argparse.Namespace, tiling: str | None
) -> None:
    tiled = f'Packing the tiled store reported: "{tiling}."' if tiling else ""
    packing = {kind: " ".join(words) for kind, words in PACKING.items()}
    print_heading("Images")
    print_text(f"""
        Each loader delivers labelled images through `RandomResizedCrop({SIDE})` and a random flip,
        in batches of {BATCH_SIZE}, with {WORKERS} workers or threads.
        {describe_photos(options.photos)} The page cache is warm, and no loader keeps an image that
        it has decoded.

        zmqloader reads a store. The tiled store is packed with `{packing["tiled"]}`, which changes
        no pixel and lets a worker decode only the part of a file that a crop needs. {tiled} The
        store that is not tiled holds the original files. The quality 90 store uses
        `{packing["small"]}`, and the decoded store `{packing["decoded"]}`. FFCV reads files of its
        own format with the same longest side, which hold JPEGs of the same quality or raw pixels.
        LitData and Grain read the original JPEGs from their own formats, and the other loaders read
        the original files.

        {rig.describe_runs(contenders.values(), options)} Ray Data reads far ahead, so it starts
        anew for each run. It also delivers in bursts, so its runs are three times as long, and it
        skips every other one.

        Each loader does its own resizing. With OpenCV, Grain and SPDL resize without antialiasing,
        which is less work. Only the row with PIL also normalizes the images, which zmqloader leaves
        to the device. After each run, the colours of the last batch's crops are checked against
        the photographs that their labels name.

        The bare processes show how fast zmqloader could be if loading cost nothing but the crop.
        They run zmqloader's decoder on files that are already in memory, and they neither make nor
        send batches. They allocate an array for each image, which zmqloader's workers do not, and
        runs are noisy, so the ratio in their rows can exceed 1.
    """)
    if options.chart:
        print(f"\n![Images per second, as in the table below]({options.chart.name})")


def print_results(contenders: dict[str, Contender], results: dict[str, Result]) -> int:
    rows, met = rig.compare(contenders, results)
    for row, (name, contender) in zip(rows, contenders.items(), strict=True):
        row.insert(2, (contender.rival or "").removeprefix("zmqloader, "))
        row.append(f"{results[name].memory:,.0f}")
    caption = f"""
        {rig.describe_trials(results)}

        The ratio divides zmqloader's rate, on the store that the row names, by the row's rate.
        Memory is the proportional set size (PSS) of all of a loader's processes after its first
        run, less what was in use before the loader was made.
    """
    header = [
        "loader",
        "images per second",
        "store",
        "zmqloader ÷ it",
        "target",
        "MB beyond imports",
    ]
    print_table(caption, header, rows)
    return print_targets({"Each ratio must reach the target in its row.": met} if met else {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=photo_folder, required=True, help="a folder of JPEG files")
    rig.add_options(parser, runs=5, seconds=1.5)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the result in")
    options = parser.parse_args()
    if not (chosen := rig.choose(CONTENDERS, options.only)):
        parser.error("no contender has such a name")
    check = PhotoCheck(photographs(options.photos))
    with tempfile.TemporaryDirectory() as folder:
        tiling = write_sources(chosen, options.photos, Path(folder))
        results = rig.race(
            chosen, Path(folder), check, options, work="photos", batch_size=BATCH_SIZE
        )

    if options.chart:
        draw({name: result.rates for name, result in results.items()}, options.chart)
    print_method(chosen, options, tiling)
    return print_results(chosen, results)


if __name__ == "__main__":
    sys.exit(main())
