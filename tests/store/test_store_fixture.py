"""A store of each format must open, whole, in every release. Never write them again."""

import numpy as np
import torch
from support import TESTS, assert_same, cli

from zmqloader import StoreDataset, video

PATH = TESTS / "fixtures/store-v1"
PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
IDS = np.array([[0, 1, 2], [300, 4, 5]], np.uint16)
VALUES = {
    "label": 1,
    "plain": [None, True, -1, 2.5],
    "text": "é\udcff",
    "bytes": b"\0\xff",
    "large": -(2**70),
    "complex": 1 - 2j,
    "nested": {"a": (1, ["b"]), 2: np.float16(0.5)},
    "array": np.arange(6, dtype=">i4").reshape(2, 3),
    "record": np.array([(1, [2.0, 3.0])], [("a", "u1"), ("b", "<f4", (2,))]),
    "overflow": np.arange(3000, dtype="<u2"),
    "tensor": torch.tensor([[1.5, -2]], dtype=torch.bfloat16),
}


def check_every_kind(dataset, start):
    images = {"image": np.rot90(PIXELS, -1), "sideways": PIXELS, "mask": IDS, "native": IDS}
    assert_same([dataset[start], dataset[start + 1], dataset[start + 3]], [images, VALUES, 3])
    picture, label = dataset[start + 2]
    assert (picture.mode, picture.tobytes(), label) == ("RGB", PIXELS.tobytes(), 0)


def test_version_1_opens():
    dataset = StoreDataset(PATH)
    assert (len(dataset), dataset.classes, dataset.source(0)) == (100, ["cat", "dög"], "cat/0.png")
    check_every_kind(dataset, 0)
    assert [dataset[i] for i in range(3, 100)] == list(range(3, 100))
    assert "content id 89eacf4b8350306156bca75f" in cli("verify", PATH).stdout


def test_version_2_opens():
    """Its parts are the store above, mixed samples, rows with a label map, and compressed rows."""
    dataset = StoreDataset(path := TESTS / "fixtures/store-v2")
    assert (len(dataset), dataset.classes) == (274, ["cat", "dög", "ant"])
    assert (dataset.source(0), dataset.source(273)) == ("cat/0.png", "new/119")
    check_every_kind(dataset, 0)
    check_every_kind(dataset, 100)
    for n in range(50):
        assert_same(dataset[104 + n], {"label": [2, 0][n % 2], "array": np.full(4, n, ">i4")})
    for n in range(120):
        plain = [n, n / 2, True, np.int8(n)][n % 4]
        row = {"text": "ab" * n, "overflow": np.arange(n, dtype="<u2"), "plain": plain}
        assert_same(dataset[154 + n], row)
    assert "content id cbe946cc9b7b6623f38e2106" in cli("verify", path).stdout


def test_version_2_opens_with_sound_video_masks_and_column_cells():
    dataset = StoreDataset(path := TESTS / "fixtures/store-v2-media")
    ramp = np.arange(34_000) % 256 - 128
    frames = np.stack([PIXELS + n for n in range(3)])
    for n, sample in enumerate(dataset):
        assert_same(sample.pop("audio"), np.float32([ramp[: 34_000 if n else 100] / 128]))
        assert abs(sample.pop("video")[:, 0, 0, 0] - 20.0 * np.arange(9)).max() < 4
        assert_same(sample, {"frames": frames, "masks": PIXELS % 2, "label": n})
    clips = StoreDataset(path, decoders={"video": video.RandomClip(2, 8)})
    assert_same(clips[1]["video"], dataset[1]["video"][::8].copy())
    assert dataset.column("label").tolist() == [0, 1]
    assert dataset.lengths("audio").tolist() == [0.0125, 4.25]
    assert "is intact: 2 samples" in cli("verify", path).stdout
