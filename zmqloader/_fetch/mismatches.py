"""This module finds the field and the samples that made a batch's collation fail.

It runs only after the failure. A `collate_fn` may accept some differences, as when it pads, so the
differences that the error's own text points to are preferred to the others.
"""

import dataclasses
import numbers
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from zmqloader._codec.failures import add_context
from zmqloader._fetch.collate import is_namedtuple

_MOST_FIELDS = _MOST_SAMPLES = 3
_MAX_DEPTH = 16

Column = dict[int, Any]  # one field's values, by the position of their sample in the batch


class _Mismatch(NamedTuple):
    """One way in which a field differs between samples, or is unfit in all of them."""

    path: str
    traits: dict[int, str]  # by position, such as "has shape (4, 2)"
    is_blamed: bool  # The error's text points to it.


def name_mismatches(error: Exception, samples: Any, name: Callable[[int], str]) -> None:
    """Add to a collation error how the samples differ. `name` names the sample at a position."""
    with suppress(Exception):  # The samples may be of any class, and the error matters more.
        if isinstance(samples, list | tuple) and samples:
            found = list(_compare("sample", dict(enumerate(samples)), error, 0))
            chosen = [mismatch for mismatch in found if mismatch.is_blamed] or found
            lines = [_describe(mismatch, name) for mismatch in chosen[:_MOST_FIELDS]]
            if len(chosen) > _MOST_FIELDS:
                lines.append(f"There are {len(chosen) - _MOST_FIELDS} more such differences.")
            if lines:
                add_context(error, "\n".join(lines))


def _compare(path: str, column: Column, error: Exception, depth: int) -> Iterator[_Mismatch]:
    """Yield the mismatches in one field, and in the fields inside it."""
    text, first = str(error), next(iter(column.values()))

    def compare(trait: Callable[[Any], str], is_blamed: bool) -> Iterator[_Mismatch]:
        traits = {position: trait(value) for position, value in column.items()}
        if len(set(traits.values())) > 1:
            yield _Mismatch(path, traits, is_blamed)

    kinds = set(map(type, column.values()))
    if len(set(map(_family, column.values()))) > 1:
        names = "|".join(re.escape(kind.__name__) for kind in kinds)
        is_blamed = isinstance(error, TypeError | AttributeError | ValueError)
        yield from compare(_type, is_blamed or bool(re.search(rf"\b({names})\b", text)))
        if not all(map(_is_array, column.values())):
            return
    if _is_array(first):
        shapes = {str(list(value.shape))[1:-1] for value in column.values()}
        quoted = set(re.findall(r"[\[(]([\d, ]*?),?[\])]", text))
        is_blamed = len(shapes & quoted) > 1 or (not quoted and bool(re.search("shape|size", text)))
        yield from compare(lambda value: f"has shape {tuple(value.shape)}", is_blamed)
        is_blamed = bool(re.search(r"dtype|cast|promot|scalar type|found [<>|o]", text, re.I))
        yield from compare(lambda value: f"has dtype {value.dtype}", is_blamed)
        yield from compare(lambda v: f"is on {getattr(v, 'device', 'cpu')}", "device" in text)
        if all(f"found {value.dtype}" in text for value in column.values()):
            yield _Mismatch(path, dict.fromkeys(column, f"has dtype {first.dtype}"), True)
        return
    if len(kinds) == 1 and f"found {type(first)}" in text:
        yield _Mismatch(path, dict.fromkeys(column, _type(first)), True)
    if depth < _MAX_DEPTH:
        fields = {position: _fields(value) for position, value in column.items()}
        if _family(first) is Sequence:
            yield from compare(lambda value: f"has length {len(value)}", _blames_length(text))
        for step in dict.fromkeys(step for each in fields.values() for step in each):
            inner = {position: each[step] for position, each in fields.items() if step in each}
            if len(inner) < len(column) and _family(first) is not Sequence:
                traits = {at: "is present" if at in inner else "is missing" for at in column}
                is_blamed = isinstance(error, KeyError) and step == f"[{text}]"
                yield _Mismatch(path + step, traits, is_blamed)
            yield from _compare(path + step, inner, error, depth + 1)


def _blames_length(text: str) -> bool:
    return bool(re.search(r"should be of equal size|length|inhomogeneous|shorter|longer", text))


def _fields(value: Any) -> dict[str, Any]:
    """Return the fields of a container, by the text that each adds to a path."""
    if isinstance(value, Mapping):
        return {f"[{key!r}]": item for key, item in value.items()}
    if is_namedtuple(value):
        return {f".{name}": item for name, item in zip(value._fields, value, strict=True)}
    if isinstance(value, list | tuple):
        return {f"[{position}]": item for position, item in enumerate(value)}
    if dataclasses.is_dataclass(value):
        return {f".{field.name}": getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _family(value: Any) -> Any:
    """Return what the values that can be collated together have in common."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", np.ndarray)
    if isinstance(value, list | tuple):
        return Sequence
    families = tensor, np.ndarray, numbers.Number, Mapping
    return next((family for family in families if isinstance(value, family)), type(value))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | getattr(sys.modules.get("torch"), "Tensor", np.ndarray))


def _type(value: Any) -> str:
    return "is None" if value is None else f"is of type {type(value).__name__}"


def _describe(mismatch: _Mismatch, name: Callable[[int], str]) -> str:
    """Return a sentence that names the samples which differ from the most common kind."""
    groups: dict[str, list[int]] = {}
    for position, trait in mismatch.traits.items():
        groups.setdefault(trait, []).append(position)
    usual = max(groups, key=lambda trait: len(groups[trait]))
    subject = "The sample itself" if mismatch.path == "sample" else f"The field {mismatch.path}"
    odd = [(position, trait) for position, trait in mismatch.traits.items() if trait != usual]
    if not odd:
        return f"{subject} {usual} in every sample. Convert it, or pass a collate_fn that takes it."
    clauses = [f"{trait} in {name(position)}" for position, trait in odd[:_MOST_SAMPLES]]
    if len(odd) > _MOST_SAMPLES:
        clauses.append(f"differs in {len(odd) - _MOST_SAMPLES} more")
    others = groups[usual]
    where = name(others[0]) if len(others) == 1 else f"{len(others)} other samples"
    return f"{subject} {', and '.join(clauses)}, but {usual} in {where}."
