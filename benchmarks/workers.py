"""What a worker costs in memory, against DataLoader's. Linux only."""

import numpy as np
import psutil
from common import WORKERS, describe_machine, print_table
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

RECORDS = 1_000_000


class Annotated:
    """Python objects, whose pages a forked worker copies as soon as it touches them."""

    def __init__(self, count: int) -> None:
        self.records = [{"path": f"{i:09}.jpg", "box": [i, i + 0.5]} for i in range(count)]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> float:
        return self.records[index]["box"][1]  # so small that batches in flight do not count


def megabytes_per_worker(
    loader_class: type, dataset: Annotated, method: str, samples: int
) -> float:
    """The memory that is the workers' own, with any helper's shared out among them."""
    sampler = np.random.default_rng(0).permutation(len(dataset))[:samples].tolist()
    loader = loader_class(
        dataset,
        250,
        sampler=sampler,
        num_workers=WORKERS,
        multiprocessing_context=method,
        persistent_workers=True,
    )
    for _ in loader:
        pass
    family = psutil.Process().children(recursive=True)
    ours = [process for process in family if "resource_tracker" not in str(process.cmdline())]
    return sum(process.memory_full_info().uss for process in ours) / WORKERS / 1e6


def main() -> None:
    print(f"{describe_machine()}. {WORKERS} workers.")
    large = Annotated(RECORDS)
    cases = {
        "forked, 1,000 records": (Annotated(1000), "fork", 1000),
        "forked, reading 0.1% of 1M records": (large, "fork", RECORDS // 1000),
        "forked, reading all of them": (large, "fork", RECORDS),
        "spawned, 1,000 records": (Annotated(1000), "spawn", 1000),
    }
    rows = []
    for name, case in cases.items():
        theirs, ours = (megabytes_per_worker(kind, *case) for kind in (DataLoader, ZmqLoader))
        rows.append([name, f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.2f}"])
    print_table(
        "Private memory per worker, MB", ["workers", "DataLoader", "ZmqLoader", "ratio"], rows
    )


if __name__ == "__main__":
    main()
