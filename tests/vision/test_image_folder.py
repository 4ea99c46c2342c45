"""tests/integration compares ImageFolder with torchvision's own."""

import pickle

import numpy as np
import pytest
from packing import shades
from torch.utils.data import Subset

from zmqloader import ZmqLoader, vision

NAMES = ["ant/0.png", "ant/1.png", "bee/2.png"]


def red(image):
    return image.getpixel((0, 0))[0]


def test_it_has_torchvisions_attributes_and_feeds_a_loader(packer):
    assert shades(packer(NAMES)) == [0, 1, 2]
    folder = vision.ImageFolder(packer.store, np.array, lambda label: label + 10)
    folder = pickle.loads(pickle.dumps(vision.ImageFolder(packer.store, np.array))) + folder
    ((images, labels),) = ZmqLoader(Subset(folder, [2, 3]), 2, num_workers=1)
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([2, 0], [1, 10])
    folder = folder.datasets[0]
    assert (folder.classes, folder.class_to_idx) == (["ant", "bee"], {"ant": 0, "bee": 1})
    assert folder.targets == [0, 0, 1]
    assert folder.samples == folder.imgs == list(zip(NAMES, folder.targets, strict=True))


def test_it_follows_a_changed_list_of_samples(packer):
    packer(NAMES)
    folder = vision.ImageFolder(packer.store, red)
    folder.imgs[0] = NAMES[0], 7
    assert folder[0] == (0, 7)
    folder.samples = [(name, 1 - label) for name, label in folder.samples[:0:-1]]
    assert (len(folder), list(folder), folder[-1]) == (2, [(2, 0), (1, 1)], (1, 1))
    folder.samples.append(("elsewhere.png", 0))
    with pytest.raises(ValueError, match=r"elsewhere\.png"):
        folder[2]
