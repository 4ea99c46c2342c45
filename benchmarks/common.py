"""What the benchmarks share: a dataset that costs nothing to read, and a pool on loopback."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

WORKERS = 2
PAGE = 4096


class Case(NamedTuple):
    batch_size: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def dataset(self) -> "FreeDataset":
        return FreeDataset(torch.ones(self.shape, dtype=self.dtype))

    @property
    def batch_bytes(self) -> int:
        return self.batch_size * self.dataset().sample.nbytes


CASES = {
    "8KB": Case(32, (64,), torch.float32),
    "0.4MB": Case(128, (3, 32, 32), torch.uint8),
    "10MB": Case(64, (3, 224, 224), torch.uint8),
    "38MB": Case(64, (3, 224, 224), torch.float32),
    "157MB": Case(32, (3, 640, 640), torch.float32),
}


class FreeDataset:
    def __init__(self, sample: torch.Tensor) -> None:
        self.sample = sample

    def __len__(self) -> int:
        return 10**9

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.sample, index


def touch(batch: Sequence[torch.Tensor]) -> None:
    """Read a byte of every page, as memory that is only mapped has not been paid for yet."""
    for tensor in batch:
        tensor.numpy().reshape(-1).view("u1")[::PAGE].sum()


@contextmanager
def loopback_pool(*options: str) -> Iterator[dict[str, Any]]:
    """Run `zmqloader serve`, and yield the ZmqLoader arguments that use it."""
    command = [sys.executable, "-m", "zmqloader"]
    with tempfile.TemporaryDirectory() as folder:
        key_file = os.path.join(folder, "key")
        subprocess.run([*command, "keygen", key_file], check=True, stdout=subprocess.DEVNULL)
        with subprocess.Popen(
            [
                *command,
                "serve",
                "--bind=127.0.0.1:0",
                f"--workers={WORKERS}",
                "--key-file",
                key_file,
                *options,
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as server:
            try:
                address = re.findall(r"tcp://\S+", server.stdout.readline())
                yield {"pools": address, "key_file": key_file}
            finally:
                server.terminate()
