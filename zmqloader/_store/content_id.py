"""Computes a store's content id, which does not depend on how its samples are divided into parts.

A run of samples has a digest: the polynomial whose coefficients are the samples' own digests. The
digest of two runs together follows from theirs, so stores are joined without reading a sample.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from zmqloader._store import payloads
from zmqloader._store.manifest import PartEntry

_MODULUS = 2**127 - 1
_BASE = 0x5851F42D4C957F2D14057B7EF767814F


def with_sample(digest: int, sample_digest: int) -> int:
    """Return the digest of a run that has grown by one sample. An empty run has the digest 0."""
    return (digest * _BASE + sample_digest) % _MODULUS


def content_id(classes: Sequence[str], parts: Sequence[PartEntry]) -> str:
    """Return the id of the store that has these classes and parts."""
    if len(parts) == 1 and parts[0].version == 1:
        return parts[0].digest
    runs: list[list[Any]] = []
    for part in parts:
        digest = int(part.digest, 16)
        if part.version > 1 and runs and runs[-1][:2] == [part.version, part.labels]:
            runs[-1][2] += part.samples
            runs[-1][3] = (runs[-1][3] * pow(_BASE, part.samples, _MODULUS) + digest) % _MODULUS
        else:
            runs.append([part.version, part.labels, part.samples, digest])
    listed = [[*run[:3], f"{run[3]:x}"] for run in runs]
    return hashlib.sha256(payloads.pack([classes, listed])).hexdigest()
