"""These tests compare the decoders of video with decoding every frame in turn."""

import itertools
import random

import numpy as np
import pytest
from packing import encoded
from recordings import movie, panning, plain_movie
from support import assert_same

from zmqloader import StoreDataset, StoreError, pack, video, vision
from zmqloader.video import _files

UNEVEN = list(itertools.accumulate([1, 1, 5, 2, 9, 1, 3, 1] * 5))
B_FRAMES = {"bf": "3", "x264-params": "b-adapt=0:scenecut=0"}
VIDEOS = {
    "mpeg4": {},
    "mpeg4 with B-frames in AVI": {"form": "avi", "options": {"bf": "2"}},
    "H.264 with B-frames": {"codec": "libx264", "options": B_FRAMES},
    "H.264 with B-frames in AVI": {"form": "avi", "codec": "libx264", "options": B_FRAMES},
    "open GOP": {"codec": "libx264", "options": {"bf": "3", "x264-params": "open-gop=1:b-adapt=0"}},
    "intra refresh": {"codec": "libx264", "options": {"x264-params": "intra-refresh=1"}},
    "uneven times": {"codec": "libx264", "options": B_FRAMES, "times": UNEVEN},
    "uneven times in Matroska": {"form": "matroska", "times": UNEVEN},
    "transport stream": {"form": "mpegts", "codec": "libx264", "options": B_FRAMES},
    "MPEG-2": {"form": "mpeg", "codec": "mpeg2video", "options": {"bf": "2"}},
    "VP9": {"form": "webm", "codec": "libvpx-vp9"},
    "motion JPEG": {"form": "avi", "codec": "mjpeg"},
}


def stored(tmp_path, data, decoder=None):
    if not (tmp_path / "store").exists():
        pack([{"video": data}], tmp_path / "store", videos=["video"])
    return StoreDataset(tmp_path / "store", decoders={"video": decoder} if decoder else None)


@pytest.mark.parametrize("name", VIDEOS)
def test_every_clip_is_exactly_those_frames_of_the_whole(tmp_path, monkeypatch, name):
    data = movie(40, **VIDEOS[name])
    whole = plain_movie(data)
    assert_same(stored(tmp_path, data)[0]["video"], whole)
    assert stored(tmp_path, data).lengths("video").tolist() == [40]
    for frames, stride in (3, 1), (3, 9):
        dataset = stored(tmp_path, data, video.RandomClip(frames, stride))
        for start in range(40 - (frames - 1) * stride):
            monkeypatch.setattr(random, "randint", lambda low, high, start=start: start)
            assert_same(dataset[0]["video"], whole[start::stride][:frames].copy())


def test_a_clip_starts_at_the_key_before_it(tmp_path, monkeypatch):
    dataset = stored(tmp_path, movie(40, codec="libx264", options=B_FRAMES), video.RandomClip(2))
    seek, times = _files._from_key, []
    monkeypatch.setattr(_files, "_from_key", lambda *a: times.append(a[1]) or seek(*a))
    monkeypatch.setattr(random, "randint", lambda low, high: high)
    dataset[0]
    assert times == [36 * 512]  # MP4 counts 512 ticks for each frame.


def test_frames_that_nothing_needs_are_not_decoded(tmp_path, monkeypatch):
    data = movie(40, codec="libx264", options={**B_FRAMES, "g": "250"})
    dataset, decode, decoded = stored(tmp_path, data, video.RandomClip(1)), _files._decode, []
    monkeypatch.setattr(_files, "_decode", lambda *a: (decoded.append(f) or f for f in decode(*a)))
    monkeypatch.setattr(random, "randint", lambda low, high: 37)
    assert_same(dataset[0]["video"], plain_movie(data)[37:38].copy())
    assert len(decoded) < 25


def test_a_seek_that_fails_falls_back_on_the_start(tmp_path, monkeypatch):
    dataset = stored(tmp_path, data := movie(30), video.RandomClip(2, 10))
    monkeypatch.setattr(_files, "_from_key", lambda *_: None)
    monkeypatch.setattr(random, "randint", lambda low, high: high)
    assert_same(dataset[0]["video"], plain_movie(data)[19::10].copy())


def test_tags_need_not_be_utf8(tmp_path):
    data = movie(8)
    assert b"Lavf" in data and b"VideoHandler" in data
    tagged = data.replace(b"Lavf", b"L\xe0vf").replace(b"VideoHandler", b"Vid\xe9oHandler")
    assert_same(stored(tmp_path, tagged)[0]["video"], plain_movie(data))


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_turned_video_comes_upright(tmp_path, degrees):
    data = movie(8, turn=degrees)
    expected = np.rot90(plain_movie(data), degrees // 90, (1, 2))
    assert_same(stored(tmp_path, data)[0]["video"], expected.copy())


@pytest.mark.parametrize("crop", [16, vision.RandomResizedCrop(16, hflip=0.5)], ids=str)
@pytest.mark.parametrize("kind", ["file", "frames"])
def test_one_crop_serves_all_the_frames(crop, kind):
    data = movie(10) if kind == "file" else list(map(encoded, panning(10)))
    whole, alone = video.Decode()(data), vision.RandomCrop(16) if crop == 16 else crop
    for seed in range(5):
        random.seed(seed)
        clip = video.RandomClip(3, 2, crop)(data)
        for position, frame in enumerate(clip):
            random.seed(seed)
            assert_same(frame, alone(whole[random.randint(0, 5) + 2 * position]))


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="has 5 frames, and the clip spans 7"):
        video.RandomClip(4, 2)(movie(5))
    with pytest.raises(ValueError, match="stride must be"):
        video.RandomClip(4, 0)
    with pytest.raises(TypeError, match="takes a video file's bytes"):
        video.Decode()("a.mp4")
    with pytest.raises(StoreError, match="not readable as video"):
        stored(tmp_path, movie()[:600])


def test_a_playlist_cannot_read_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(movie())
    with pytest.raises(StoreError, match="not readable as video"):
        stored(tmp_path, b"ffconcat version 1.0\nfile other.mp4\n")
