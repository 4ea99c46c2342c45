"""Looks for a line of the user's that makes a new generator with one seed for every sample."""

import fcntl
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Generator
from numbers import Integral
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np

from zmqloader._check.faults.results import Result, note
from zmqloader._ship.modules.user_code import is_library

T = TypeVar("T")

_LEAST_CALLS = 16  # in one process, which rules out a generator that is made on first use


def find_fixed_seeds(test: Generator[Result, None, T]) -> Generator[Result, None, T]:
    """Run a test, and watch the calls of `np.random.default_rng` in the forks that it makes."""
    with tempfile.TemporaryFile("w+b", buffering=0) as log:
        # Each fork has its own position in the file. A TemporaryFile ignores the mode "a".
        fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)
        with patch.object(np.random, "default_rng", _logging(np.random.default_rng, log.write)):
            outcome = yield from test
        log.seek(0)
        calls = Counter(tuple(json.loads(line)) for line in log.read().splitlines())
    often = {(place, seed) for (_, place, seed), count in calls.items() if count >= _LEAST_CALLS}
    for place, seed in sorted(often):
        if all(other == seed for _, where, other in calls if where == place):
            detail = (
                f"{place} calls np.random.default_rng({seed}) again and again. That suits a fixed "
                "table, but not noise or an augmentation."
            )
            yield note("samples get the same draws from a new generator", detail=detail)
    return outcome


def _logging(make: Callable[..., Any], write: Callable[[bytes], int]) -> Callable[..., Any]:
    def default_rng(seed: Any = None) -> Any:
        caller = sys._getframe(1)
        path = caller.f_code.co_filename
        if isinstance(seed, Integral) and not is_library(caller.f_globals.get("__name__"), path):
            call = os.getpid(), f"{os.path.basename(path)}:{caller.f_lineno}", int(seed)
            write(json.dumps(call).encode() + b"\n")
        return make(seed)

    return default_rng
