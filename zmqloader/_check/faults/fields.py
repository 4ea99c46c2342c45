"""Reduces a sample to a small summary of each field, so that many samples can be compared."""

import dataclasses
import enum
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from zmqloader._fetch.finite import parts_of

_MOST_FIELDS = 64
_MAX_DEPTH = 6
_NUMBERS = bool, int, float, complex, np.number, np.bool_


class Summary(NamedTuple):
    """What is kept of one field's value."""

    digest: int | None  # None if the value cannot be looked into
    size: int = 0  # its number of elements or characters
    is_array: bool = False
    fill: complex | None = None  # the number, if it is one or if all its elements are equal
    nans: int = 0
    infinities: int = 0  # Those of an additive mask, which has only 0 and -inf, do not count.
    names_maker: bool = False  # It equals the pid or the host name of the process that made it.


def summarize(value: Any, name: str) -> dict[str, Summary]:
    """Return a summary of each field by its path, which begins with `name`."""
    fields = _fields(value, name, 0)
    summaries = dict(islice(fields, _MOST_FIELDS))
    if next(fields, None):
        summaries[f"{name}[...]"] = Summary(None)
    return summaries


def _fields(value: Any, path: str, depth: int) -> Iterator[tuple[str, Summary]]:
    if (array := _as_array(value)) is not None:
        yield path, _summarize_array(array)
    elif isinstance(value, bytes | bytearray):
        yield path, Summary(xxhash.xxh3_64_intdigest(value), len(value))
    elif value is None or isinstance(value, str | int | os.PathLike | enum.Enum):
        text = str(value)
        digest = xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))
        yield path, Summary(digest, len(text), names_maker=text == socket.gethostname())
    elif depth < _MAX_DEPTH and (parts := _parts(value)) is not None:
        for step, part in parts:
            yield from _fields(part, path + step, depth + 1)
    else:
        yield path, Summary(None)


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    """Return a value's items or attributes, each with the text that it adds to a path."""
    if isinstance(value, np.ndarray):
        names = value.dtype.names
        return [(f"[{n!r}]", value[n]) for n in names] if names else [("", value.tolist())]
    if isinstance(value, Mapping | list | tuple):
        return parts_of(value)
    if hasattr(type(value), "to_dict") and not dataclasses.is_dataclass(value):
        return [("", value.to_dict())]  # as for a row of pandas, or a graph of PyG
    return parts_of(value) or None


def _as_array(value: Any) -> NDArray[Any] | None:
    """Return a number, a list of numbers, a tensor or an image as an array, or else None."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().as_subclass(torch.Tensor) if not value.is_nested else value
        if tensor.is_nested or tensor.layout is not torch.strided:
            tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        if tensor.is_quantized or (tensor.is_floating_point() and tensor.element_size() < 4):
            tensor = tensor.dequantize() if tensor.is_quantized else tensor.float()
        value = tensor.numpy(force=True)
    is_numbers = type(value) is list and all(isinstance(item, _NUMBERS) for item in value)
    if is_numbers or isinstance(value, _NUMBERS) or hasattr(type(value), "__array_interface__"):
        array = np.asarray(value)
        return array if array.dtype.kind in "biufc" else None
    return None


def _summarize_array(array: NDArray[Any]) -> Summary:
    flat = np.ascontiguousarray(array).reshape(-1)
    digest = xxhash.xxh3_64(f"{array.dtype}{array.shape}".encode())
    digest.update(flat.view(np.uint8).data)
    fill = flat[0].item() if flat.size and (flat == flat[0]).all() else None
    nans = infinities = 0
    if flat.dtype.kind in "fc" and not np.isfinite(flat).all():
        is_mask = flat.size > 1 and ((flat == 0) | (flat == -np.inf)).all()
        nans, infinities = int(np.isnan(flat).sum()), 0 if is_mask else int(np.isinf(flat).sum())
    return Summary(
        digest.intdigest(), flat.size, array.ndim > 0, fill, nans, infinities, fill == os.getpid()
    )
