"""The watchdog is a worker's second thread, which tells the owner what a slow task is doing.

The owner uses these Busy messages to tell a slow worker from a hung one, and to say in logs and
errors what the loop is waiting for. crash_log.py recognises this thread by the name of this file.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from zmqloader._fetch.progress import Progress, Step, describe
from zmqloader._wire.messages import Busy

_INTERVAL_SECONDS = 0.5
_MAX_FRAMES = 30


class Watchdog:
    """Reports the main thread's step and stack while a task lasts, whenever they have changed.

    It calls `send` only between `watch` and `unwatch`, so the two threads can share a socket.
    """

    def __init__(self, progress: Progress, send: Callable[[Busy], None]) -> None:
        self.ticket: int | None = None  # the running task's, or None between tasks
        self._progress = progress
        self._send = send
        self._send_lock = threading.Lock()
        self._main_thread_id = threading.get_ident()
        self._last_sent: tuple[Step | None, str] = None, ""

    def start(self) -> None:
        threading.Thread(target=self._run, name="zmqloader-watchdog", daemon=True).start()

    def watch(self, ticket: int) -> None:
        self.ticket = ticket

    def unwatch(self) -> None:
        """Stop reporting. Once this returns, the main thread may use the socket again."""
        with self._send_lock:
            self.ticket = None

    def _run(self) -> None:
        while True:
            ticket = self.ticket
            time.sleep(_INTERVAL_SECONDS)
            if ticket is not None and ticket == self.ticket:
                with suppress(Exception):  # naming a sample runs the user's code
                    self._report(ticket)
            else:
                self._last_sent = None, ""  # a step would keep its dataset alive

    def _report(self, ticket: int) -> None:
        step, stack = self._progress.step, self._stack()
        moved = step is not self._last_sent[0]
        if moved or stack != self._last_sent[1]:
            self._last_sent = step, stack
            busy = Busy(ticket, moved, describe(step), stack)
            with self._send_lock:
                if ticket == self.ticket:
                    self._send(busy)

    def _stack(self) -> str:
        """Return the main thread's stack, without the frames of worker.py and its callers."""
        frames = []
        for frame, line in traceback.walk_stack(sys._current_frames()[self._main_thread_id]):
            if frame.f_globals.get("__name__") == "zmqloader._workers.worker":
                break
            frames.append((frame, line))
        summary = traceback.StackSummary.extract(reversed(frames[:_MAX_FRAMES]))
        return "".join(summary.format()).rstrip()
