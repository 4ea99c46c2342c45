"""Batches per second delivered to a GPU that does a step of work on each. Needs CUDA."""

import argparse
import statistics
import sys
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from common import CASES, WORKERS
from section import median_and_range, print_heading, print_table, print_text
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

LOADERS = {
    "DataLoader, pin_memory": partial(DataLoader, pin_memory=True),
    "ZmqLoader, pin_memory": partial(ZmqLoader, pin_memory=True),
    "ZmqLoader, device": partial(ZmqLoader, device="cuda"),
}
WARM_UP_BATCHES = 10


def batches_per_second(loader: Iterable[Any], seconds: float, matrix_size: int) -> float:
    weights = torch.randn(matrix_size, matrix_size, device="cuda")
    batches = iter(loader)

    def step() -> None:
        samples, _ = next(batches)
        loss = samples.to("cuda", non_blocking=True).sum() + (weights @ weights).sum()
        loss.item()  # as a loop that logs its loss does

    for _ in range(WARM_UP_BATCHES):
        step()
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        step()
        count += 1
    return count / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="length of one run")
    parser.add_argument("--matrix", type=int, default=4096, help="side of the step's matmul")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and torch sees no CUDA device.")

    rows = []
    for name, case in CASES.items():
        rates: dict[str, list[float]] = {label: [] for label in LOADERS}
        for _ in range(options.runs):
            for label, make_loader in LOADERS.items():
                loader = make_loader(case.dataset(), case.batch_size, num_workers=WORKERS)
                rates[label].append(batches_per_second(loader, options.seconds, options.matrix))
        theirs, *ours = map(statistics.median, rates.values())
        ratios = [f"{rate / theirs:.2f}" for rate in ours]
        rows.append([name, *map(median_and_range, rates.values()), *ratios])
    print_heading("Delivering batches to the GPU")
    print_text(f"""
        The GPU is an {torch.cuda.get_device_name()}, with CUDA {torch.version.cuda}.

        The dataset returns one ready-made tensor, so this measures only the way from the workers to
        the GPU. For each batch the loop sums the batch on the GPU, multiplies two float32 matrices
        of side {options.matrix:,}, and reads the result back, as a loop that logs its loss does.
        Each loader has {WORKERS} workers. The loaders alternate for {options.runs} runs of
        {options.seconds:g} s each.
    """)
    header = ["batch", *LOADERS, "pin_memory ÷ DataLoader", "device ÷ DataLoader"]
    print_table("The table shows batches per second.", header, rows)


if __name__ == "__main__":
    main()
