"""What `serve --encrypt` costs, with a dataset that costs nothing to read."""

import statistics
from functools import partial

from common import CASES, describe_machine, loopback_pool, median_and_range, print_table
from transport import RATE, STEP_SECONDS, measure_stream

from zmqloader import ZmqLoader

RUNS, SECONDS = 5, 1.0


def main() -> None:
    print(describe_machine())
    rows = []
    with loopback_pool() as plain, loopback_pool("--encrypt") as encrypted:
        for name in "8KB", "10MB":
            case, rates = CASES[name], ([], [])
            for _ in range(RUNS):
                for pool, measured in zip((plain, encrypted), rates, strict=True):
                    make_loader = partial(ZmqLoader, case.dataset(), case.batch_size, **pool)
                    measured.append(measure_stream(make_loader, SECONDS, STEP_SECONDS[name])[RATE])
            ratio = statistics.median(rates[1]) / statistics.median(rates[0])
            rows.append([name, *map(median_and_range, rates), f"{ratio:.2f}"])
    print_table(RATE, ["batch", "plain", "encrypted", "ratio"], rows)


if __name__ == "__main__":
    main()
