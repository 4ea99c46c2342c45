"""Defines the public decoders of sound."""

import math
import random
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from zmqloader._base.extras import import_extra
from zmqloader._store.media import Media, MediaDecoder, MediaFile
from zmqloader.audio._files import examine, read_frames

# The resampler's filter reaches fewer than this many frames of the lower rate to each side.
_FILTER_REACH = 256


@dataclass(frozen=True)
class Decode(MediaDecoder):
    """A decoder that turns a sound file into float32 of the shape (channels, frames).

    Args:
        rate: The frames per second to resample to. By default the file's own rate is kept.
        mono: Whether to return the mean of the channels, as one channel.
    """

    rate: int | None = None
    mono: bool = False

    def __post_init__(self) -> None:
        _check_rate(self.rate)

    def __call__(self, data: bytes | Media) -> NDArray[np.float32]:
        sound = _as_sound(self, data)
        return _window(sound, 0, _frames_at(sound, self.rate), self.rate, self.mono)


@dataclass(frozen=True)
class RandomCrop(MediaDecoder):
    """A decoder that returns a random window of what `Decode(rate, mono)` would.

    The window is chosen with Python's `random` module.

    Args:
        seconds: The window's duration.
        pad_if_needed: Whether to add silence after a sound that is too short. If False, such a
            sound raises ValueError.
    """

    seconds: float
    _: KW_ONLY
    rate: int | None = None
    mono: bool = False
    pad_if_needed: bool = False

    def __post_init__(self) -> None:
        _check_rate(self.rate)
        if not (isinstance(self.seconds, Real) and 0 < float(self.seconds) < math.inf):
            raise ValueError(f"seconds must be a number above 0, not {self.seconds!r}")

    def __call__(self, data: bytes | Media) -> NDArray[np.float32]:
        sound = _as_sound(self, data)
        rate, available = self.rate or sound.facts["rate"], _frames_at(sound, self.rate)
        needed = max(1, round(self.seconds * rate))
        if available < needed and not self.pad_if_needed:
            raise ValueError(
                f"the sound lasts {available / rate:g} s, too short for a crop of {self.seconds:g} "
                "s. Pass pad_if_needed=True, or choose the samples by StoreDataset.lengths."
            )
        start = random.randint(0, max(0, available - needed))
        window = _window(sound, start, min(available, start + needed), self.rate, self.mono)
        return np.pad(window, ((0, 0), (0, needed - available))) if available < needed else window


def _check_rate(rate: object) -> None:
    if rate is not None and not (isinstance(rate, Integral) and int(rate) > 1):
        raise ValueError(f"rate must be a number of frames per second, such as 16000, not {rate!r}")


def _as_sound(decoder: object, data: object) -> Media:
    if isinstance(data, MediaFile) and "rate" in data.facts:
        return Media.of("audio", data.facts, data)
    if isinstance(data, bytes):
        return examine(data, trust_header=True)
    if not (isinstance(data, Media) and data.kind == "audio"):
        what = "video" if isinstance(data, Media) else type(data).__name__
        raise TypeError(f"audio.{type(decoder).__name__} takes a sound file's bytes, not a {what}")
    return data


def _frames_at(sound: Media, rate: int | None) -> int:
    own: int = sound.facts["rate"]
    return -(-sound.frames * int(rate or own) // own)


def _window(
    sound: Media, start: int, stop: int, rate: int | None, mono: bool
) -> NDArray[np.float32]:
    """Return some frames, which are counted at `rate`."""

    def read(first: int, end: int) -> NDArray[np.float32]:
        frames = read_frames(sound, first, end)
        return frames.mean(1, np.float32, keepdims=True) if mono and frames.shape[1] > 1 else frames

    own = sound.facts["rate"]
    if rate is None or rate == own:
        return np.ascontiguousarray(read(start, stop).T)
    # A step is the shortest time that has whole frames at both rates. Resampling that starts at a
    # step gives the frames that resampling the whole sound would.
    steps_per_second = math.gcd(rate, own)
    step, own_step = rate // steps_per_second, own // steps_per_second
    margin = -(-_FILTER_REACH // min(step, own_step))
    first, end = max(0, start // step - margin), -(-stop // step) + margin
    frames = read(first * own_step, min(sound.frames, end * own_step))
    frames = np.pad(frames, ((0, (end - first) * own_step - len(frames)), (0, 0)))
    resampled = import_extra("soxr", "audio", "resampling").resample(frames, own, rate)
    return np.ascontiguousarray(resampled[start - first * step : stop - first * step].T)
