"""Describes which data a dataset is put together from, so that a state is refused on other data.

No sample is made. The description leaves out the names of the user's wrappers and attributes.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any, TypedDict

import numpy as np
import torch
import xxhash
from torch.utils.data import ChainDataset, ConcatDataset, StackDataset, Subset

from zmqloader._trainer.resume.data_values import hash_of_values

_MOST_FACTS = 64  # The rest are joined into one, to keep a state small.
_MAX_DEPTH = 32


class DataIdentity(TypedDict):
    """Facts about a dataset's parts, in their order. Saved states hold the keys."""

    parts: list[str]  # those that are reached through torch's own classes
    wrapped: list[str]  # those inside any other class, which may open them only when it needs them
    values: list[str]  # what the tables among the `parts` hold


def store_id(dataset: Any) -> str | None:
    """Return the content id of a StoreDataset's store, or None for any other value."""
    is_store = hasattr(type(dataset), "_zmqloader_batch")
    manifest = getattr(dataset, "_manifest", None) if is_store else None
    return manifest and manifest.content_id


def identify_data(dataset: Any) -> DataIdentity:
    facts = list(_facts(dataset, False, (), set()))
    hashes = filter(None, map(hash_of_values, _tables(dataset, 0)))
    return DataIdentity(
        parts=_shortened([fact for fact, is_wrapped in facts if not is_wrapped]),
        wrapped=_shortened([fact for fact, is_wrapped in facts if is_wrapped]),
        values=_shortened([f"values that hash to {one}" for one in hashes]),
    )


def data_mismatch(before: DataIdentity, now: DataIdentity) -> str:
    """Describe the first difference between two identities, or return ""."""
    pairs = list(zip_longest(before["parts"], now["parts"], fillvalue="nothing"))
    fewer, more = sorted([before["wrapped"], now["wrapped"]], key=len)
    rest = iter(more)
    if not all(fact in rest for fact in fewer):
        pairs += zip(before["wrapped"], now["wrapped"], strict=False)
    if len(before["values"]) == len(now["values"]):  # The same data may be in another class now.
        pairs += zip(before["values"], now["values"], strict=True)
    return next((f"where the dataset had {a}, it now has {b}" for a, b in pairs if a != b), "")


def _facts(
    dataset: Any, is_wrapped: bool, outer: tuple[int, ...], searched: set[int]
) -> Iterator[tuple[str, bool]]:
    """Yield each fact, and whether it is inside a wrapper. `outer` has its owners' ids."""
    if id(dataset) in outer or len(outer) > _MAX_DEPTH:
        return
    outer, kind = (*outer, id(dataset)), type(dataset)
    if store := store_id(dataset):
        yield f"the store with the content id {store}", is_wrapped
    elif issubclass(kind, Subset) and {"dataset", "indices"} <= vars(dataset).keys():
        yield f"a Subset whose indices hash to {_hash_indices(dataset.indices)}", is_wrapped
        yield from _facts(dataset.dataset, is_wrapped, outer, searched)
    elif issubclass(kind, ConcatDataset | ChainDataset | StackDataset) and (
        parts := _listed(vars(dataset).get("datasets"))
    ):
        ends = [0, *vars(dataset).get("cumulative_sizes", ())]
        for number, part in enumerate(parts):
            size = (
                f" of {ends[number + 1] - ends[number]} samples" if number + 1 < len(ends) else ""
            )
            yield f"a {type(part).__name__}{size}", is_wrapped
            yield from _facts(part, is_wrapped, outer, searched)
    elif id(dataset) not in searched:
        searched.add(id(dataset))
        for value in _attributes(dataset):
            # A container holds either datasets or samples, and its first item tells which.
            items = [value] if _has_samples(value) else _listed(value, 1)
            if items and _has_samples(items[0]):
                for part in items if items[0] is value else _listed(value):
                    yield from _facts(part, True, outer, searched)


def _tables(dataset: Any, depth: int) -> Iterator[Any]:
    """Yield the datasets inside torch's own classes. A wrapper's may be caches, which change."""
    if depth > _MAX_DEPTH:
        return
    if issubclass(type(dataset), Subset):
        yield from _tables(vars(dataset).get("dataset"), depth + 1)
    elif issubclass(type(dataset), ConcatDataset | ChainDataset | StackDataset):
        for part in _listed(vars(dataset).get("datasets")):
            yield from _tables(part, depth + 1)
    elif depth or not isinstance(dataset, list | np.ndarray):  # A loop may shuffle these in place.
        yield dataset


def _attributes(value: Any) -> list[Any]:
    with suppress(AttributeError):
        return list(object.__getattribute__(value, "__dict__").values())
    return []


def _has_samples(value: Any) -> bool:
    """Return True for an object that may be a dataset, or a wrapper round one."""
    kind = type(value)
    is_readable = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    return is_readable and bool(_attributes(value)) and not issubclass(kind, torch.nn.Module)


def _listed(container: Any, most: int | None = None) -> list[Any]:
    """Return the values in a built-in container. Any other iterable might be used up."""
    if type(container) is dict:
        return list(islice(container.values(), most))
    return list(container[:most]) if type(container) in (list, tuple) else []


def _hash_indices(indices: Any) -> str:
    """Return the same hash for the same numbers, whichever kind of sequence holds them."""
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(indices, range):
            indices = np.arange(indices.start, indices.stop, indices.step)
        numbers = indices.cpu() if isinstance(indices, torch.Tensor) else indices
        return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(numbers, "<i8").data)
    return _hash([index for index in _listed(indices) if isinstance(index, str | int)])


def _shortened(facts: list[str]) -> list[str]:
    rest = facts[_MOST_FACTS:]
    return facts[:_MOST_FACTS] + ([f"further parts that hash to {_hash(rest)}"] if rest else [])


def _hash(values: Sequence[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(values).encode())
