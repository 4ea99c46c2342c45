"""What a worker costs in memory, against DataLoader's. Linux only."""

import argparse
import sys

import numpy as np
import psutil
from common import WORKERS
from fresh_dataset import make_loader
from section import (
    print_heading,
    print_table,
    print_targets,
    print_text,
)
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

FRESH_WORKERS = 8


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
    sampler = np.random.default_rng(0).permutation(len(dataset))[:samples].tolist()
    loader = loader_class(
        dataset,
        250,
        sampler=sampler,
        num_workers=WORKERS,
        multiprocessing_context=method,
        persistent_workers=True,
    )
    return megabytes_after_an_epoch(loader)


def megabytes_after_an_epoch(loader: DataLoader) -> float:
    """The memory that is each worker's own, with the template's shared out among them."""
    for _ in loader:
        pass
    family = psutil.Process().children(recursive=True)
    ours = [process for process in family if "resource_tracker" not in str(process.cmdline())]
    return sum(process.memory_full_info().uss for process in ours) / loader.num_workers / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="in the large dataset")
    records = parser.parse_args().records
    large = Annotated(records)
    cases = {
        "forked, 1,000 records": (Annotated(1000), "fork", 1000),
        f"forked, reading 0.1% of {records:,} records": (large, "fork", records // 1000),
        "forked, reading all of them": (large, "fork", records),
        "spawned, 1,000 records": (Annotated(1000), "spawn", 1000),
    }
    rows = []
    for name, case in cases.items():
        theirs, ours = (megabytes_per_worker(kind, *case) for kind in (DataLoader, ZmqLoader))
        rows.append([name, f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.2f}"])
    fresh = {"num_workers": FRESH_WORKERS, "multiprocessing_context": "spawn"}
    theirs, ours = (
        megabytes_after_an_epoch(make_loader(kind, persistent_workers=True, **fresh))
        for kind in (DataLoader, ZmqLoader)
    )
    name = f"{FRESH_WORKERS} spawned, a subclass of `Dataset`"
    rows.append([name, f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.2f}"])
    print_heading("The workers' memory")
    print_text(f"""
        This benchmark reads one epoch with {WORKERS} persistent workers, and then measures their
        private memory (USS), once for each row. For `ZmqLoader`, the template's private memory is
        divided among the workers and added. The dataset is a list of dicts, so a forked worker
        copies each memory page of it that it touches. The dataset does not import torch.

        The last row has {FRESH_WORKERS} workers and another dataset, which returns numpy arrays. It
        derives from torch's `Dataset`, in a module that imports torch.
    """)
    header = ["workers", "DataLoader", "ZmqLoader", "ZmqLoader ÷ DataLoader"]
    print_table("Cells show MB for each worker.", header, rows)
    target = "In the last row, our workers must hold at most a fifth of the memory of DataLoader's."
    return print_targets({target: ours <= theirs / 5})


if __name__ == "__main__":
    sys.exit(main())
