"""This module saves and restores an iterable dataset while the loop is not reading it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from zmqloader._base.errors import warn
from zmqloader._fetch.generators import find_generators, states_of
from zmqloader._fetch.stream.parts import (
    Attributes,
    CarriedValues,
    HuggingFaceStreams,
    has_incomplete_state,
    is_hugging_face_stream,
)
from zmqloader._store.records import deserialize, serialize

_MOST_TRIAL_BATCHES = 16


def is_stateful(value: Any) -> bool:
    """Return True if the value's class has `state_dict` and `load_state_dict`.

    Only the class counts, because a wrapper that forwards attributes would return the state of the
    object inside it as if that were its own.
    """
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class DatasetPlace:
    """Saves and restores where an iterable dataset will start when `iter()` is next called."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.hugging_face = HuggingFaceStreams(dataset)
        self.has_incomplete_state = has_incomplete_state(dataset)
        self.has_state = is_stateful(dataset) and not self.has_incomplete_state
        # Reading leaves the last position in a dataset's state. Some datasets go on from there and
        # some start over, so to restore the place of such a dataset, that reading is done again.
        self.needs_history = self.has_state and not is_hugging_face_stream(dataset)
        self.carried = CarriedValues(None if self.has_state else dataset)

    def save(self) -> dict[str, Any]:
        saved = {"hugging_face": self.hugging_face.save(), "carried": self.carried.save()}
        return {**saved, "state": self._state()}

    def load(self, saved: Mapping[str, Any]) -> None:
        self.hugging_face.load(saved["hugging_face"])
        self.carried.load(saved.get("carried", {}))
        if saved.get("state") and self.has_state and saved["state"] != self._state():
            self.dataset.load_state_dict(deserialize(saved["state"]))

    def changes_to(self, saved: Mapping[str, Any]) -> dict[Any, Any]:
        """Return the entries of the dataset's own state that have other values in `saved`."""
        wanted, now = (deserialize(one) if one else None for one in (saved["state"], self._state()))
        if not (isinstance(wanted, dict) and isinstance(now, dict)):
            return {}
        return {
            key: one for key, one in wanted.items() if serialize(one) != serialize(now.get(key))
        }

    def _state(self) -> bytes:
        if self.has_state and not self.hugging_face.by_path:
            with suppress(Exception):  # Many datasets have no state until a worker reads them.
                return serialize(self.dataset.state_dict())
        return b""


def with_changes(saved: bytes, changes: dict[Any, Any]) -> bytes:
    """Return a stream's state or origin, with those entries of the dataset's own state replaced."""
    state = deserialize(saved)
    if "position" in state:
        state["iterator" if state["dataset"] is None else "dataset"].update(changes)
    elif own := state["place"]["state"]:
        state["place"]["state"] = serialize(deserialize(own) | changes)
    return serialize(state)


class LateGenerators:
    """Restores the saved generators that a dataset makes only once it is read.

    The dataset is read on trial until it has made them. `read` makes one batch and discards it.
    It returns False at the end of an epoch, and then goes on with the next.
    """

    def __init__(
        self, roots: dict[str, Any], saved: Mapping[str, Any], read: Callable[[], bool]
    ) -> None:
        self._roots, self._read = roots, read
        starts = tuple(f"[{name}]" for name, root in roots.items() if root is not None)
        self._saved = {path: state for path, state in saved.items() if path.startswith(starts)}
        self.missing = self._saved.keys() - find_generators(roots).keys() if self._saved else set()

    def make(self) -> None:
        """Have the dataset make the generators, or else warn. It must then be put back."""
        if not self._read_until_made():
            self._warn()

    def make_for_state(
        self, state: bytes, load: Callable[[bytes], None], save: Callable[[], bytes]
    ) -> None:
        """Do the same for a dataset that has been given `state`, and give it that state again.

        A dataset may draw as its iterator starts, as for a shuffle. With the saved generators it
        would then give other samples, so it is left to make them anew.
        """
        attributes, is_exact, is_as_saved = Attributes(self._roots), False, False
        with suppress(Exception):  # The loop will get the error when it comes to that sample.
            if self._read_until_made():
                is_as_saved = self._states() == serialize([self._saved[p] for p in self._paths()])
                load(state)
                is_exact = self._survives_loading(load, save)
        if not is_exact:
            found = find_generators(self._roots)
            attributes.take_back([found[path] for path in self.missing & found.keys()])
            if not is_as_saved or self.missing & find_generators(self._roots).keys():
                self._warn()
        load(state)

    def _read_until_made(self) -> bool:
        with suppress(Exception):
            for _ in range(_MOST_TRIAL_BATCHES):
                self._read()
                if self.missing <= find_generators(self._roots).keys():
                    return True
        return False

    def _survives_loading(self, load: Callable[[bytes], None], save: Callable[[], bytes]) -> bool:
        """Return True if a batch draws the same numbers whether or not a state was just loaded."""
        self._read_full_batch()
        state = save()
        self._read_full_batch()
        expected = self._states()
        load(state)
        self._read_full_batch()
        return self._states() == expected

    def _read_full_batch(self) -> None:
        if not self._read():
            self._read()

    def _paths(self) -> list[str]:
        return sorted(self.missing)

    def _states(self) -> bytes:
        states = states_of(find_generators(self._roots))
        return serialize([states[path] for path in self._paths()])

    def _warn(self) -> None:
        warn(
            f"the random generator {min(self.missing)} cannot be restored, because the "
            "IterableDataset makes it only while it is read. It may repeat its earlier draws. Save "
            "and restore it in the dataset's state_dict() and load_state_dict()."
        )
