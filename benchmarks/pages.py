"""The pages that report.py writes, and the benchmarks on each."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Command(NamedTuple):
    """In arguments, {photos} is the --photos folder. Files put in {files} go beside the page."""

    script: str  # in benchmarks/
    arguments: str = ""
    quick: str = ""  # more arguments, for a rehearsal
    frameworks: bool = False  # whether it needs the environment that has torchvision and timm


class Page(NamedTuple):
    title: str
    intro: str
    output: Path
    commands: list[Command]
    made_by: str  # the command that the page tells its readers to run


PERFORMANCE = Page(
    title="Performance",
    intro="""
        No benchmark on this page uses a GPU. [Another page](performance-gpu.md) has those that do.

        The *trainer* is the process that runs the training loop. A *worker* is a process that makes
        batches, as in `DataLoader`. Workers are forked from a process called the *template*. Local
        workers are those that the trainer starts with `num_workers`, and a *pool* is a group of
        workers that `zmqloader serve` runs. The *window* is the number of batches that the trainer
        asks for ahead of the loop. A *store* is a dataset that `zmqloader pack` has written.
    """,
    output=ROOT / "docs/performance.md",
    commands=[
        Command(
            "images.py",
            "--photos {photos} --chart {files}/images.svg",
            quick="--runs 1 --seconds 0.3 --first-setting",
        ),
        Command("small_samples.py", quick="--runs 1 --seconds 0.2 --samples 2000 --first-setting"),
        Command("image_steps.py", "--photos {photos}", quick="--passes 2"),
        Command("image_quality.py", "--photos {photos}", frameworks=True),
        Command("image_libraries.py", "--photos {photos}"),
        Command(
            "media.py", "--photos {photos}", quick="--files 1 --runs 1 --share 0", frameworks=True
        ),
        Command("seeding.py", "--photos {photos}", quick="--turns 2"),
        Command("shuffle.py", quick="--runs 1 --share 0.01"),
        Command("transport.py", quick="--sizes 8KB 10MB --runs 1 --seconds 0.2"),
        Command("threads.py", quick="--runs 1 --seconds 0.3"),
        Command("epochs.py", quick="--turns 1"),
        Command("auto_workers.py", quick="--seconds 0.2 --runs 1 --counts 2"),
        Command("memory.py", quick="--sizes 0.4MB --batches 20 --stall 0.2"),
        Command("workers.py", quick="--records 10000"),
        Command("big_dataset.py", quick="--kinds array --megabytes 20 --ranks 2 --runs 1"),
        Command("encryption.py", quick="--runs 1 --seconds 0.2"),
        Command("recovery.py", quick="--runs 1 --batches 30"),
        Command("soak.py", quick="--batches 2000"),
        Command("scale.py", quick="--seconds 1"),
        Command("packing.py", quick="--sizes 1000 2000 --frames 8 --runs 1"),
        Command("input_size.py", quick="--samples 20"),
        Command("store_size.py", quick="--rows 100 2048 --megabytes 1 --parts 100"),
        Command(
            "streaming.py",
            "--photos {photos}",
            quick="--runs 1 --jpeg 256 --tokens 8192",
            frameworks=True,
        ),
    ],
    made_by="make bench PHOTOS=folder",
)

GPU = Page(
    title="Performance with a GPU and many cores",
    intro="""
        [Performance](performance.md) has the benchmarks that need neither.

        This page is made within a budget of time. Where that is short, a benchmark makes fewer
        runs, and its column "runs" says how many each loader had. No run is shortened.
    """,
    output=ROOT / "docs/performance-gpu.md",
    # The most important come first, as gpu_report.py gives the others the time that is left.
    commands=[
        Command("gpu_tests.py", quick="--stand-in"),
        Command("gpu_bytes.py", quick="--device cpu --batches 2 --matrix 16 --delay 0.0001"),
        Command(
            "gpu_training.py",
            "--photos {photos}",
            quick="--device cpu --runs 1 --seconds 0.01 --batch-size 2 --workers 2 --side 32",
        ),
        Command(
            "gpu.py",
            "--seconds 1",
            quick="--device cpu --runs 1 --seconds 0.01 --matrix 16 --sizes 8KB 0.4MB",
        ),
        Command(
            "scaling.py",
            "--photos {photos}",
            quick="--runs 1 --seconds 0.01 --batch-size 2 --workers 1",
        ),
    ],
    made_by="make gpu-report",
)

PAGES = {"performance": PERFORMANCE, "gpu": GPU}
