"""This module makes a job's sets iterate in a worker as they do in the trainer.

The order of a set of strings depends on the interpreter's random hash seed, and a dataset may
number its classes by that order. So a worker gets a subclass of set that remembers the order.

Each rank has another order. The pickle has the items sorted, so that ranks still share it, and the
orders travel with each trainer's ProcessSettings.
"""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from zmqloader._ship.reducers.arrays import Call

_MOST_SORTED = 1 << 20  # Sets beyond this many items in all have their order in the pickle.

# In a worker, this is the `positions` of the trainer's SetOrders.
trainers_positions = array("I")


class SetOrders:
    """Says how to pickle the sets of one job."""

    def __init__(self) -> None:
        # For each set in turn, and for each item in the set's order, its position among the sorted.
        self.positions = array("I")

    def stand_in(self, original: set[Any] | frozenset[Any]) -> Call | None:
        """Return what to pickle in place of a set, or None if it would keep its order anyway."""
        items, start = list(original), None
        kinds = set(map(type, items))
        if kinds == {int} and list(set(items)) == items:
            return None
        if kinds <= {str, bytes, tuple} and len(self.positions) + len(items) <= _MOST_SORTED:
            with suppress(TypeError):  # They cannot be compared.
                items, start = sorted(items), len(self.positions)
                position_of = {item: position for position, item in enumerate(items)}
                self.positions.extend(position_of[item] for item in original)
        return Call(_rebuild, type(original) is frozenset, tuple(items), start)


class _InTrainersOrder:
    """Iterates over the items that a set came with in the trainer's order, and then any others."""

    _plain: Any  # set or frozenset
    _items: tuple[Any, ...] = ()
    _start: int | None = (
        None  # of this set in `trainers_positions`, or None if `_items` is in order
    )

    def __iter__(self: Any) -> Iterator[Any]:
        items, count = self._items, 0
        is_sorted = self._start is not None and len(trainers_positions) > 0
        for position in range(len(items)):
            item = items[trainers_positions[self._start + position] if is_sorted else position]
            if item in self:
                count += 1
                yield item
        if count < len(self):
            yield from self.difference(items)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._plain, (list(self),)

    def __repr__(self) -> str:
        text = "{" + ", ".join(map(repr, self)) + "}" if any(True for _ in self) else ""
        return text if text and self._plain is set else f"{self._plain.__name__}({text})"


class _Set(_InTrainersOrder, set[Any]):
    """A set from the trainer."""

    _plain = set
    _to_pop: Iterator[Any] = iter(())

    def pop(self) -> Any:
        """Remove the first item, as a set does. The next call goes on from there."""
        for _ in range(2):
            for item in self._to_pop:
                if item in self:
                    self.remove(item)
                    return item
            self._to_pop = iter(list(self))
        return super().pop()


class _FrozenSet(_InTrainersOrder, frozenset[Any]):
    """A frozenset from the trainer."""

    _plain = frozenset


def _rebuild(is_frozen: bool, items: tuple[Any, ...], start: int | None) -> Any:
    rebuilt = _FrozenSet(items) if is_frozen else _Set(items)
    rebuilt._items, rebuilt._start = items, start
    return rebuilt
