"""Compares num_workers="auto" with the best fixed number of workers, on three kinds of job."""

import argparse
import statistics
import sys
import time
import warnings
from typing import NamedTuple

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

from zmqloader import ZmqLoader
from zmqloader._base.cpus import usable_cpus

BATCH_SIZE = 8
TARGET = 0.9


class Job(NamedTuple):
    """The times of a sample and of the loop's step, in milliseconds."""

    computing: float  # for a sample
    waiting: float  # for a sample
    step: float


class Samples:
    """Gives a job's samples to a loader."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __len__(self) -> int:
        return 10**9

    def __getitem__(self, index: int) -> int:
        done = time.thread_time() + self.job.computing / 1000
        while time.thread_time() < done:
            pass
        if self.job.waiting:
            time.sleep(self.job.waiting / 1000)
        return index


JOBS = {
    "CPU-bound": Job(computing=4, waiting=0, step=2),
    "I/O-bound": Job(computing=0.1, waiting=10, step=5),
    "model-bound": Job(computing=1, waiting=0, step=20),
}


def run(job: Job, workers: int | str, seconds: float) -> tuple[float, int]:
    """Return the batches a second, from before the loader is made, and its last worker count."""
    started, batches = time.perf_counter(), 0
    with ZmqLoader(Samples(job), BATCH_SIZE, num_workers=workers) as loader:
        for _ in (iterator := iter(loader)):
            time.sleep(job.step / 1000)
            batches += 1
            if (elapsed := time.perf_counter() - started) > seconds:
                break
        loader.stats(reset=True)
        next(iterator)
        return batches / elapsed, round(loader.stats().sources["local"].workers)


def steady_rate(job: Job, workers: int, seconds: float) -> float:
    """Return the batches a second, once every worker has started."""
    with ZmqLoader(Samples(job), BATCH_SIZE, num_workers=workers) as loader:
        for number, _ in enumerate(loader, 1):
            time.sleep(job.step / 1000)
            if number == workers:
                started = time.perf_counter()
            # Workers that started together deliver together, so this counts whole rounds.
            elif number % workers == 0 and time.perf_counter() - started > seconds:
                break
        return (number - workers) / (time.perf_counter() - started)


def main() -> int:
    cpus = usable_cpus()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=7, help="for each run")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--counts", type=int, nargs="+", help="the fixed counts to try")
    options = parser.parse_args()
    counts = options.counts or sorted({1, 2, 4, 8, 16, 20, 32, cpus})
    warnings.filterwarnings("ignore", "This DataLoader will create")
    rows, met = [], {}
    for name, job in JOBS.items():
        progress(name)
        best = max(counts, key=lambda count: steady_rate(job, count, options.seconds / 7))
        pairs = [
            (run(job, best, options.seconds)[0], *run(job, "auto", options.seconds))
            for _ in range(options.runs)
        ]
        fixed, auto, chosen = zip(*pairs, strict=True)
        ratio = statistics.median(ours / theirs for theirs, ours, _ in pairs)
        met[name] = ratio >= TARGET
        rates = median_and_range(fixed), median_and_range(auto)
        rows.append([name, str(best), median_and_range(chosen), *rates, f"{ratio:.2f}"])
    print_heading("Choosing the number of workers")
    jobs = (
        f"in the {name} job {job.computing:g}, {job.waiting:g} and {job.step:g} ms"
        for name, job in JOBS.items()
    )
    print_text(f"""
        A sample computes for a time and then sleeps, which stands for I/O. After each batch of
        {BATCH_SIZE} the loop sleeps, which stands for a step on a GPU. Those three times are,
        {listed(jobs)}.

        A short run with each of {listed(counts)} workers finds the best fixed count, leaving out
        the workers' start. That count and `num_workers="auto"` then alternate, in {options.runs}
        runs of {figure(options.seconds)} s each. These are timed from before the loader is made,
        so they include the time that "auto" takes to find its count.
    """)
    header = ["job", "best fixed count", "count of auto at the end", "fixed", "auto"]
    print_table("Rates are in batches a second.", [*header, "auto ÷ fixed"], rows)
    return print_targets({'"auto" is within 10% of the best fixed count.': met})


if __name__ == "__main__":
    sys.exit(main())
