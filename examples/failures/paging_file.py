"""Workers started as on Windows. DataLoader's each import torch, which fills the paging file."""

import sys

import numpy as np
import psutil
from side_by_side import side_by_side
from torch.utils.data import Dataset


class Frames(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        frame = np.full((224, 224, 3), index, np.uint8)
        return frame, "torch._C" in sys.modules, psutil.Process().memory_info().rss


def scenario(loader_class):
    *_, last = loader_class(Frames(), 8, num_workers=2, multiprocessing_context="spawn")
    frames, has_torch, rss = last
    torch_use = "imports torch" if has_torch.any() else "does without torch"
    return f"a worker {torch_use} and takes {rss.max() / 1e6:.0f} MB; frames are {frames.dtype}"


if __name__ == "__main__":
    side_by_side(scenario, timeout=0)  # nothing hangs here, and importing torch may be slow
