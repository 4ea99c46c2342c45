"""A crash log holds the step and the stack of a worker that crashed or was killed for hanging.

The log is a pipe, because a pipe keeps its contents however the process ends, and writing to it
needs neither the GIL nor a file. Windows has no crash logs, because a new process there cannot
inherit a pipe by its descriptor's number.
"""

import faulthandler
import os
import re
import signal
import sys
from contextlib import suppress
from typing import NamedTuple

HAS_CRASH_LOGS = sys.platform != "win32"
_CAPACITY = 1 << 16
_MAX_STEP_BYTES = 2048
_MAX_FRAMES = 30


class CrashReport(NamedTuple):
    """What a dead worker's crash log held. A field is empty if the worker did not write it."""

    step: str = ""
    stack: str = ""


class CrashLog(NamedTuple):
    """The two ends of one worker's pipe. The worker and its launcher each hold both.

    The pipe holds at most one step, which ends with a NUL, and then faulthandler's dump.
    """

    reader: int
    writer: int

    @classmethod
    def open(cls) -> "CrashLog":
        crash_log = cls(*os.pipe())
        for end in crash_log:
            os.set_blocking(end, False)
        return crash_log

    def close(self) -> None:
        for end in self:
            os.close(end)

    def enable_dumps(self) -> None:
        """Have this worker write its stack here when it crashes, or on `dump_stack_and_kill`."""
        faulthandler.enable(self.writer, all_threads=False)
        faulthandler.unregister(signal.SIGVTALRM)  # a forked worker may have the trainer's handler
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGVTALRM, self.writer, chain=True)

    def write_step(self, step: str) -> None:
        """Record what this worker is about to do, in place of the previous step."""
        self._read_all()
        with suppress(OSError):
            os.write(self.writer, step.encode(errors="replace")[:_MAX_STEP_BYTES] + b"\0")

    def read_report(self) -> CrashReport:
        step, _, dump = self._read_all().decode(errors="replace").rpartition("\0")
        return CrashReport(step, _user_frames(dump))

    def _read_all(self) -> bytes:
        try:
            return os.read(self.reader, _CAPACITY)
        except OSError:
            return b""


def dump_stack_and_kill(pid: int) -> None:
    """Make a worker write its stack to its crash log, and then die."""
    os.kill(pid, signal.SIGVTALRM)


def _user_frames(dump: str) -> str:
    """Return the part of a faulthandler dump that concerns the user's code, outermost call first.

    It leaves out our own threads, which it knows by the file watchdog.py and by the functions
    `_end_with_owner` and `_keep_pipes_empty`. It cuts each other stack at worker.py, because the
    frames beyond that are the launcher's or, in a forked worker, the trainer's.
    """
    stacks = []
    for thread in dump.split("\n\n"):
        frames = [line for line in thread.splitlines() if line.startswith("  File ")]
        if not re.search(r'_workers.watchdog\.py"| in (_end_with_owner|_keep_pipes_empty)', thread):
            worker_frames = (
                i for i, f in enumerate(frames) if re.search(r'_workers.worker\.py"', f)
            )
            stacks.append("\n".join(reversed(frames[: next(worker_frames, None)][:_MAX_FRAMES])))
    return "\nAnother thread:\n".join(filter(None, reversed(stacks)))
