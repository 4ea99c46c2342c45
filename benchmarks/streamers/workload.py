"""What every loader of benchmarks/streaming.py shares: the samples, the clock and the checks."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

SIDE = 224
BATCH_SIZE = 64
WORKERS = 2
TOKENS = 1024  # of uint16, in a row
SHARD_BYTES = 64 << 20  # both peers advise this
RUN_BYTES = 1 << 20
BLOCK_BYTES = 8 << 20  # zmqloader advises this for a block shuffle


class Jpegs:
    """A folder's files in turn, each with its number in the dataset as its label."""

    def __init__(self, folder, count):
        files = Path(folder).rglob("*")
        self.paths = sorted(file for file in files if file.suffix.lower() in (".jpg", ".jpeg"))
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return {"image": self.paths[number % len(self.paths)].read_bytes(), "label": number}

    def __iter__(self):
        return map(self.__getitem__, range(self.count))


def token_rows(count):
    """Yield random rows. Read as uint64, a row starts with its number and adds up to zero."""
    rng = np.random.default_rng(0)
    for start in range(0, count, 4096):
        words = rng.integers(0, 2**64, (min(4096, count - start), TOKENS // 4), np.uint64)
        words[:, 0] = np.arange(start, start + len(words))
        words[:, -1] = -words[:, :-1].sum(axis=1)
        yield from words.view(np.uint16)


def torchvision_crop():
    """Return the function from a JPEG's bytes to a crop, which is the same for all loaders."""
    from torchvision.io import decode_jpeg
    from torchvision.transforms import v2

    crop = v2.RandomResizedCrop(SIDE, antialias=True)
    return lambda data: crop(decode_jpeg(torch.frombuffer(data, dtype=torch.uint8), mode="RGB"))


def stack_rows(rows):
    """The peers' collate function for tokens. It is faster than torch's default."""
    return torch.from_numpy(np.stack(rows))


def numbers_in(batch):
    """Check a batch, and return the numbers of its samples."""
    if isinstance(batch, dict):
        images = batch["image"].numpy()
        assert images.dtype == np.uint8 and sorted(images.shape[1:]) == [3, SIDE, SIDE]
        images.reshape(-1)[::4096].sum()  # Memory that is only mapped has not been paid for yet.
        return batch["label"].numpy().copy()
    words = batch.numpy().view(np.uint64)
    assert words.shape[1:] == (TOKENS // 4,), batch.shape
    assert not (sums := words.sum(axis=1)).any(), f"the rows {words[sums != 0, 0]} are damaged"
    return words[:, 0].astype(np.int64)


def cpu_seconds():
    """The sum over all processes, living or not. Each run has a PID namespace of its own."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            ticks += sum(map(int, path.read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def time_epoch(make_loader, count, run_length):
    batches, times, cpu, start = [], [], cpu_seconds(), time.perf_counter()
    loader = make_loader()
    for batch in loader:
        batches.append(numbers_in(batch))
        times.append(time.perf_counter() - start)
    cpu = cpu_seconds() - cpu
    delivered = np.sort(np.concatenate(batches))
    assert np.array_equal(delivered, np.arange(count)), "not every sample came exactly once"
    spread = np.mean([len(np.unique(numbers // run_length)) for numbers in batches])
    return {"first": times[0], "seconds": times[-1], "cpu": cpu, "spread": spread}


def main(writers, make_loader):
    """Do what the JSON in the first argument asks for: write the stores, or read one."""
    task = json.loads(sys.argv[1])
    if "write" in task:
        for store, count in task["counts"].items():
            photos = [task["photos"]] * (store != "tokens")
            writers[store](f"{task['write']}/{store}", *photos, count)
        return
    # The transform is made first, so that its imports are not timed.
    crop = torchvision_crop() if task["kind"] == "jpeg" else None
    result = time_epoch(lambda: make_loader(crop=crop, **task), task["count"], task["run_length"])
    Path(task["result"]).write_text(json.dumps(result))
