"""Frame interpolation, from folders like Vimeo-90k's to a few training steps on a pool.

python examples/frame_interpolation.py [FOLDER [OPTIONS OF PACK]]

A folder of video files works too, with the video extra.
"""

from pathlib import Path

import torch
from made_up import scene, store_and_pool, train
from torch import nn

from zmqloader import StoreDataset, ZmqLoader, video, vision


def write_clips(folder: Path) -> None:
    for number in range(32):
        (clip := folder / f"sequences/{number // 8:05}/{number % 8:04}").mkdir(parents=True)
        wide = scene(120, 64, number)
        for frame in range(7):
            wide.crop((frame, 0, frame + 96, 64)).save(clip / f"im{frame + 1}.png")


def main() -> None:
    torch.manual_seed(0)
    with store_and_pool(write_clips) as (store, pool):
        triplet = video.RandomClip(frames=3, crop=vision.RandomCrop(48, hflip=0.5))
        clips = StoreDataset(store, fields=("video",), decoders={"video": triplet})
        model = nn.Sequential(nn.Conv2d(6, 32, 5, padding=2), nn.ReLU(), nn.Conv2d(32, 3, 1))

        def loss_of(batch: torch.Tensor) -> torch.Tensor:  # of the shape (N, 3, H, W, 3)
            before, middle, after = map(vision.normalize, batch.unbind(1))
            return (model(torch.cat([before, after], 1)) - middle).abs().mean()

        with ZmqLoader(clips, batch_size=8, shuffle=True, pools=pool) as loader:
            train(model, loader, loss_of)


if __name__ == "__main__":
    main()
