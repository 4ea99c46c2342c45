"""What three examples share: made-up pictures, a store, a pool on this machine, and a few steps."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image

COMMAND = [sys.executable, "-m", "zmqloader"]


def scene(width: int, height: int, seed: int) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 12, width // 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


@contextmanager
def store_and_pool(write_files: Callable[[Path], None]) -> Iterator[tuple[Path, str]]:
    """Pack the folder that the command line names, or else made-up files, and start a pool.

    Any further arguments go to `zmqloader pack`. Yield the store's path and the pool's address.
    """
    with tempfile.TemporaryDirectory() as folder:
        files, store = Path(folder, "files"), Path(folder, "train.lmdb")
        if not sys.argv[1:]:
            write_files(files)
        subprocess.run([*COMMAND, "pack", *(sys.argv[1:] or [files]), store], check=True)
        serve = [*COMMAND, "serve", "--bind=127.0.0.1:0", "--workers=2"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as pool:
            try:
                yield store, re.findall(r"tcp://\S+", pool.stdout.readline())[0]
            finally:
                pool.terminate()


def train(model: torch.nn.Module, loader: Iterable, loss_of: Callable, epochs: int = 4) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for epoch in range(epochs):
        losses = []
        for batch in loader:
            optimizer.zero_grad()
            (loss := loss_of(*batch)).backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.4f} in {len(losses)} steps")
    print(loader.stats())
