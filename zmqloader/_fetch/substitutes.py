"""on_error="replace": which samples stand in for one that fails."""

import hashlib
import operator
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from zmqloader._fetch.seeding import BatchSeed

_TRIES = 16


def candidates(
    length: int, indices: Sequence[Any], position: int, seed: BatchSeed
) -> Iterator[Any]:
    """From a dataset of `length`, or if that is 0 from the batch.

    Any other sample might be one that the sampler leaves out, such as a validation sample.
    """
    if not length:
        others = [*indices[position + 1 :], *indices[:position]]
        yield from others[:_TRIES]
        return
    for attempt in range(_TRIES if length > 1 else 0):
        digest = hashlib.blake2b(seed.to_bytes() + b"%d %d" % (position, attempt), digest_size=8)
        step = 1 + int.from_bytes(digest.digest(), "big") % (length - 1)
        with suppress(TypeError):
            yield (operator.index(indices[position]) + step) % length


def summarize(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = "".join(traceback.format_exception_only(error)).strip()
    return f"{text[:500]} (at {frame.filename}:{frame.lineno})"
