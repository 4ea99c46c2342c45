"""This module carries an exception from a worker to the training loop, keeping its type."""

import pickle
import traceback
from contextlib import suppress
from typing import Any

from zmqloader._base.errors import PoolError
from zmqloader._codec import pickling
from zmqloader._wire.messages import Failed


class WorkerTraceback(Exception):
    """Holds a worker's traceback, as the cause of an error whose message cannot be extended."""


class _Verbatim(str):
    """A string whose repr is its own text.

    KeyError prints the repr of its argument, which would otherwise put a traceback on one line.
    """

    __repr__ = str.__str__


def describe_failure(ticket: int, error: BaseException, explanation: str) -> Failed:
    """Return the message in which a worker sends `error` and its traceback to the trainer."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    builtin = _builtin_base(type(error))
    text = traceback.format_exception_only(error)[0].partition(": ")[2].rstrip()
    _, arguments, *state = builtin.__reduce__(error)
    # These run from the most exact copy to the one most likely to load. The trainer uses the first
    # that it can load.
    candidates = (
        _Rebuilt(type(error), arguments, *state),
        error,
        _Rebuilt(type(error), (text,)),
        _Rebuilt(builtin, (f"{type(error).__name__}: {text}",)),
    )
    pickles = []
    for candidate in candidates:
        with suppress(Exception):
            pickles.append(pickling.dumps(candidate))
    return Failed(ticket, f"{explanation} The worker's traceback:\n{trace}", pickles)


def restore_failure(failed: Failed) -> BaseException:
    """Return the worker's exception with its traceback added, or a PoolError if no copy loads."""
    for candidate in failed.pickles:
        with suppress(Exception):
            error = pickle.loads(candidate)
            str(error)  # a copy without its attributes may be unable to print itself
            return add_context(error, failed.report)
    return PoolError(failed.report)


def add_context(error: BaseException, context: str) -> BaseException:
    """Make `context` part of what is printed for `error`: in its message, or else as its cause."""
    arguments, text = error.args, str(error)
    if isinstance(error, ImportError) and error.msg == text:
        error.msg = f"{text}\n\n{context}"
        return error
    if len(arguments) <= 1:
        kind = _Verbatim if isinstance(error, KeyError) else str
        error.args = (kind(f"{text}\n\n{context}".lstrip()),)
        with suppress(Exception):
            if context in str(error):
                return error
        error.args = arguments
    cause = WorkerTraceback(context)
    cause.__cause__ = error.__cause__ or error.__context__
    error.__cause__ = cause
    return error


class _Rebuilt:
    """An object that unpickles as an exception.

    The exception's own `__init__` is not called, because its arguments are unknown.
    """

    def __init__(self, *rebuild_arguments: Any) -> None:
        self._rebuild_arguments = rebuild_arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._rebuild_arguments


def _rebuild(kind: type[BaseException], arguments: tuple[Any, ...], state: Any = None) -> Any:
    builtin = _builtin_base(kind)
    error = builtin.__new__(kind, *arguments)
    builtin.__init__(error, *arguments)
    error.__setstate__(state)
    return error


def _builtin_base(kind: type[BaseException]) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")
