"""This module keeps the identity of each NaN, which pickle does not keep for any float.

A NaN equals nothing, so `x is np.nan`, `x in [np.nan]` and `labels[np.nan]` all rest on identity.
"""

import math
import struct

import numpy as np

_NAME = struct.Struct("<dq")  # A NaN's bits, and its number among those of the job.


class NanNames:
    """Gives each NaN of one job a name, and gives back one NaN for each name."""

    def __init__(self) -> None:
        self._names: dict[int, bytes] = {}
        self._nans: dict[bytes, float] = {}
        for nan in np.nan, math.nan:
            self.name_of(nan)

    def name_of(self, nan: float) -> bytes:
        name = self._names.get(id(nan))
        if name is None:
            name = self._names[id(nan)] = _NAME.pack(nan, len(self._names))
            self._nans[name] = nan
        return name

    def find(self, name: bytes) -> float:
        if name not in self._nans:
            self._nans[name] = _NAME.unpack(name)[0]
        return self._nans[name]
