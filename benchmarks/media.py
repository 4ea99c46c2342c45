"""Random clips of videos and random crops of sounds, from a store and from files.

It needs torchcodec, and the system's FFmpeg libraries for that.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
from common import WORKERS
from contenders.harness import photographs
from photos import photo_folder
from PIL import Image
from section import (
    median_and_range,
    print_heading,
    print_table,
    print_targets,
    print_text,
    progress,
)
from torch.utils.data import DataLoader
from torchcodec.decoders import VideoDecoder

from zmqloader import StoreDataset, ZmqLoader, audio, video

FRAMES, FPS, WIDTH, HEIGHT, CLIP = 300, 30, 456, 256, 8
RATE, SECONDS, CROP_SECONDS = 16_000, 30, 2
OURS = "ZmqLoader, store"


class Files:
    def __init__(self, folder: Path, read: Callable[[str], Any]) -> None:
        self.paths, self.read = sorted(map(str, folder.iterdir())), read

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any]:
        return (self.read(self.paths[index]),)


def codec_clip(seek_mode: str) -> Callable[[str], Any]:
    def read(path: str) -> Any:
        decoder = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=1)
        start = random.randint(0, len(decoder) - CLIP)
        return decoder.get_frames_in_range(start, start + CLIP).data

    return read


def whole_sound(path: str) -> Any:
    start = random.randint(0, (SECONDS - CROP_SECONDS) * RATE)
    return soundfile.read(path, dtype="float32")[0][None, start : start + CROP_SECONDS * RATE]


def sought_sound(path: str) -> Any:
    start = random.randint(0, (SECONDS - CROP_SECONDS) * RATE)
    return soundfile.read(path, CROP_SECONDS * RATE, start, dtype="float32")[0][None]


def write_videos(folder: Path, photos: list[Any], keyframes: int) -> None:
    """Each video pans and zooms over one photograph."""
    for number, photo in enumerate(photos):
        scene = Image.open(photo).convert("RGB").resize((2 * WIDTH, 2 * HEIGHT))
        with av.open(folder / f"{number}.mp4", "w") as file:
            options = {"g": str(keyframes), "preset": "veryfast"}
            stream = file.add_stream("libx264", FPS, options, width=WIDTH, height=HEIGHT)
            for part in np.linspace(0, 1, FRAMES):
                box = np.array([0.8 * part, 0.5 * part, 1 + part, 1 + 0.7 * part])
                picture = scene.resize(
                    (WIDTH, HEIGHT), box=tuple(box * (WIDTH, HEIGHT, WIDTH, HEIGHT))
                )
                file.mux(stream.encode(av.VideoFrame.from_image(picture)))
            file.mux(stream.encode())


def write_sounds(folder: Path, count: int) -> None:
    """Tones with noise, which FLAC shrinks to about two thirds, as it does speech."""
    rng, times = np.random.default_rng(0), np.arange(SECONDS * RATE)
    for number in range(count):
        tones = np.sin(times[:, None] * rng.uniform(0.02, 0.3, 4)).mean(1)
        soundfile.write(
            folder / f"{number}.flac", 0.5 * tones + rng.normal(0, 0.005, len(times)), RATE
        )


def race(
    write: Callable[[Path], None],
    decoders: dict[str, Any],
    peers: dict[str, Callable[[str], Any]],
    samples: int,
    options: argparse.Namespace,
) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "files")).mkdir()
        write(folder)
        command = [sys.executable, "-m", "zmqloader", "pack", folder, Path(scratch, "store")]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        store = StoreDataset(Path(scratch, "store"), fields=list(decoders), decoders=decoders)
        order = [index % len(store) for index in range(max(8, int(samples * options.share)))]
        shared = {"sampler": order, "num_workers": WORKERS, "persistent_workers": True}
        loaders = {
            name: DataLoader(Files(folder, read), 8, **shared) for name, read in peers.items()
        }
        loaders[OURS] = ZmqLoader(store, 8, **shared)
        rates: dict[str, list[float]] = {name: [] for name in loaders}
        for run in range(1 + options.runs):
            for name, loader in loaders.items():
                progress(f"{name}: run {run} of {options.runs}")
                started, sizes = time.perf_counter(), [batch.numel() for (batch,) in loader]
                assert sum(sizes) == len(order) * store[0][0].size
                rates[name] += [len(order) / (time.perf_counter() - started)] * bool(run)
        loaders[OURS].close()
    return rates


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=photo_folder, required=True, help="a folder of JPEG files")
    parser.add_argument("--files", type=int, default=8, help="of each kind")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--share", type=float, default=1, help="of the usual samples in a run")
    options = parser.parse_args()
    photos = list(photographs(options.photos))[: options.files]
    codecs = {f"DataLoader, torchcodec, {m} seeks": codec_clip(m) for m in ("exact", "approximate")}
    results = {
        f"clips, a keyframe in {keyframes}": race(
            lambda folder, keyframes=keyframes: write_videos(folder, photos, keyframes),
            {"video": video.RandomClip(CLIP)}, codecs, 128, options,
        )
        for keyframes in (250, 30)
    }  # fmt: skip
    readers = {"DataLoader, whole files": whole_sound, "DataLoader, soundfile's seek": sought_sound}
    results["crops of FLAC"] = race(
        lambda folder: write_sounds(folder, options.files),
        {"audio": audio.RandomCrop(CROP_SECONDS)}, readers, 1024, options,
    )  # fmt: skip

    print_heading("Sound and video")
    print_text(f"""
        A clip is {CLIP} consecutive frames from a random place in an H.264 video of
        {FRAMES // FPS} s, with {FPS} frames a second of {WIDTH} by {HEIGHT} pixels. Each of the
        {len(photos)} videos pans over a photograph. x264 puts a keyframe in every 250 frames by
        default. The peer is `torchcodec=={version("torchcodec")}` with the system's FFmpeg, and
        zmqloader uses `av=={version("av")}`, which brings its own.

        A crop is {CROP_SECONDS} s from a random place in a mono FLAC file of {SECONDS} s at
        {RATE:,} Hz, which holds tones and noise. The peers read it with soundfile.

        Each loader has {WORKERS} persistent workers with one decoding thread each, batches of 8 and
        a warm page cache. It has {options.runs} alternating runs, after one that is not counted.
    """)
    rows, ratios = [], {}
    for work, rates in results.items():
        for name, own in rates.items():
            ratios[work, name] = statistics.median(rates[OURS]) / statistics.median(own)
            rows.append(
                [work, name, median_and_range(own), f"{ratios[work, name]:.2f}" * (name != OURS)]
            )
    header = ["work", "loader", "samples per second", "zmqloader ÷ it"]
    print_table("The ratio divides zmqloader's rate by the row's rate.", header, rows)
    clips = {w: all(ratios[w, name] >= 1 for name in codecs) for w in results if "clips" in w}
    return print_targets({
        "Clips must come at least as fast as from torchcodec in either of its modes.": clips,
        "Crops must come at least 3 times as fast as from whole files.":
            ratios["crops of FLAC", "DataLoader, whole files"] >= 3,
    })  # fmt: skip


if __name__ == "__main__":
    sys.exit(main())
