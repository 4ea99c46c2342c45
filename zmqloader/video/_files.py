"""Reads video files with PyAV, exactly to the frame.

A frame's number is its place when the file is decoded from the start. Timestamps cannot give that
number, as they may be uneven, repeated or missing. So `examine` lists the *keys*: the frames at
which a seek has been seen to give the right picture. A read seeks to a key, and counts from there.

In H.264, about half of the frames are ones that no other frame depends on. If each packet is one
frame with a timestamp of its own, `examine` lists those *stamps*, and a read skips such frames.
"""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from zmqloader._base.extras import import_extra, open_container
from zmqloader._store.images import sizes_of
from zmqloader._store.media import Media

IsNeeded: TypeAlias = Callable[[int], bool]  # It takes a frame's timestamp.

_FEWEST_BETWEEN_KEYS = 4  # frames
_MOST_BEFORE_A_KEY = 1000  # frames that a seek may land early


def examine(data: bytes, find_keys: bool = True) -> Media:
    """Decode a file to check it and to find its facts. A bad file raises the library's error."""
    facts: dict[str, Any] = {"keys": [], "times": []}
    video, found, last, stamps, packets = Media.of("video", facts, data), [], 0, [], list[int]()

    def note(stamp: int) -> bool:
        packets.append(stamp)
        return True

    with _opened(video) as container:
        for number, frame in enumerate(_decode(container, note)):
            stamps.append(frame.pts)
            if not number:
                facts["turns"] = round(frame.rotation / 90) % 4
                size = frame.height, frame.width
                facts["height"], facts["width"] = size[::-1] if facts["turns"] % 2 else size
            elif frame.key_frame and frame.pts and number >= last + _FEWEST_BETWEEN_KEYS:
                found += [(number, frame.pts, _digest(frame))] if find_keys else []
                last = number
        # A still picture has the same digest at every key, so a repeated timestamp would mislead.
        is_ordered = all(a[1] < b[1] for a, b in itertools.pairwise(found))
        for number, time, digest in found if is_ordered else ():
            frames = _from_key(container, time, None)
            if frames and _digest(next(frames)) == digest:
                facts["keys"].append(number)
                facts["times"].append(time)
        is_h264 = container.streams.video[0].codec_context.name == "h264"
    if is_h264 and _are_one_to_one(packets, stamps):
        facts["stamps"] = stamps
    if not stamps:
        raise ValueError("it holds no frames")
    facts["frames"] = len(stamps)
    return video


def _are_one_to_one(packets: list[Any], stamps: list[Any]) -> bool:
    return None not in packets and stamps == sorted(set(packets)) == sorted(packets)


def join_frames(files: Sequence[bytes]) -> Media:
    """Make one video of image files, which must have one size."""
    sizes = [sizes_of(file)[1] for file in files]
    if other := next((size for size in sizes if size != sizes[0]), None):
        raise ValueError("its frames differ in size: {}x{} and {}x{}".format(*sizes[0], *other))
    offsets = list(itertools.accumulate(map(len, files), initial=0))
    facts = {"frames": len(files), "height": sizes[0][1], "width": sizes[0][0], "offsets": offsets}
    return Media.of("frames", facts, b"".join(files))


def read_frames(video: Media, chosen: range) -> Iterator[NDArray[np.uint8]]:
    """Yield these frames, upright and as RGB."""
    size, turns = (video.facts["width"], video.facts["height"]), video.facts["turns"]
    width, height = size[::-1] if turns % 2 else size
    convert = _av().video.reformatter.VideoReformatter().reformat
    # Another build of FFmpeg may seek or skip in another way. Counting from the start always works.
    for facts in video.facts, dict[str, Any](keys=[], times=[]):
        with _opened(video) as container:
            for frame in _find_frames(container, chosen, facts):
                pixels = convert(frame, width, height, "rgb24", threads=1).to_ndarray()
                yield np.rot90(pixels, turns) if turns else pixels
                chosen = chosen[1:]
        if not chosen:
            return
    raise ValueError(f"the video should have {video.frames:,} frames, and ends sooner")


def _find_frames(container: Any, chosen: range, facts: dict[str, Any]) -> Iterator[Any]:
    """Yield these frames, and stop at the first that is not found."""
    keys, times, stamps = facts["keys"], facts["times"], facts.get("stamps")
    is_needed = {stamps[number] for number in chosen}.__contains__ if stamps else None
    frames: Iterator[Any] | None = _decode(container, is_needed)
    position = 0  # of the next frame
    for number in chosen:
        key = bisect_right(keys, number) - 1
        if key >= 0 and keys[key] > position:
            frames, position = _from_key(container, times[key], is_needed), keys[key]
        if stamps:
            frame = next((one for one in frames or () if one.pts == stamps[number]), None)
        else:
            frame = next(itertools.islice(frames or (), number - position, None), None)
        if frame is None:
            return
        yield frame
        position = number + 1


def _decode(container: Any, is_needed: IsNeeded | None) -> Iterator[Any]:
    """Yield the next frames, without those that are not needed and that no other depends on."""
    stream = container.streams.video[0]
    for packet in container.demux(stream):
        if is_needed and packet.size:
            stream.codec_context.skip_frame = "DEFAULT" if is_needed(packet.pts) else "NONREF"
        yield from packet.decode()


def _av() -> Any:
    return import_extra("av", "video", "reading video")


@contextmanager
def _opened(video: Media) -> Iterator[Any]:
    with video.open() as file, open_container(_av(), file) as container:
        if not container.streams.video:
            raise ValueError("it holds no video")
        container.streams.video[0].codec_context.thread_count = 1
        yield container


def _from_key(container: Any, time: int, is_needed: IsNeeded | None) -> Iterator[Any] | None:
    """Seek, and return the frames from the one with this timestamp on, or None if that fails."""
    with suppress(_av().FFmpegError):
        container.seek(time, stream=container.streams.video[0])
        frames = _decode(container, is_needed)
        for frame in itertools.islice(frames, _MOST_BEFORE_A_KEY):
            if frame.pts == time and frame.key_frame:
                return itertools.chain([frame], frames)
    return None


def _digest(frame: Any) -> int:
    return xxhash.xxh3_64_intdigest(frame.to_ndarray(format="rgb24", threads=1).tobytes())
