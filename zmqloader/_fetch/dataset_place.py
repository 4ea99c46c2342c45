"""This module saves and restores an iterable dataset while nothing is reading it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from zmqloader._fetch.stream_parts import (
    CarriedValues,
    HuggingFaceStreams,
    has_incomplete_state,
    is_hugging_face_stream,
)
from zmqloader._store.records import deserialize, serialize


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
