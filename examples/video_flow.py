"""Video frames and optical flow from npz files: one crop for all, and flips that turn the flow too.

python examples/video_flow.py

It makes its own clips, of a pattern that drifts, and checks every batch against its flow.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from zmqloader import StoreDataset, ZmqLoader

CROP = 64


def write_clips(folder: Path) -> None:
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(32):
        first = rng.integers(0, 256, (96, 128, 3), np.uint8)
        right, down = rng.integers(-4, 5, 2)
        frames = np.stack([np.roll(first, (down * n, right * n), (0, 1)) for n in range(3)])
        flow = np.full((96, 128, 2), (right, down), np.float32)
        np.savez_compressed(folder / f"{number:03}.npz", frames=frames, flow=flow)


def augment(sample: dict) -> dict:
    """Runs in the workers, which seed `random` anew for every batch."""
    frames, flow = sample["frames"], sample["flow"]  # THWC and HW2
    top, left = (random.randint(0, side - CROP) for side in flow.shape[:2])
    frames = frames[:, top : top + CROP, left : left + CROP]
    flow = flow[top : top + CROP, left : left + CROP]
    # Flipped views need no copy, though DataLoader would refuse their negative strides.
    if random.random() < 0.5:
        frames, flow = frames[:, :, ::-1], flow[:, ::-1] * np.float32([-1, 1])
    if random.random() < 0.5:
        frames, flow = frames[:, ::-1], flow[::-1] * np.float32([1, -1])
    if random.random() < 0.5:  # backwards in time
        frames, flow = frames[::-1], -flow
    return {"frames": frames, "flow": flow}


def follows(frames: torch.Tensor, flow: torch.Tensor) -> bool:
    right, down = flow[0, 0].int().tolist()
    return torch.equal(frames[0].roll((down, right), (0, 1))[4:-4, 4:-4], frames[1][4:-4, 4:-4])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        clips, store = Path(folder, "clips"), Path(folder, "clips.lmdb")
        write_clips(clips)
        subprocess.run([sys.executable, "-m", "zmqloader", "pack", clips, store], check=True)
        dataset = StoreDataset(store, transform=augment)
        for batch in ZmqLoader(dataset, batch_size=8, shuffle=True, num_workers=2):
            matching = sum(map(follows, batch["frames"], batch["flow"]))
            print(f"frames {tuple(batch['frames'].shape)}: {matching} of 8 follow their flow")


if __name__ == "__main__":
    main()
