"""This module collects what a worker prints, warns of and logs, so that it reaches the trainer.

The data of an Output message is a msgpack list of the worker's mark, its entries, and the number
of entries that it left out of each group. An entry is a group, a kind, and a packed body. Groups
and kinds are for RateLimit. _trainer/engine/worker_output.py shows the bodies.
"""

import codecs
import io
import itertools
import linecache
import logging
import numbers
import os
import re
import select
import socket
import sys
import threading
import time
import warnings
from contextlib import suppress
from typing import Any, TextIO

import msgpack

from zmqloader._base.rate_limit import RateLimit
from zmqloader._ship.reducers.loggers import KEY_ATTRIBUTE
from zmqloader._workers import output_pipes
from zmqloader._workers.forked.deadlocks import mark_as_our_thread
from zmqloader._workers.output_pipes import open_output_pipes, write_all

STDOUT, STDERR, WARNINGS = "stdout", "stderr", "warnings"
# Log records are in three groups, by level.
INFO_RECORDS, WARNING_RECORDS, ERROR_RECORDS = "info", "warning", "error"

_LONGEST_LINE = 4000
_LONGEST_TEXT = 20_000  # of a warning, or of one field of a log record
_CURSOR_MOVE = re.compile(r"\x1b\[[0-9;?]*[A-HJKhl]")
_NUMBER = re.compile(r"[\d.]+|\s+")
_PERCENTAGE = re.compile(r"\d ?%(?!\w)")
_PLAIN_WORD = re.compile(r"(?<!\S)[^\W\d_]+(?=[:,.!]*(?:\s|$))")
_FORMATTER = logging.Formatter("%(levelname)s:%(name)s:%(message)s")


class OutputCapture:
    """Collects the output of a worker that was not forked from the trainer.

    A process that the dataset forks has no way to send records and warnings, so it writes them to
    its stderr. In a pool, they reach the trainer from there.
    """

    def __init__(self, worker_id: int, in_pool: bool) -> None:
        """Start collecting. A worker calls this once, before it runs `worker_init_fn`."""
        self._mark = f"[{socket.gethostname().partition('.')[0]} worker {worker_id}]"
        self._pid = os.getpid()
        self._lock = threading.RLock()  # A finalizer or a signal handler may log at any moment.
        self._limit = RateLimit()
        self._entries: list[tuple[str, str, bytes]] = []
        self._streams: list[io.TextIOWrapper] = []
        pipes = (output_pipes.from_template or open_output_pipes()) if in_pool else []
        self._pipes = {pipe.reader: pipe for pipe in pipes}
        self._lines = {pipe.descriptor: _Lines() for pipe in pipes}
        if self._pipes:
            self._capture_descriptors()
        warnings.showwarning = self._add_warning
        self._capture_records()

    def take(self) -> bytes:
        """Return the data of an Output message, or b"" if there is none. Any thread may call it."""
        self._flush()  # This may wait for the thread that reads the pipes, which needs the lock.
        with self._lock:
            self._read_pipes()
            for descriptor, lines in self._lines.items():
                if lines.unfinished:
                    self._add_lines(descriptor, lines.feed(b"", end_line=True))
            if not self._entries and not self._limit.left_out:
                return b""
            entries, self._entries = self._entries, []
            left_out = dict(self._limit.left_out)
            self._limit.left_out.clear()
            return _pack([self._mark, entries, left_out])

    def _capture_descriptors(self) -> None:
        self._streams = [s for s in (sys.stdout, sys.stderr) if isinstance(s, io.TextIOWrapper)]
        self._flush()
        for stream in self._streams:
            with suppress(OSError, ValueError):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
        self._poll, threads_poll = select.poll(), select.poll()
        for reader, pipe in self._pipes.items():
            pipe.attach()
            self._poll.register(reader, select.POLLIN)
            threads_poll.register(reader, select.POLLIN)
        threading.Thread(
            target=self._keep_pipes_empty, args=[threads_poll], name="zmqloader-output", daemon=True
        ).start()

    def _flush(self) -> None:
        for stream in self._streams:
            try:  # noqa: SIM105 (suppress would take longer than the rest of `take`)
                stream.flush()
            except (OSError, RuntimeError, ValueError):
                pass

    def _keep_pipes_empty(self, poll: "select.poll") -> None:
        """Read the pipes as they fill. crash_log.py recognises this thread by this name."""
        mark_as_our_thread()
        while poll.poll():
            with self._lock:
                size = self._read_pipes()
            # A pause lets `take` have the lock, and a longer one lets single lines add up.
            time.sleep(0.0001 if size > 4096 else 0.005)

    def _read_pipes(self) -> int:
        """Add the lines that are in the pipes, and return their size. The caller holds the lock."""
        size = 0
        for reader, _ in self._poll.poll(0) if self._pipes else ():
            pipe = self._pipes[reader]
            data = pipe.read()
            self._add_lines(pipe.descriptor, self._lines[pipe.descriptor].feed(data))
            size += len(data)
        return size

    def _add_lines(self, descriptor: int, lines: list[str]) -> None:
        group = STDOUT if descriptor == 1 else STDERR
        for line in lines:
            # Lines that differ only in numbers, file names or later words are of one kind.
            kind = " ".join(_PLAIN_WORD.findall(line, 0, 80)[:3])
            if self._limit.admits(group, kind, len(line)):
                self._entries.append((group, kind, _pack(line)))

    def _add(self, group: str, kind: str, body: Any, text: str) -> None:
        """Add a warning or a log record, which reads as `text` in the pool's log."""
        encoded = text.encode(errors="backslashreplace")
        if os.getpid() != self._pid:
            write_all(2, encoded)
            return
        packed = _pack(body)
        with self._lock:
            self._read_pipes()  # What was printed earlier comes first.
            for pipe in self._pipes.values():
                if pipe.descriptor == 2:
                    write_all(pipe.log, encoded)
            if self._limit.admits(group, kind, len(packed)):
                self._entries.append((group, kind, packed))

    def _add_warning(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        """Stand in for `warnings.showwarning`, which gets the warnings that pass the filters."""
        text = warnings.formatwarning(message, category, filename, lineno, line)
        if file is not None:
            file.write(text)
            return
        classes = [(c.__module__, c.__qualname__) for c in category.__mro__]
        source = _shorten(line or linecache.getline(filename, lineno), _LONGEST_LINE)
        body = [_shorten(str(message), _LONGEST_TEXT), classes, filename, lineno, source]
        self._add(WARNINGS, f"{filename}:{lineno}:{category.__name__}", body, text)

    def _capture_records(self) -> None:
        """Send every log record to the trainer, whose handlers and filters replace those here.

        A handler on the root logger would miss the records of a logger that does not propagate.
        """
        for logger in logging.root, *logging.root.manager.loggerDict.values():
            if isinstance(logger, logging.Logger):
                logger.handlers, logger.filters = [], []

        def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            try:
                self._add_record(logger, record)
            except Exception:  # Logging reports a bad format string, and does not raise.
                logging.Handler().handleError(record)

        logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign, assignment]

    def _add_record(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        text = _FORMATTER.format(record) + "\n"  # This also sets `message` and `exc_text`.
        fields = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
        del fields["message"]
        key = getattr(logger, KEY_ATTRIBUTE, logger.name)
        body = [key, {name: _sendable(value) for name, value in fields.items()}]
        body += _call_own_handlers(logger, record)
        group = INFO_RECORDS if record.levelno < logging.WARNING else WARNING_RECORDS
        group = ERROR_RECORDS if record.levelno >= logging.ERROR else group
        self._add(group, f"{record.pathname}:{record.lineno}", body, text)


class _Lines:
    """Turns the bytes of one descriptor into lines, of which a progress bar makes only one."""

    def __init__(self) -> None:
        self.unfinished = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def feed(self, data: bytes, end_line: bool = False) -> list[str]:
        """Return the lines that these bytes complete, except for blank ones."""
        text = _CURSOR_MOVE.sub("", self.unfinished + self._decoder.decode(data))
        *lines, rest = text.split("\n")
        if end_line:
            lines, rest = [*lines, rest.rstrip("\r")], ""
        if _is_progress_bar(rest):
            rest = "\r" + _last_drawn(rest) + "\r" * rest.endswith("\r")
        self.unfinished = _shorten(rest, _LONGEST_LINE)
        return [line for line in map(_visible, lines) if line.strip()]


def _visible(line: str) -> str:
    """Spell out the carriage returns that are not a progress bar's, as they may explain a bug."""
    text = _last_drawn(line) if _is_progress_bar(line) else line.replace("\r", r"\r")
    return _shorten(text, _LONGEST_LINE)


def _is_progress_bar(line: str) -> bool:
    """Look for a return at the start, or one after a percentage or between two similar texts."""
    if "\r" not in line:
        return False
    texts = line.split("\r")
    if not texts[0].strip() or any(map(_PERCENTAGE.search, texts[:-1])):
        return True
    shapes = (_NUMBER.sub("", text) for text in texts if text)
    return any(first == second for first, second in itertools.pairwise(shapes))


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


def _shorten(text: str, length: int) -> str:
    """Cut the middle out of a long text. The end of a traceback matters as much as its start."""
    return text if len(text) <= length else f"{text[: length // 2]} ... {text[5 - length // 2 :]}"


def _call_own_handlers(logger: logging.Logger, record: logging.LogRecord) -> list[Any]:
    """Give a record to the handlers that were added in this worker, as by `worker_init_fn`.

    Those that would print it are left to the trainer, because it may have the same ones: even
    `logging.warning()` adds a handler if it finds none. Return whether there was any handler, and
    the logger's name, the stream and the text for each one that prints.
    """
    found, printed = False, []
    current: logging.Logger | None = logger
    while current:
        for handler in current.handlers:
            found = True
            if record.levelno < handler.level:
                continue
            stream = handler.stream if isinstance(handler, logging.StreamHandler) else None
            if stream is None or stream not in (sys.stdout, sys.stderr):
                handler.handle(record)
            elif handler.filter(record):
                text = _shorten(handler.format(record), _LONGEST_TEXT)
                printed.append((current.name, STDOUT if stream is sys.stdout else STDERR, text))
        current = current.parent if current.propagate else None
    return [found, printed]


def _sendable(value: Any) -> Any:
    """Return a field of a log record as it is if it is small plain data, and otherwise as text."""
    if isinstance(value, str):
        return _shorten(value, _LONGEST_TEXT)
    with suppress(Exception):
        if len(packed := _pack(value)) <= _LONGEST_TEXT:
            return unpack(packed)
    try:
        return _shorten(str(value), _LONGEST_TEXT)
    except Exception:
        return object.__repr__(value)


def _plain_number(value: Any) -> int | float:
    """Convert one of numpy's numbers, for which a format may say %d."""
    if not isinstance(value, numbers.Real):
        raise TypeError
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_plain_number, unicode_errors="surrogatepass")
    return packed


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass", strict_map_key=False)
