"""Notices that this process is running out of file descriptors, and says what to do about it.

libzmq aborts the process if it cannot get a descriptor, and other libraries blame the file that
they were opening. So callers check before they start, and ask before they call a sample bad.
"""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from zmqloader._base.errors import ZmqLoaderError

if sys.platform != "win32":
    import resource  # An import needs a descriptor, so it cannot wait until there is none.

_CODES = errno.EMFILE, errno.ENFILE
_REMEDY = "Raise the limit with `ulimit -n`, or keep fewer files open."


def can_open(count: int) -> bool:
    """Return True if this process could open `count` more descriptors now."""
    opened: list[int] = []
    try:
        while len(opened) < count:
            opened.append(os.dup(opened[0]) if opened else os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno not in _CODES
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return True


def require(count: int, purpose: str, kind: type[ZmqLoaderError] = ZmqLoaderError) -> None:
    """Raise unless `count` descriptors are free. `purpose` follows "to" in the message."""
    if not can_open(count):
        raise kind(f"Too many open files to {purpose}, which needs {count} more. {advice()}")


def caused(error: BaseException | None) -> bool:
    """Return True if a lack of descriptors has led to `error`, or if there is none left now."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        text = " ".join(argument for argument in error.args if isinstance(argument, str))
        if os.strerror(errno.EMFILE) in text or (
            isinstance(error, OSError) and error.errno in _CODES
        ):
            return True
        error = error.__cause__ or error.__context__
    return not can_open(1)


def advice() -> str:
    """Return the sentences that name the limit and the remedy."""
    if sys.platform == "win32":
        return "This process has run out of file descriptors. Keep fewer files open."
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = f", which may be raised to {hard}" if hard > soft else ""
    return f"This process's limit on file descriptors (RLIMIT_NOFILE) is {soft}{most}. {_REMEDY}"


def add_advice(error: BaseException) -> None:
    """Put the `advice` in the text of the system's own error for a lack of descriptors."""
    if isinstance(error, OSError) and error.errno in _CODES and _REMEDY not in str(error):
        error.strerror = f"{error.strerror}. {advice()}"
        error.args = error.errno, error.strerror


@contextmanager
def explained(kind: type[ZmqLoaderError] = ZmqLoaderError) -> Iterator[None]:
    """Turn an error that a lack of descriptors has caused into one that gives the `advice`."""
    try:
        yield
    except Exception as error:
        if caused(error) and _REMEDY not in str(error):
            raise kind(f"Too many open files. {advice()} The error was: {error}") from error
        raise
