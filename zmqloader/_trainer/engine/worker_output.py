"""Shows what the workers on pools, and spawned workers, have printed, warned of and logged.

_workers/output.py collects it, and describes the data.
"""

import logging
import math
import os
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from typing import Any

from zmqloader._base.rate_limit import RateLimit
from zmqloader._ship.reducers.loggers import find_logger
from zmqloader._workers.output import STDERR, STDOUT, WARNINGS, unpack

logger = logging.getLogger("zmqloader")

_REPORT_INTERVAL_SECONDS = 10
_NOUNS = {STDOUT: "printed line", STDERR: "printed line", WARNINGS: "warning"}

# A fork waits for this lock. Otherwise the child could inherit a stream that is locked for good.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class WorkerOutput:
    """Shows the Output messages of one loader's workers. Its methods never raise."""

    def __init__(self) -> None:
        self._limit = RateLimit()
        self._reported_at = -math.inf

    def show(self, data: bytes) -> None:
        """Show the data of one message. The background thread may call this."""
        with _lock, suppress(Exception):
            mark, entries, left_out = unpack(data)
            self._limit.left_out.update(left_out)
            for group, kind, body in entries:
                if self._limit.admits(group, kind, len(body)):
                    with suppress(Exception):  # A stream may be closed, or a handler may fail.
                        _show_entry(mark, group, unpack(body))
            if time.monotonic() - self._reported_at > _REPORT_INTERVAL_SECONDS:
                self._report_left_out()

    def end_epoch(self) -> None:
        """Say how much has been left out, if anything."""
        with _lock, suppress(Exception):
            self._report_left_out()

    def _report_left_out(self) -> None:
        counts: Counter[str] = Counter()
        while self._limit.left_out:
            group, count = self._limit.left_out.popitem()
            counts[_NOUNS.get(group, "log record")] += count
        if counts:
            self._reported_at = time.monotonic()
            logger.warning(
                "zmqloader left out %s from its workers, which came too fast. "
                "A pool's own log has everything from that pool's workers.",
                " and ".join(f"{n:,} {noun}{'s' * (n > 1)}" for noun, n in sorted(counts.items())),
            )


def _show_entry(mark: str, group: str, body: Any) -> None:
    if group in (STDOUT, STDERR):
        _print(mark, group, body)
    elif group == WARNINGS:
        _show_warning(mark, *body)
    else:
        _handle_record(mark, *body)


def _print(mark: str, stream_name: str, text: str) -> None:
    stream = sys.stdout if stream_name == STDOUT else sys.stderr
    encoding = getattr(stream, "encoding", None) or "utf-8"
    marked = "".join(f"{mark} {line}\n" for line in text.split("\n"))
    stream.write(marked.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def _show_warning(
    mark: str, text: str, classes: list[list[str]], filename: str, lineno: int, source: str
) -> None:
    """Show a warning without filtering it again, because the worker has the trainer's filters."""
    category, marked = _find_category(classes), f"{mark} {text}"
    # A class's own __init__ may want other arguments, and its own __str__ may depend on them.
    is_plain = category.__str__ is Warning.__str__
    message = category.__new__(category, marked) if is_plain else marked
    warnings.showwarning(message, category, filename, lineno, None, source or None)


def _find_category(classes: list[list[str]]) -> type[Warning]:
    """Return the class with the first module and name, given those of its bases after it.

    If the trainer has not imported that class, return a new one of the same name.
    """
    if not classes:
        return Warning
    (module, name), *bases = classes
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if isinstance(found, type) and issubclass(found, Warning):
        return found
    return type(name.rpartition(".")[2], (_find_category(bases),), {"__module__": module})


def _handle_record(
    mark: str, name: str, fields: dict[str, Any], had_handler: bool, printed: list[list[str]]
) -> None:
    """Give a record to the trainer's logger of this name or key. The worker checked its level.

    `printed` has what the worker's own handlers would have printed, each with its logger's name.
    """
    target, record = find_logger(name), logging.makeLogRecord(fields)
    if target.disabled or not (passed := target.filter(record)):
        return
    record = passed if isinstance(passed, logging.LogRecord) else record
    record.msg, record.args = f"{mark} {record.getMessage()}", None
    if target.hasHandlers() or not had_handler:  # With no handler anywhere, lastResort applies.
        target.callHandlers(record)
    for owner, stream_name, text in printed:
        if all(isinstance(h, logging.NullHandler) for h in logging.getLogger(owner).handlers):
            _print(mark, stream_name, text)
