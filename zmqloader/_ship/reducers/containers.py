"""This module copies instances of subclasses of dict and list without running their methods.

Pickle fills such an object through its own `__setitem__` or `append`, and may call its `__init__`.
That repeats whatever those do to an item, and it parts an object from a `__dict__` that is itself.
"""

import copyreg
import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from zmqloader._codec.pickling import PICKLING_METHODS

_STANDARD = OrderedDict, defaultdict, Counter, dict, list
_OWN_WAY = PICKLING_METHODS | {"__getnewargs__", "__getnewargs_ex__"}
_CALLED_TO_FILL = {"__new__", "__setitem__", "append", "extend", "__getattribute__"}
_NEW_OBJECT = copyreg.__newobj__  # type: ignore[attr-defined]


def rule_for_container(kind: type) -> Callable[[Any], Any] | None:
    """Return how to reduce the instances of a class, or None to leave them to pickle."""
    if not issubclass(kind, dict | list) or any(kind is base for base in _STANDARD):
        return None
    added = [vars(base) for base in kind.__mro__[:-1] if base not in _STANDARD]
    if any(map(_has_own_way, added)):
        return None
    slots = {
        name: slot
        for base in reversed(kind.__mro__)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType and name not in ("__dict__", "__weakref__")
    }
    base = next(base for base in (OrderedDict, dict, list) if issubclass(kind, base))
    pickle_can_fill = not slots and all(map(_CALLED_TO_FILL.isdisjoint, added))
    return partial(_reduce, base, slots, pickle_can_fill, (kind,))


def _has_own_way(attributes: Any) -> bool:
    """Return True for a class that says how to pickle it, or may keep state out of sight."""
    is_compiled = type(attributes.get("__new__")) is types.BuiltinFunctionType
    hides_attributes = type(attributes.get("__dict__")) is property
    return is_compiled or hides_attributes or not _OWN_WAY.isdisjoint(attributes)


def _reduce(
    base: Any, slots: dict[str, Any], pickle_can_fill: bool, only_kind: Any, value: Any
) -> Any:
    kind = type(value)
    attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
    if attributes is not value and not attributes:
        attributes = None
        if pickle_can_fill:  # That is faster.
            if base is list:
                return _NEW_OBJECT, only_kind, None, list.__iter__(value)
            return _NEW_OBJECT, only_kind, None, None, iter(base.items(value))
    items = list.copy(value) if base is list else dict(base.items(value))
    state: tuple[Any, ...] = items, attributes
    for name, slot in slots.items():
        with suppress(AttributeError):  # The slot is empty.
            state += ((name, slot.__get__(value)),)
    return _new, only_kind, state, None, None, _fill


def _new(kind: Any) -> Any:
    base: Any = list if issubclass(kind, list) else dict
    return base.__new__(kind)


def _fill(value: Any, state: Any) -> None:
    items, attributes, *slots = state
    if issubclass(type(value), OrderedDict):
        for key, item in items.items():
            OrderedDict.__setitem__(value, key, item)
    elif type(items) is list:
        list.extend(value, items)
    else:
        dict.update(value, items)
    if attributes is not None:
        object.__setattr__(value, "__dict__", attributes)
    for name, item in slots:
        object.__setattr__(value, name, item)
