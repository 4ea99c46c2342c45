"""Images per second through RandomResizedCrop(224) and a flip, beside five other loaders.

Each peer is installed from PyPI into its own environment under .venv-peers, on first use. On Debian
they need: libjpeg-turbo-progs libturbojpeg0-dev libopencv-dev pkg-config libavdevice59 iproute2.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from contenders.harness import BATCH_SIZE, SIDE, WARM_UP_BATCHES, WORKERS
from photos import PACKING, describe_photos, pack_photos, photo_folder
from section import (
    listed,
    median_and_range,
    print_heading,
    print_table,
    print_targets,
    print_text,
    progress,
)

HERE = Path(__file__).parent
LONGEST_RUN_SECONDS = 300
# Each inner list is one call of pip. FFCV's build imports what the first one installs.
ENVIRONMENTS = {
    "torchvision": [["torch==2.14.1", "torchvision==0.29.1"]],
    "dali": [["nvidia-dali-cuda120==2.4.0", "numpy"]],
    "spdl": [["spdl==0.8.0", "numpy"]],
    "ffcv": [["torch==2.13.0", "numba", "pillow", "setuptools", "wheel"], ["ffcv==1.0.2"]],
    "ray": [["ray[data]==2.61.0", "pillow"]],
}


class Contender(NamedTuple):
    script: str
    environment: str | None  # None is this one
    source: str
    arguments: tuple[str, ...] = ()
    rival: str | None = None
    target: float | None = None  # the rival's rate, as a multiple of this one's


TILED, UNTILED, SMALL = "zmqloader, tiled", "zmqloader, not tiled", "zmqloader, quality 90"
CONTENDERS = {
    "DataLoader, PIL, float32": Contender("dataloader", "torchvision", "files", ("pil",), TILED, 3),
    "DataLoader, v2, uint8": Contender("dataloader", "torchvision", "files", ("v2",), TILED, 1.6),
    TILED: Contender("zmqloader", None, "tiled"),
    "bare processes, tiled": Contender("bare", None, "tiled", (), TILED, 0.9),
    "DALI on the CPU": Contender("dali", "dali", "files", (), TILED, 1.5),
    "SPDL": Contender("spdl", "spdl", "files", (), TILED, 1.5),
    UNTILED: Contender("zmqloader", None, "plain", (), TILED),
    "Ray Data": Contender("ray_data", "ray", "files", (), TILED),
    "FFCV, quality 90": Contender("ffcv", "ffcv", "beton", (), SMALL, 1.5),
    SMALL: Contender("zmqloader", None, "small"),
    "bare processes, quality 90": Contender("bare", None, "small", (), SMALL, 0.9),
}


class Run(NamedTuple):
    rate: float
    memory: float  # MB
    imports: float  # how much of that it had before making a loader


def command_of(contender: Contender) -> list[str]:
    python = Path(sys.executable)
    if contender.environment:
        folder = HERE.parent / ".venv-peers" / contender.environment
        python, done = folder / "bin/python", folder / ".installed"
        wanted = ENVIRONMENTS[contender.environment]
        if not done.exists() or done.read_text() != repr(wanted):
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            for requirements in wanted:
                install = [python, "-m", "pip", "install", "-q", *requirements]
                subprocess.run(install, check=True, stdout=sys.stderr)
            done.write_text(repr(wanted))
    command = [str(python), str(HERE / "contenders" / f"run_{contender.script}.py")]
    if contender.environment:  # loopback only, as Ray probes public addresses and listens on all
        namespaces = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
        return [*namespaces, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]
    return command


def prepare(contender: Contender, photos: Path, scratch: Path) -> Path:
    if contender.source == "files":
        return photos
    path = scratch / contender.source
    if path.exists():
        return path
    if contender.source == "beton":
        command = [*command_of(contender), "write", photos, path]
        subprocess.run(command, check=True, stdout=sys.stderr)
    else:
        path.with_suffix(".log").write_text(pack_photos(photos, path, contender.source))
    return path


def family(process: subprocess.Popen) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []


def end(members: list[psutil.Process]) -> None:
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def run_once(contender: Contender, source: Path, seconds: float, scratch: Path) -> Run:
    command = [*command_of(contender), str(source), str(seconds), *contender.arguments]
    variables = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(scratch)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output, memory = [], []
    with subprocess.Popen(command, env=variables, text=True, **pipes) as process:
        deadline = threading.Timer(LONGEST_RUN_SECONDS, lambda: end(family(process)))
        deadline.start()
        try:
            for line in process.stdout:
                output.append(line)
                if line.startswith("RESULT "):
                    memory.append(sum(map(megabytes, family(process))))
                    if len(memory) == 2:
                        return Run(float(line.split()[1]), memory[1], memory[0])
                    print(file=process.stdin, flush=True)
        finally:
            deadline.cancel()
            members = family(process)
            end(members)
            psutil.wait_procs(members[1:], timeout=5)
    sys.exit(f"{' '.join(command)} failed:\n{''.join(output[-40:])}")


def megabytes(process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        return process.memory_full_info().pss / 1e6
    return 0


def draw(rates: dict[str, list[float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "zmqloader"})
    shown = [name for name in rates if CONTENDERS[name].script != "bare"]
    groups = {
        "Original pixels": [name for name in shown if "quality" not in name],
        "Quality 90, longest side 500": [name for name in shown if "quality" in name],
    }
    heights = [len(names) for names in groups.values()]
    figure, panels = plt.subplots(
        2, sharex=True, figsize=(7.5, 4), height_ratios=heights, layout="constrained"
    )
    for panel, (title, names) in zip(panels, groups.items(), strict=True):
        for name in sorted(names, key=lambda name: statistics.median(rates[name])):
            low, middle, high = min(rates[name]), statistics.median(rates[name]), max(rates[name])
            colour = "#1f6feb" if name.startswith("zmqloader") else "#afb8c1"
            label = name.removesuffix(", quality 90")
            panel.barh(label, middle, xerr=[[middle - low], [high - middle]], color=colour)
            panel.annotate(f"  {middle:,.0f}", (high, label), va="center")
        panel.set_title(title, loc="left", fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[1].set_xlabel(f"Images per second with {WORKERS} workers: median and range")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def print_method(options: argparse.Namespace, tiling: str | None) -> None:
    pins = [pin for calls in ENVIRONMENTS.values() for pin in calls[-1] if "==" in pin]
    peers = listed(f"`{pin}`" for pin in pins)
    tiled = f'Packing the tiled store reported: "{tiling}."' if tiling else ""
    print_heading("Images")
    print_text(f"""
        Each loader reads JPEG files through `RandomResizedCrop({SIDE})` and a random flip, in
        batches of {BATCH_SIZE}, with {WORKERS} workers or threads.
        {describe_photos(options.photos)} The page cache is warm, and no loader reuses a decoded
        image. Each loader has {options.runs} alternating runs. A run starts a new process, takes
        {WARM_UP_BATCHES} batches to warm up, and then counts images for {options.seconds:g} s.

        zmqloader reads a store. The tiled store is packed with `{" ".join(PACKING["tiled"])}`,
        which changes no pixel and lets a worker decode only the part of a file that a crop needs.
        {tiled} The store that is not tiled holds the original files. The quality 90 store uses
        `{" ".join(PACKING["small"])}`, and FFCV reads a file of its own format with the same
        quality and longest side. The other loaders read the original files.

        The other loaders come from the packages {peers}. Each of these loaders runs in its own
        environment, in a network namespace that has only loopback, and does its own resizing.
        `benchmarks/contenders/` shows how each is set up. Only the row with PIL also normalizes the
        images, which zmqloader leaves to the device.

        The bare processes show how fast zmqloader could be if loading cost nothing but the crop.
        They run zmqloader's decoder on files that are already in memory, and they neither make nor
        send batches. They allocate an array for each image, which zmqloader's workers do not, and
        runs are noisy, so the ratio in their rows can exceed 1.
    """)
    if options.chart:
        print(f"\n![Images per second, as in the table below]({options.chart.name})")


def print_results(runs: dict[str, list[Run]], rates: dict[str, list[float]]) -> int:
    rows, met = [], {}
    for name in runs:
        contender, ratio = CONTENDERS[name], ""
        if contender.rival in rates:
            times = statistics.median(rates[contender.rival]) / statistics.median(rates[name])
            ratio = f"{times:.2f}"
            if contender.target:
                met[f'"{name}"'] = times >= contender.target
        memory = statistics.median(run.memory for run in runs[name])
        growth = statistics.median(run.memory - run.imports for run in runs[name])
        target = f"{contender.target:g}" if contender.target else ""
        rows.append(
            [name, median_and_range(rates[name]), ratio, target, f"{memory:,.0f}", f"{growth:,.0f}"]
        )
    caption = """
        The ratio divides zmqloader's rate by the row's rate. It uses the quality 90 store for the
        rows at quality 90, and the tiled store for the others. Memory is the proportional set size
        (PSS) of all of a loader's processes at the end of a run. The environments import different
        libraries and builds of torch, so compare the last column, which leaves out the memory that
        was in use before the loader was made.
    """
    header = ["loader", "images per second", "zmqloader ÷ it", "target", "MB", "MB beyond imports"]
    print_table(caption, header, rows)
    return print_targets({"Each ratio must reach the target in its row.": met} if met else {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=photo_folder, required=True, help="a folder of JPEG files")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the result in")
    options = parser.parse_args()
    chosen = {n: c for n, c in CONTENDERS.items() if any(part in n for part in options.only)}
    runs: dict[str, list[Run]] = {name: [] for name in chosen}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        sources = {name: prepare(c, options.photos, scratch) for name, c in chosen.items()}
        log = scratch / "tiled.log"
        tiling = re.search("^Tiled .*", log.read_text(), re.MULTILINE)[0] if log.exists() else None
        for contender in chosen.values():
            command_of(contender)
        for _ in range(options.runs):
            for name, contender in chosen.items():
                runs[name].append(run_once(contender, sources[name], options.seconds, scratch))
                progress(f"{name}: {runs[name][-1].rate:.0f}")

    rates = {name: [run.rate for run in done] for name, done in runs.items()}
    if options.chart:
        draw(rates, options.chart)
    print_method(options, tiling)
    return print_results(runs, rates)


if __name__ == "__main__":
    sys.exit(main())
