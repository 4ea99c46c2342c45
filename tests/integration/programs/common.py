import json
import os
import random
from pathlib import Path

import numpy as np
import torch

LENGTH = 32


class Numbered(torch.utils.data.Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        if loader_arguments().get("num_workers") == "auto":  # A rebuilt loader must keep it.
            assert torch.utils.data.get_worker_info().num_workers >= 64
        noise = torch.rand(20_000) + np.random.rand() + random.random()
        return {"x": noise + index / LENGTH, "index": index, "pid": os.getpid()}


class Witness:
    """Writes down, by epoch, the samples that this rank trained on, and then its losses."""

    def __init__(self):
        self.epochs, self.losses = {}, []

    def saw(self, epoch, indices, pids):
        assert os.getpid() not in pids.tolist(), "a sample was not loaded by a worker"
        self.epochs.setdefault(epoch, []).extend(indices.tolist())

    def note_loss(self, loss):
        self.losses.append(loss.item())
        return loss

    def report(self, rank):
        Path(f"losses{rank}.json").write_text(json.dumps(self.losses))
        Path(f"rank{rank}.json").write_text(json.dumps(list(self.epochs.values())))


def loader_arguments():
    return json.loads(os.environ.get("LOADER_ARGUMENTS", '{"num_workers": 2}'))
