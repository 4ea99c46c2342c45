"""This module has `check_finite`, which names the field that holds a NaN or an infinity."""

import cmath
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from zmqloader._fetch.collate import is_namedtuple


def require_finite(value: Any, name: str) -> None:
    """Raise ValueError if anything in `value` is not finite. The error calls `value` by `name`."""
    for path, leaf in _leaves(value, name, set()):
        nans, infinities = _count(leaf)
        if nans or infinities:
            raise ValueError(f"{path} is not finite: it holds {nans} NaN and {infinities} Inf")


def _leaves(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield each float, array and tensor inside `value`, with its path. `seen` stops cycles."""
    if isinstance(value, float | complex | np.ndarray | np.generic) or _is_tensor(value):
        yield path, value
    elif id(value) not in seen:
        seen.add(id(value))
        for step, part in parts_of(value):
            yield from _leaves(part, path + step, seen)
        seen.discard(id(value))


def parts_of(value: Any) -> list[tuple[str, Any]]:
    """Return the items or attributes of `value`, each with the text that it adds to a path."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if is_namedtuple(value):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=True)]
    if isinstance(value, list | tuple):
        return [(f"[{position}]", item) for position, item in enumerate(value)]
    if isinstance(value, type | ModuleType):
        return []
    if dataclasses.is_dataclass(value):
        return [(f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _count(leaf: Any) -> tuple[int, int]:
    """Return the number of NaNs and the number of infinities."""
    if isinstance(leaf, float | complex):
        return int(cmath.isnan(leaf)), int(cmath.isinf(leaf))
    if isinstance(leaf, np.ndarray | np.generic):
        if leaf.dtype.kind not in "fc" or np.isfinite(leaf).all():
            return 0, 0
        return int(np.isnan(leaf).sum()), int(np.isinf(leaf).sum())
    if not (leaf.is_floating_point() or leaf.is_complex()):
        return 0, 0
    if leaf.is_sparse:
        leaf = leaf.coalesce()
    if leaf.is_nested or leaf.layout is not sys.modules["torch"].strided:
        leaf = leaf.values()
    if leaf.element_size() == 1:  # torch has few operations for float8
        leaf = leaf.float()
    return (0, 0) if leaf.isfinite().all() else (int(leaf.isnan().sum()), int(leaf.isinf().sum()))
