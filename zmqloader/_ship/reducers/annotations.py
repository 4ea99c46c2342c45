"""This module pickles annotations, and the type variables and aliases in them.

From Python 3.14 an annotation is computed on first use, and may name what is never defined. A
worker gets the computed values, with a forward reference for each such name.
"""

import sys
import types
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from zmqloader._codec.pickling import look_up
from zmqloader._ship.places import is_importable

if sys.version_info >= (3, 14):
    import annotationlib
else:
    annotationlib: Any = None

# Python keeps these in a class. The function refers to the whole of the class's namespace.
CLASS_RECORDS = "__annotate_func__", "__annotations_cache__"
_RECORDS = {*CLASS_RECORDS, "__annotate__"}  # A wrapper of a function has the last one.
# Such a reference holds the globals of its owner.
FORWARD_REFERENCES: tuple[type, ...] = (annotationlib.ForwardRef,) if annotationlib else ()
_VARIABLES = "TypeVar", "ParamSpec", "TypeVarTuple"
_STARS = {"ParamSpec": "**", "TypeVarTuple": "*"}


def annotations_of(owner: Any) -> Any:
    """Return the annotations of a function, or those that a class has itself."""
    if annotationlib:
        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return vars(owner).get("__annotations__") if isinstance(owner, type) else owner.__annotations__


def as_before_3_14(owner: Any, members: Iterable[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
    """Give a class's or an object's members, with `__annotations__` for what computes those."""
    if not annotationlib:
        return members
    kept, records = [], []
    for name, value in members:
        if name in _RECORDS:
            records.append(value)
        else:
            kept.append((name, value))
    if any(one is not None for one in records):
        with suppress(Exception):  # An annotation may be any expression.
            is_class = issubclass(type(owner), type)
            computed = annotations_of(owner) if is_class else _compute(records[0])
            kept.append(("__annotations__", computed))
    return kept


def with_computed_annotations(function: types.FunctionType) -> types.FunctionType:
    """Return the function, or a copy of it if reading its `__annotations__` would fail."""
    with suppress(NameError, AttributeError):
        function.__annotations__  # noqa: B018
        return function
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in "name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict":
        setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
    copy.__annotations__ = annotations_of(function)
    return copy


def is_annotator(value: Any) -> bool:
    """Return True for a function that Python has made to compute annotations."""
    is_function = annotationlib and type(value) is types.FunctionType
    return bool(is_function and value.__code__.co_name == "__annotate__")


def reduce_annotator(function: Any) -> Any:
    """Reduce such a function. A wrapper like `lru_cache` keeps one as an attribute."""
    return _Annotator, (), {"computed": _compute(function)}


def _compute(annotate: Any) -> Any:
    return annotationlib.call_annotate_function(annotate, annotationlib.Format.FORWARDREF)


class _Annotator:
    """Stands in for that function in a worker."""

    computed: dict[str, Any]

    def __call__(self, form: int) -> Any:
        is_text = form == annotationlib.Format.STRING
        return annotationlib.annotations_to_string(self.computed) if is_text else {**self.computed}


def reduce_hint(value: Any) -> Any:
    """Reduce what pickle would send by a name that a worker lacks, or return NotImplemented."""
    kind: Any = type(value)
    if kind in FORWARD_REFERENCES:
        return partial(kind, module=value.__forward_module__), (value.__forward_arg__,)
    if kind.__module__ != "typing":
        return NotImplemented
    if kind.__name__ in ("ParamSpecArgs", "ParamSpecKwargs"):
        return kind, (value.__origin__,)
    if kind.__name__ not in (*_VARIABLES, "NewType", "TypeAliasType"):
        return NotImplemented
    name, module = value.__name__, value.__module__
    if is_importable(module) and look_up(module, name) is value:
        return NotImplemented
    if kind.__name__ == "NewType":
        return kind, (name, value.__supertype__), {"__module__": module}
    if kind.__name__ == "TypeAliasType":
        stars = [_STARS.get(type(one).__name__, "") + one.__name__ for one in value.__type_params__]
        # The value comes later, because it may contain the alias itself.
        box: list[Any] = []
        state = box, _read(value, "__value__", Any)
        return _make_alias, (name, module, stars, box), state, None, None, _fill_alias
    options = {
        option: _read(value, f"__{option}__", None)
        for option in ("bound", "covariant", "contravariant")
    }
    options = {option: given for option, given in options.items() if given}
    if sys.version_info >= (3, 13) and value.has_default():
        options["default"] = _read(value, "__default__", Any)
    return partial(kind, **options), (name, *_read(value, "__constraints__", ()))


def _read(hint: Any, name: str, otherwise: Any) -> Any:
    """Return a part of a hint. It may be computed only now, from a name that is not defined."""
    with suppress(NameError, AttributeError):
        return getattr(hint, name)
    return otherwise


def _make_alias(name: str, module: str, parameters: list[str], box: list[Any]) -> Any:
    """Run a `type` statement, as nothing else makes an alias whose value is computed later."""
    namespace = {"__name__": module, "__box__": box}
    brackets = f"[{', '.join(parameters)}]" if parameters else ""
    exec(f"type {name}{brackets} = __box__[0]", namespace)
    return namespace[name]


def _fill_alias(_alias: Any, state: tuple[list[Any], Any]) -> None:
    state[0].append(state[1])
