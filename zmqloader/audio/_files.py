"""Reads sound files, with soundfile or, for the formats that it lacks, with PyAV."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from zmqloader._base.extras import import_extra, open_container
from zmqloader._store.media import Media

# In other encodings a frame depends on those before it, so a seek would give other values.
_EXACT_SEEKS = re.compile("PCM_.*|FLOAT|DOUBLE|ULAW|ALAW")
_NEEDS_PYAV = re.compile(rb"....ftyp|\x1aE\xdf\xa3|\xff[\xf1\xf9]", re.DOTALL)  # MP4, WebM and AAC
_BLOCK_FRAMES = 1 << 16


def examine(data: bytes, trust_header: bool = False) -> Media:
    """Decode a file to check it and to count its frames. A bad file raises the library's error.

    With `trust_header`, a file whose header has the exact count is not decoded.
    """
    facts: dict[str, Any] = {"frames": 0, "seeks": False, "pyav": bool(_NEEDS_PYAV.match(data))}
    sound = Media.of("audio", facts, data)
    with sound.open() as file:
        if not facts["pyav"]:
            with _soundfile().SoundFile(file) as opened:
                facts["seeks"] = bool(_EXACT_SEEKS.fullmatch(opened.subtype))
                facts |= {"rate": opened.samplerate, "channels": opened.channels}
                if trust_header and facts["seeks"]:
                    facts["frames"] = opened.frames
                    return sound
            file.seek(0)
        for rate, block in _blocks(file, facts["pyav"]):
            if (facts.setdefault("rate", rate), facts.setdefault("channels", block.shape[1])) != (
                rate,
                block.shape[1],
            ):
                raise ValueError("its rate or its number of channels changes")
            facts["frames"] += len(block)
    if not sound.frames:
        raise ValueError("it holds no sound")
    return sound


def read_frames(sound: Media, start: int, stop: int) -> NDArray[np.float32]:
    """Return these frames, with the shape (frames, channels)."""
    with sound.open() as file:
        if sound.facts["seeks"]:
            with _soundfile().SoundFile(file) as opened:
                if start:
                    opened.seek(start)
                frames: NDArray[np.float32] = opened.read(stop - start, "float32", always_2d=True)
        else:
            pieces, position = [], 0
            with closing(_blocks(file, sound.facts["pyav"])) as blocks:  # type: ignore[type-var]
                for _, block in blocks:
                    pieces.append(block[max(0, start - position) : stop - position].copy())
                    if (position := position + len(block)) >= stop:
                        break
            frames = np.concatenate(pieces)
    if len(frames) != stop - start:
        raise ValueError(f"the sound should have {sound.frames:,} frames, and ends before that")
    return frames


def _soundfile() -> Any:
    return import_extra("soundfile", "audio", "reading sound")


def _blocks(file: IO[bytes], needs_pyav: bool) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Decode from the start. Yield the rate with each block of the shape (frames, channels)."""
    if needs_pyav:
        av = import_extra("av", "video", "reading AAC, MP4 or WebM sound")
        with open_container(av, file) as container:
            if not container.streams.audio:
                raise ValueError("it holds no sound")
            container.streams.audio[0].codec_context.thread_count = 1
            for frame in container.decode(audio=0):
                yield frame.sample_rate, _as_floats(frame)
    else:
        with _soundfile().SoundFile(file) as opened:
            # soundfile would otherwise seek after each read, which disturbs an MP3 decoder.
            opened.seekable = lambda: False
            while len(block := opened.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                yield opened.samplerate, block


def _as_floats(frame: Any) -> NDArray[np.float32]:
    """Convert a frame of PyAV. Its own converter keeps threads, on which a later fork can hang."""
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if values.dtype.kind != "f":
        values = values / 2.0 ** (8 * values.itemsize - 1) - (values.dtype.kind == "u")
    return np.asarray(values, np.float32)
