"""This module looks at the pixels of a few images, where their names leave the layout open."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zmqloader._pack.files.access import read_file
from zmqloader._pack.source import BadFile
from zmqloader._store.images import open_image

_Item = TypeVar("_Item")
_SAMPLED = 7
_LEAST_CORRELATION = 0.8
# In a mask, this many colours cover more than this share of the pixels.
_FEW_COLOURS, _MOST_COVERED = 16, 0.8


class Look(NamedTuple):
    """A Look has what the probes want to know about one image."""

    size: tuple[int, int]
    is_grey: bool
    is_varied: bool  # whether it has 8 bits and as many colours as a photograph
    outline: NDArray[np.float64]  # its brightness on a coarse grid

    def resembles(self, other: "Look") -> bool:
        one, another = (look.outline - look.outline.mean() for look in (self, other))
        product = float(np.linalg.norm(one) * np.linalg.norm(another))
        return product > 0 and float(one @ another) > _LEAST_CORRELATION * product


def spread(items: Sequence[_Item]) -> Sequence[_Item]:
    """Return a few of the items, from all over."""
    return items[:: max(1, len(items) // _SAMPLED)][:_SAMPLED]


def look_at_pairs(pairs: Iterable[tuple[str, str]]) -> list[tuple[Look, Look]]:
    """Look at the images at these paths. A pair with a bad file is left for the pack to report."""
    return look_at_files((_bytes_at(one), _bytes_at(other)) for one, other in pairs)


def look_at_files(pairs: Iterable[tuple[bytes, bytes]]) -> list[tuple[Look, Look]]:
    looks = ((_look_at(one), _look_at(other)) for one, other in pairs)
    return [(one, other) for one, other in looks if one and other]


def mostly(answers: Iterable[bool]) -> bool:
    listed = list(answers)
    return 2 * sum(listed) > len(listed)


def belong_together(looks: list[tuple[Look, Look]]) -> bool:
    """Return True if each image resembles its own partner, without being a copy, and no other's.

    In a set of faces or of X-rays, any two images resemble each other.
    """
    own = (a.resembles(b) and not np.array_equal(a.outline, b.outline) for a, b in looks)
    others = (a.resembles(b) for (a, _), (_, b) in itertools.pairwise(looks))
    return mostly(own) and not mostly(others)


def seconds_are_photos(looks: list[tuple[Look, Look]]) -> bool:
    """Return True if the second images are photographs, and not masks, mattes or depth maps."""
    return mostly(b.is_varied and (not b.is_grey or b.resembles(a)) for a, b in looks)


def _bytes_at(path: str) -> bytes:
    with suppress(BadFile):
        return read_file(path)
    return b""


def _look_at(data: bytes) -> Look | None:
    try:
        with open_image(data) as image:
            size, mode = image.size, image.mode
            image.draft(None, (256, 256))
            rgb = image.convert("RGB")
    except Exception:
        return None
    some = rgb.resize((min(128, rgb.width), min(128, rgb.height)), Image.Resampling.NEAREST)
    pixels = np.asarray(some).astype(np.int32).reshape(-1, 3)
    counts = np.sort(np.unique(pixels @ (1 << 16, 1 << 8, 1), return_counts=True)[1])
    has_many = counts[-_FEW_COLOURS:].sum() < _MOST_COVERED * len(pixels)
    outline = np.asarray(rgb.convert("F").resize((16, 16), Image.Resampling.BOX), np.float64)
    is_grey = bool((pixels == pixels[:, :1]).all())
    return Look(size, is_grey, bool(has_many) and mode[0] not in "PIF1", outline.ravel())
