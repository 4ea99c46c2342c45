"""What a worker leaves behind when it crashes or is killed for hanging: its step and its stack.

Both go into a pipe, which holds them however the process ends, and needs neither the GIL nor a
file. Windows has none, as a fresh process cannot inherit it by number.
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
    step: str = ""
    stack: str = ""


class CrashLog(NamedTuple):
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
        """In the worker."""
        faulthandler.enable(self.writer, all_threads=False)
        faulthandler.unregister(signal.SIGVTALRM)  # the trainer's, after a fork
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGVTALRM, self.writer, chain=True)

    def write_step(self, step: str) -> None:
        """In the worker. It replaces the last note."""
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
    """Have a worker write its stack, and die."""
    os.kill(pid, signal.SIGVTALRM)


def _user_frames(dump: str) -> str:
    """Without our own threads, or the frames that a forked worker has from the trainer."""
    stacks = []
    for thread in dump.split("\n\n"):
        frames = [line for line in thread.splitlines() if line.startswith("  File ")]
        if not re.search(r'_workers.watchdog\.py"| in _end_with_owner', thread):
            worker_frames = (
                i for i, f in enumerate(frames) if re.search(r'_workers.worker\.py"', f)
            )
            stacks.append("\n".join(reversed(frames[: next(worker_frames, None)][:_MAX_FRAMES])))
    return "\nAnother thread:\n".join(filter(None, reversed(stacks)))
