"""The crops beside torchvision's, and the examples that need other libraries."""

import random
import sys

import numpy as np
import pytest
import torch
from packing import encoded, jpeg
from PIL import Image
from scipy.stats import ks_2samp
from support import ROOT
from test_frameworks import run_offline
from torchvision import transforms

from zmqloader import vision


@pytest.mark.parametrize("size", [(500, 375), (90, 400), (1000, 30)])
def test_random_resized_crop_has_torchvisions_distribution(size):
    random.seed(0)
    torch.manual_seed(0)
    crop, image = transforms.RandomResizedCrop(8), Image.new("L", size)
    draws = (crop.get_params(image, crop.scale, crop.ratio) for _ in range(4000))
    theirs = np.array([(x, y, x + w, y + h) for y, x, h, w in draws])
    ours = np.array([vision.RandomResizedCrop(8)._choose(*size).box for _ in range(4000)])
    for measure in *np.eye(4), (-1, 0, 1, 0), (0, -1, 0, 1), (-1, 1, 1, -1):
        assert ks_2samp(ours @ measure, theirs @ measure).statistic < 0.045


@pytest.mark.parametrize("size", [(500, 375), (333, 501), (100, 227), (221, 219)])
@pytest.mark.parametrize("resize", [None, 256])
def test_center_crop_is_torchvisions(size, resize):
    data = jpeg(*size)
    image = Image.fromarray(vision.Decode()(data))
    theirs = transforms.CenterCrop(224)(transforms.Resize(resize)(image) if resize else image)
    difference = np.abs(vision.CenterCrop(224, resize=resize)(data) - np.int16(theirs))
    assert difference.max() <= (2 if resize else 0)


def test_the_torchvision_example(packer, tmp_path):
    packer({f"{'ab'[n % 2]}/{n}.jpg": jpeg(80, 60, n) for n in range(4)})
    done = run_offline(
        [sys.executable, ROOT / "examples/augment_torchvision.py", packer.store], tmp_path
    )
    assert done.stdout == "(4, 3, 224, 224) torch.float32 (4,)\n"


def test_the_albumentations_example(packer, tmp_path):
    mask = encoded(np.tile(np.uint8([0, 9]).repeat(10), (60, 4)))
    packer(
        {f"images/{n}.jpg": jpeg(80, 60, n) for n in range(4)}
        | {f"masks/{n}.png": mask for n in range(4)}
    )
    script = ROOT / "examples/augment_albumentations.py"
    done = run_offline([sys.executable, script, packer.store], tmp_path)
    assert done.stdout == "(4, 3, 256, 256) (4, 256, 256) classes [0, 9]\n"
