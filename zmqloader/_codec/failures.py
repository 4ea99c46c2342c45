"""Carries an exception from a worker to the training loop, as the same type."""

import pickle
import traceback
from contextlib import suppress
from typing import Any

from zmqloader._base.errors import PoolError
from zmqloader._codec import pickling
from zmqloader._wire.messages import Failed


class WorkerTraceback(Exception):
    """Shown as the cause of an error whose own message cannot be extended."""


class _Verbatim(str):
    """KeyError prints the repr of its argument, which would put a traceback on one line."""

    __repr__ = str.__str__


def describe_failure(ticket: int, error: BaseException, explanation: str) -> Failed:
    trace = "".join(traceback.format_exception(error)).rstrip()
    builtin = _builtin_base(type(error))
    text = traceback.format_exception_only(error)[0].partition(": ")[2].rstrip()
    _, arguments, *state = builtin.__reduce__(error)
    # From the most faithful copy to the surest. The trainer uses the first that it can load.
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
    for candidate in failed.pickles:
        with suppress(Exception):
            error = pickle.loads(candidate)
            str(error)  # a copy without its attributes may be unable to print itself
            return add_context(error, failed.report)
    return PoolError(failed.report)


def add_context(error: BaseException, context: str) -> BaseException:
    """Make `context` part of what is printed for `error`."""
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
    """Unpickles as an exception without calling its __init__, whose arguments are unknown."""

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
