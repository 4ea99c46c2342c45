"""What `serve --encrypt` costs, with a dataset that costs nothing to read."""

import argparse
import statistics
import sys
from functools import partial

from common import CASES, WORKERS, loopback_pool
from section import (
    median_and_range,
    print_heading,
    print_table,
    print_targets,
    print_text,
)
from transport import RATE, STEP_SECONDS, measure_stream

from zmqloader import ZmqLoader


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="length of one run")
    options, rows = parser.parse_args(), []
    with loopback_pool() as plain, loopback_pool("--encrypt") as encrypted:
        for name in "8KB", "10MB":
            case, rates = CASES[name], ([], [])
            for _ in range(options.runs):
                for pool, measured in zip((plain, encrypted), rates, strict=True):
                    make_loader = partial(ZmqLoader, case.dataset(), case.batch_size, **pool)
                    stream = measure_stream(make_loader, options.seconds, STEP_SECONDS[name])
                    measured.append(stream[RATE])
            ratio = statistics.median(rates[1]) / statistics.median(rates[0])
            rows.append([name, *map(median_and_range, rates), f"{ratio:.2f}"])
    print_heading("Encryption")
    print_text(f"""
        This benchmark compares a plain pool with one that runs with `zmqloader serve --encrypt`.
        Each has {WORKERS} workers, and the dataset returns one ready-made tensor. The trainer
        reaches the pools over loopback, so encrypting and decrypting share the same cores. Each
        pool has {options.runs} alternating runs of {options.seconds:g} s.
    """)
    header = ["batch", "plain", "encrypted", "encrypted ÷ plain"]
    print_table("Cells show batches per second.", header, rows)
    return print_targets({})


if __name__ == "__main__":
    sys.exit(main())
