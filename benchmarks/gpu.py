"""Batches per second delivered to a GPU that does a step of work on each. Needs CUDA."""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from budget import describe_left_out, turns
from common import CASES, WORKERS
from devices import add_device_option, describe_device
from section import median_and_range, print_heading, print_table, print_text
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

WARM_UP_BATCHES = 10


def batches_per_second(loader: Iterable[Any], options: argparse.Namespace) -> float:
    weights = torch.randn(options.matrix, options.matrix, device=options.device)
    batches = iter(loader)

    def step() -> None:
        samples, _ = next(batches)
        loss = samples.to(options.device, non_blocking=True).sum() + (weights @ weights).sum()
        loss.item()  # as a loop that logs its loss does

    for _ in range(WARM_UP_BATCHES):
        step()
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < options.seconds:
        step()
        count += 1
    return count / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="length of one run")
    parser.add_argument("--matrix", type=int, default=4096, help="side of the step's matmul")
    parser.add_argument("--sizes", nargs="+", choices=CASES, default=list(CASES))
    add_device_option(parser)
    options = parser.parse_args()
    loaders = {
        "DataLoader, pin_memory": partial(DataLoader, pin_memory=True),
        "ZmqLoader, pin_memory": partial(ZmqLoader, pin_memory=True),
        "ZmqLoader, device": partial(ZmqLoader, device=options.device),
    }

    measured = defaultdict(lambda: [[] for _ in loaders])
    for name in turns(options.sizes, options.runs):
        case = CASES[name]
        for rates, make_loader in zip(measured[name], loaders.values(), strict=True):
            loader = make_loader(case.dataset(), case.batch_size, num_workers=WORKERS)
            rates.append(batches_per_second(loader, options))
    rows = []
    for name, rates in measured.items():
        theirs, *ours = map(statistics.median, rates)
        ratios = [f"{rate / theirs:.2f}" for rate in ours]
        rows.append([name, str(len(rates[0])), *map(median_and_range, rates), *ratios])
    print_heading("Delivering batches to the GPU")
    print_text(f"""
        {describe_device(options.device)}

        The dataset returns one ready-made tensor, so this measures only the way from the workers to
        the GPU. For each batch the loop sums the batch on the GPU, multiplies two float32 matrices
        of side {options.matrix:,}, and reads the result back, as a loop that logs its loss does.
        Each loader has {WORKERS} workers. The loaders alternate, in runs of {options.seconds:g} s
        each. {describe_left_out(options.sizes, measured)}
    """)
    header = ["batch", "runs", *loaders, "pin_memory ÷ DataLoader", "device ÷ DataLoader"]
    print_table("The table shows batches per second.", header, rows)


if __name__ == "__main__":
    main()
