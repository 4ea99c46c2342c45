"""This module saves what an iterable dataset's `state_dict` does not tell about its next epoch.

`CarriedValues` is for a dataset that has no state. `HuggingFaceStreams` makes up for the ways in
which the state of a Hugging Face stream differs from what torchdata's protocol promises.
`Attributes` takes back the generators that a dataset has made while it was read on trial.
"""

import operator
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from zmqloader._fetch.generators import find_generators
from zmqloader._fetch.object_graph import find_objects

_SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"
_MOST_PARTS_IN_A_LIST = 64
_MAX_DEPTH = 16
_LONGEST_CARRIED_LIST = 100_000  # A longer one would make every state large.
_LARGEST_CARRIED_ARRAY = 16 << 20  # in bytes, because a copy is kept


def has_incomplete_state(dataset: Any) -> bool:
    """Return True for a shuffled Hugging Face stream, whose state leaves out its buffer."""
    return "datasets" in sys.modules and bool(
        find_objects({"dataset": dataset}, lambda value: type(value).__name__ == _SHUFFLE_BUFFER)
    )


def is_hugging_face_stream(value: Any) -> bool:
    kind = getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ())
    return issubclass(type(value), kind) and hasattr(value, "_starting_state_dict")


class HuggingFaceStreams:
    """The Hugging Face streams inside a dataset.

    Such a stream starts from the state that it was last given, in every epoch that has the state's
    number. Its `state_dict` shows neither that state nor a new number until it has been read.
    """

    def __init__(self, dataset: Any) -> None:
        self.by_path: dict[str, Any] = {}
        if "datasets" in sys.modules:
            self.by_path = find_objects({"dataset": dataset}, is_hugging_face_stream)
        self._loaded: list[tuple[Any, Any]] = []  # each stream, with a state that it is to use once

    def save(self) -> dict[str, Any]:
        return {path: (one.epoch, one._starting_state_dict) for path, one in self.by_path.items()}

    def load(self, saved: Mapping[str, Any]) -> None:
        for path in saved.keys() & self.by_path.keys():
            epoch, start = saved[path]
            self.by_path[path].set_epoch(epoch)
            self.by_path[path].load_state_dict(start)

    @contextmanager
    def loaded_for_one_epoch(self) -> Iterator[None]:
        """Take back the states that the block loads, so that only `next_sample` uses them."""
        before = [(one, one._starting_state_dict) for one in self.by_path.values()]
        yield
        self._loaded = _swap_starts(before)

    def forget_loaded(self) -> None:
        self._loaded = []

    def next_sample(self, samples: Iterator[Any]) -> Any:
        """Return `next(samples)`. A stream that starts meanwhile does so from its loaded state."""
        if not self._loaded:
            return next(samples)
        # A stream makes a new `_state_dict` as it starts.
        progress = [one._state_dict for one, _ in self._loaded]
        usual = _swap_starts(self._loaded)
        try:
            return next(samples)
        finally:
            pairs = zip(_swap_starts(usual), progress, strict=True)
            self._loaded = [(one, start) for (one, start), old in pairs if one._state_dict is old]


def _swap_starts(starts: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Give each stream its state to start from, and return the streams with the ones they had."""
    before = [(one, one._starting_state_dict) for one, _ in starts]
    for one, start in starts:
        one.load_state_dict(start)
    return before


class CarriedValues:
    """The counters and the lists that a dataset without a state takes from one epoch to the next.

    A typical one adds 1 to `self.epoch`, or shuffles `self.files` in place. Only what has changed
    since this object was made is saved, and a list is saved as the new order of its first items.
    A numpy array counts as a list of its rows.
    """

    def __init__(self, dataset: Any) -> None:
        # Each path has the attributes of the value's owner, the value's name, and its first value.
        self._first: dict[str, tuple[dict[str, Any], str, Any]] = {}
        self._visit("", dataset, set(), 0)

    def save(self) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for path, (attributes, name, first) in self._first.items():
            value: Any = attributes.get(name)
            if type(value) is not type(first):
                continue
            if type(value) is int:
                if value != first:
                    changes[path] = value
            elif _has_changed(value, first):
                positions = {key: position for position, key in enumerate(_item_keys(first))}
                with suppress(KeyError):  # New items cannot be made again.
                    changes[path] = np.array([positions[k] for k in _item_keys(value)], np.uint32)
        return changes

    def load(self, changes: Mapping[str, Any]) -> None:
        for path in changes.keys() & self._first.keys():
            (attributes, name, first), change = self._first[path], changes[path]
            if type(first) is int and type(change) is int:
                attributes[name] = change
            elif type(first) is type(attributes.get(name)) and type(change) is not int:
                with suppress(IndexError):  # Other data is refused once its samples are compared.
                    attributes[name] = _reordered(attributes[name], first, change)

    def undo(self) -> None:
        """Give each changed value the one that it had at first."""
        firsts = {path: self._first[path][2] for path in self.save()}
        self.load({path: v if type(v) is int else range(len(v)) for path, v in firsts.items()})

    def _visit(self, path: str, part: Any, seen: set[int], depth: int) -> None:
        """Note the values of `part` and of the iterables in it. Of others, note only `epoch`."""
        kind = type(part)
        if id(part) in seen or depth > _MAX_DEPTH or is_hugging_face_stream(part):
            return
        seen.add(id(part))
        if kind in (list, tuple):
            for position, item in enumerate(part[:_MOST_PARTS_IN_A_LIST]):
                self._visit(f"{path}[{position}]", item, seen, depth + 1)
            return
        try:
            attributes = object.__getattribute__(part, "__dict__")
        except AttributeError:
            return
        is_iterable = hasattr(kind, "__iter__")
        if type(attributes) is not dict:
            return
        for name in list(attributes) if is_iterable else attributes.keys() & {"epoch"}:
            value = attributes[name]
            is_list = _is_short_list(value)
            # The counters of torch's DataPipes belong to their iterators.
            if (is_list or type(value) is int) and not kind.__module__.startswith("torch."):
                self._first[f"{path}.{name}"] = attributes, name, value.copy() if is_list else value
            self._visit(f"{path}.{name}", value, seen, depth + 1)


def _is_short_list(value: Any) -> bool:
    is_array = type(value) is np.ndarray and value.ndim and value.nbytes <= _LARGEST_CARRIED_ARRAY
    return bool(is_array or type(value) is list) and 0 < len(value) <= _LONGEST_CARRIED_LIST


def _has_changed(items: Any, first: Any) -> bool:
    if type(items) is list:
        return len(items) != len(first) or any(map(operator.is_not, items, first))
    is_alike = items.ndim == first.ndim and items.dtype == first.dtype
    return bool(is_alike and items.tobytes() != first.tobytes())


def _reordered(items: Any, first: Any, order: Any) -> Any:
    """Return the `first` items in that order: in `items` if possible, as others may refer to it."""
    if type(items) is list:
        items[:] = [first[position] for position in order]
    elif type(items) is np.ndarray:
        rows = first[np.asarray(order)]
        if items.shape != rows.shape or not items.flags.writeable:
            return rows
        items[:] = rows
    return items


def _item_keys(items: Any) -> Iterator[Any]:
    """Return what tells each item from the others. The bytes of an object array are addresses."""
    if type(items) is list:
        return map(id, items)
    return (items[row : row + 1].tobytes() for row in range(len(items)))


class Attributes:
    """The attributes that the objects inside `roots` have now."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._copies: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        find_objects(roots, self._note)

    def take_back(self, generators: list[Any]) -> None:
        """Put back all the attributes of each object that has gained one of these generators."""
        wanted = set(map(id, generators))
        for attributes, before in self._copies:
            gained = [one for name, one in attributes.items() if one is not before.get(name)]
            found = (find_generators({"": one}).values() for one in gained)
            if any(wanted.intersection(map(id, some)) for some in found):
                attributes.clear()
                attributes.update(before)

    def _note(self, value: Any) -> bool:
        with suppress(AttributeError):
            attributes = (
                value if type(value) is dict else object.__getattribute__(value, "__dict__")
            )
            if type(attributes) is dict and len(attributes) <= _LONGEST_CARRIED_LIST:
                self._copies.append((attributes, attributes.copy()))
        return False
