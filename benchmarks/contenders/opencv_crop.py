"""RandomResizedCrop and a flip with OpenCV, for the peers that take any Python function."""

import random

import cv2
import numpy as np
from harness import SIDE, random_box

cv2.setNumThreads(1)


def crop(data):
    """It resizes as Grain's tutorial does, without antialiasing."""
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    left, top, width, height = random_box(*image.shape[1::-1])
    image = image[top : top + height, left : left + width]
    image = cv2.resize(image, (SIDE, SIDE), interpolation=cv2.INTER_LINEAR)
    return cv2.flip(image, 1) if random.random() < 0.5 else image
