"""Loaders that feed random crops of photographs, for the benchmarks that vary the workers."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).with_name("contenders")))

from harness import SIDE, long_epoch, photographs
from photos import pack_photos, photo_folder, worker_counts
from run_dataloader import Files
from torch.utils.data import DataLoader

from zmqloader import StoreDataset, ZmqLoader, vision


def make_parser(description: str, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--photos", type=photo_folder, required=True, help="a folder of JPEG files")
    parser.add_argument("--workers", type=int, nargs="+", default=worker_counts())
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=seconds, help="least length of one run")
    parser.add_argument("--batch-size", type=int, default=256)
    return parser


class PhotoLoaders:
    """Makes loaders that apply RandomResizedCrop(224) and a flip to the same photographs."""

    def __init__(self, photos: Path, store: Path, batch_size: int) -> None:
        self._paths = long_epoch(photographs(photos))
        self._store = store
        self._batch_size = batch_size

    def dataloader(self, pil: bool, **arguments: Any) -> DataLoader:
        """PIL gives normalized float32 images. Otherwise they are uint8, from transforms.v2."""
        return DataLoader(Files(self._paths, classic=pil), self._batch_size, **arguments)

    def zmqloader(self, **arguments: Any) -> Iterator[Any]:
        crop = vision.RandomResizedCrop(SIDE, hflip=0.5)
        dataset = StoreDataset(self._store, decoders={"image": crop})
        order = long_epoch(range(len(dataset)))
        with ZmqLoader(dataset, self._batch_size, sampler=order, **arguments) as loader:
            yield from (batch["image"] for batch in loader)


@contextmanager
def photo_loaders(options: argparse.Namespace) -> Iterator[PhotoLoaders]:
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        pack_photos(options.photos, store, "tiled")
        yield PhotoLoaders(options.photos, store, options.batch_size)


def batches_per_second(
    loader: Iterable[Any],
    workers: int,
    seconds: float,
    step: Callable[[Any], object],
    finish: Callable[[], None] = lambda: None,
) -> float:
    """Time whole rounds of one batch from each worker, as workers tend to finish together.

    `finish` waits for the work that `step` has queued on a device.
    """
    batches = iter(loader)

    def one_round() -> None:
        for _ in range(workers):
            step(next(batches))

    for _ in range(2):
        one_round()
    finish()
    rounds, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        one_round()
        rounds += 1
    finish()
    return rounds * workers / (time.perf_counter() - started)
