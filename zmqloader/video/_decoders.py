"""Defines the public decoders of video."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zmqloader._store.media import Media, MediaDecoder, MediaFile
from zmqloader.video._files import examine, join_frames, read_frames
from zmqloader.vision._crops import Crop, RandomCrop, SizeArgument
from zmqloader.vision._decode import Decode as DecodeImage


@dataclass(frozen=True)
class Decode(MediaDecoder):
    """A decoder that turns a video into upright RGB, of the shape (frames, height, width, 3)."""

    def __call__(self, data: bytes | list[bytes] | Media) -> NDArray[np.uint8]:
        video = _as_video(self, data)
        return decode_frames(video, range(video.frames))


@dataclass(frozen=True)
class RandomClip(MediaDecoder):
    """A decoder that returns a random run of the frames that `Decode()` would.

    The first frame is chosen with Python's `random` module. A video that is too short for the clip
    raises ValueError.

    Args:
        frames: The number of frames to return.
        stride: The step from one frame to the next. 2 takes every other frame.
        crop: A crop from `zmqloader.vision`, which cuts and flips all the frames alike. A size
            stands for `vision.RandomCrop(size)`.
    """

    frames: int
    stride: int = 1
    crop: Crop | SizeArgument | None = None

    def __post_init__(self) -> None:
        for name, value in ("frames", self.frames), ("stride", self.stride):
            if not (isinstance(value, Integral) and value >= 1):
                raise ValueError(f"{name} must be a whole number from 1 on, not {value!r}")
        if self.crop is not None and not isinstance(self.crop, Crop):
            if callable(self.crop):
                raise TypeError(f"crop must be a crop of zmqloader.vision, not {self.crop!r}")
            object.__setattr__(self, "crop", RandomCrop(self.crop))

    def __call__(self, data: bytes | list[bytes] | Media) -> NDArray[np.uint8]:
        video, span = _as_video(self, data), int((self.frames - 1) * self.stride + 1)
        if video.frames < span:
            raise ValueError(
                f"the video has {video.frames} frames, and the clip spans {span}. Choose the "
                "samples that are long enough by StoreDataset.lengths."
            )
        start = random.randint(0, video.frames - span)
        chosen = range(start, start + span, self.stride)
        if not isinstance(self.crop, Crop):
            return decode_frames(video, chosen)
        cropped = self.crop(*_pictures(video, chosen))
        return np.stack(cropped if isinstance(cropped, tuple) else [cropped])


def decode_frames(video: Media, chosen: range) -> NDArray[np.uint8]:
    clip = np.empty((len(chosen), video.facts["height"], video.facts["width"], 3), np.uint8)
    for position, picture in enumerate(_pictures(video, chosen)):
        clip[position] = DecodeImage()(picture) if isinstance(picture, bytes) else picture
    return clip


def _pictures(video: Media, chosen: range) -> Iterator[Any]:
    """Yield each frame as an array, or as an image file, of which a crop decodes only a part."""
    return map(video.image_file, chosen) if video.kind == "frames" else read_frames(video, chosen)


def _as_video(decoder: object, data: object) -> Media:
    if isinstance(data, MediaFile) and "keys" in data.facts:
        return Media.of("video", data.facts, data)
    if isinstance(data, bytes):
        return examine(data, find_keys=False)
    if isinstance(data, list) and data and all(isinstance(file, bytes) for file in data):
        return join_frames(data)
    if not isinstance(data, Media) or data.kind == "audio":
        raise TypeError(
            f"video.{type(decoder).__name__} takes a video file's bytes, or a list of image files' "
            f"bytes, not a {'sound' if isinstance(data, Media) else type(data).__name__}"
        )
    return data
