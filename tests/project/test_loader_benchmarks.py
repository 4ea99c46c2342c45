"""benchmarks/images.py and small_samples.py must not credit a loader for wrong samples."""

import importlib

import numpy as np
import pytest
from PIL import Image
from support import ROOT

COUNT = 200


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("contenders.checks")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_token_rows_must_be_whole_shuffled_and_come_once_in_an_epoch(checks, rng):
    source = rng.integers(0, 1000, (COUNT, 8))
    labels = np.concatenate([rng.permutation(COUNT), rng.permutation(COUNT)[:50]])
    rows = source[labels[-10:]]
    checks.check_tokens(source, labels, rows)

    with pytest.raises(ValueError, match="differs"):
        checks.check_tokens(source, labels, rows[::-1])
    with pytest.raises(ValueError, match="twice"):
        checks.check_tokens(source, np.concatenate([labels[:1], labels]), rows)
    with pytest.raises(ValueError, match="in order"):
        checks.check_tokens(source, np.arange(COUNT), source[-10:])


def test_small_images_must_be_random_crops_of_their_sources(checks, rng):
    source, labels = rng.integers(0, 256, (40, 32, 32, 3), np.uint8), rng.permutation(40)
    padded = np.pad(source[labels], [(0, 0), (4, 4), (4, 4), (0, 0)])
    corners = rng.integers(0, 9, (40, 2))
    shifted = np.array([padded[n, y : y + 32, x : x + 32] for n, (y, x) in enumerate(corners)])
    crops = np.concatenate([shifted[:20], shifted[20:, :, ::-1]])
    checks.check_small_images(source, labels, crops)
    checks.check_small_images(source, labels, crops.transpose(0, 3, 1, 2))

    with pytest.raises(ValueError, match="no crop"):
        checks.check_small_images(source, labels[::-1], crops)
    for unvaried in (source[labels], shifted):
        with pytest.raises(ValueError, match="at random"):
            checks.check_small_images(source, labels, unvaried)


def test_crops_must_come_from_the_photographs_that_their_labels_name(checks, rng, tmp_path):
    tints = rng.integers(0, 200, (8, 1, 1, 3), np.uint8)
    photos = tints + rng.integers(0, 50, (8, 300, 300, 3), np.uint8)
    paths = [tmp_path / f"{label}.png" for label in range(8)]
    for photo, path in zip(photos, paths, strict=True):
        Image.fromarray(photo).save(path)
    check, labels = checks.PhotoCheck(paths), np.arange(64) % 8
    crops = np.array([photos[label, n : n + 224, :224] for n, label in enumerate(labels)])
    check(labels, crops)

    with pytest.raises(ValueError, match="fit their labels"):
        check(np.roll(labels, 1), crops)
    with pytest.raises(ValueError, match="repeated"):
        check(labels, photos[labels, :224, :224])
    with pytest.raises(ValueError, match="shape"):
        check(labels, crops[:, :200])
