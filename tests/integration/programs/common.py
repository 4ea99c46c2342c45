import json
import os
from pathlib import Path

import torch

LENGTH = 32


class Numbered(torch.utils.data.Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return {"x": torch.full((20_000,), index / LENGTH), "index": index, "pid": os.getpid()}


class Witness:
    """Writes down, by epoch, the samples that this rank trained on."""

    def __init__(self):
        self.epochs = {}

    def saw(self, epoch, indices, pids):
        assert os.getpid() not in pids.tolist(), "a sample was not loaded by a worker"
        self.epochs.setdefault(epoch, []).extend(indices.tolist())

    def report(self, rank):
        Path(f"rank{rank}.json").write_text(json.dumps(list(self.epochs.values())))


def loader_arguments():
    return json.loads(os.environ.get("LOADER_ARGUMENTS", '{"num_workers": 2}'))
