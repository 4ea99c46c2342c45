"""Makes sound and video files, and decodes them plainly for comparison."""

import io
import math
import struct
from fractions import Fraction

import av
import numpy as np
import soundfile
from packing import encoded, photo


def tones(frames, channels=1, seed=0):
    rng = np.random.default_rng(seed)
    phases = np.arange(frames)[:, None] * rng.uniform(0.02, 0.2, channels)
    return (0.4 * np.sin(phases) + rng.normal(0, 0.05, (frames, channels))).astype(np.float32)


def sound(frames=800, rate=16000, channels=1, seed=0, form="WAV", subtype=None):
    output = io.BytesIO()
    soundfile.write(output, tones(frames, channels, seed), rate, subtype, format=form)
    return output.getvalue()


def plain_sound(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].T


def m4a(frames, rate=16000, codec="aac"):
    output = io.BytesIO()
    with av.open(output, "w", format="mp4") as file:
        stream = file.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(tones(frames, 2).T.copy(), "fltp", "stereo")
        frame.sample_rate = rate
        file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return output.getvalue()


def panning(count, width=48, height=32, seed=0):
    """Frames that each resemble the one before, and are all different."""
    scene = np.asarray(photo(width + count, height, seed))
    return np.stack([scene[:, start : start + width] for start in range(count)])


def frame_files(folder, names, seed=0):
    frames = panning(len(names), seed=seed)
    return {f"{folder}/{name}": encoded(frame) for name, frame in zip(names, frames, strict=True)}


def movie(frames=12, form="mp4", codec="mpeg4", options=None, times=None, turn=0, seed=0):
    frames = panning(frames, seed=seed) if isinstance(frames, int) else frames
    output = io.BytesIO()
    with av.open(output, "w", format=form) as file:
        stream = file.add_stream(codec, 25, options={"g": "6", **(options or {})})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return _turned(output.getvalue(), turn) if turn else output.getvalue()


def _turned(mp4, degrees):
    """Write a rotation into the track's header, which PyAV 17 cannot do."""
    cos, sin = (round(65536 * of(math.radians(degrees))) for of in (math.cos, math.sin))
    matrix, at = struct.pack(">5i", cos, -sin, 0, sin, cos), mp4.rindex(b"tkhd") + 44
    return mp4[:at] + matrix + mp4[at + len(matrix) :]


def plain_movie(data):
    with av.open(io.BytesIO(data)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
