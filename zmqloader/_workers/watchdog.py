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
from zmqloader._store.store import Store
from zmqloader._wire.messages import Blocked, Busy, Starting
from zmqloader._workers.forked.deadlocks import mark_as_our_thread

_INTERVAL_SECONDS = 0.5
_MAX_FRAMES = 30
# A step that has lasted this long, and has used less than this much CPU time, is blocked.
_BLOCKED_SECONDS, _BLOCKED_CPU_SECONDS = 10.0, 0.5


class Watchdog:
    """Reports the main thread's step and stack while a task lasts, whenever they have changed.

    It also calls `send_output`, so that a slow task's prints are not held back. It sends only
    between `watch` and `unwatch`, so the two threads can share a socket.
    """

    def __init__(
        self,
        progress: Progress,
        send: Callable[[Busy | Starting | Blocked], None],
        send_output: Callable[[], None],
    ) -> None:
        self.ticket: int | None = None  # the running task's, or None between tasks
        self._progress = progress
        self._send = send
        self._send_output = send_output
        self._send_lock = threading.Lock()
        self._kinds_of_step: set[object] = set()
        self._is_starting = True
        self._worked_at = 0.0, 0.0  # the time and the CPU time when the task last did some work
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

    def report_if_starting(self, step: Step) -> None:
        """Tell the owner whether this step is the first of its kind, which may take any time.

        The main thread calls this itself, because a step that holds the GIL stops the other.
        """
        is_starting = step[:2] not in self._kinds_of_step
        self._kinds_of_step.add(step[:2])
        if is_starting != self._is_starting and self.ticket is not None:
            self._is_starting = is_starting
            self._send_if_watching(Starting(self.ticket, is_starting))

    def _run(self) -> None:
        mark_as_our_thread()
        while True:
            ticket = self.ticket
            time.sleep(_INTERVAL_SECONDS)
            if ticket is not None and ticket == self.ticket:
                with suppress(Exception):  # naming a sample runs the user's code
                    self._report(ticket)
                with self._send_lock:
                    if ticket == self.ticket:
                        self._send_output()
            else:
                self._last_sent = None, ""

    def _report(self, ticket: int) -> None:
        step, stack = self._progress.step, self._stack()
        moved = step is not self._last_sent[0]
        now = time.monotonic(), time.process_time()
        if moved or now[1] - self._worked_at[1] > _BLOCKED_CPU_SECONDS:
            self._worked_at = now
        elif now[0] - self._worked_at[0] > _BLOCKED_SECONDS:
            self._worked_at = now
            self._send_if_watching(Blocked(ticket))
        if moved or stack != self._last_sent[1]:
            self._last_sent = step, stack
            self._send_if_watching(Busy(ticket, moved, describe(step), stack, self._remote_store()))

    def _send_if_watching(self, message: Busy | Starting | Blocked) -> None:
        with self._send_lock:
            if message.ticket == self.ticket:
                self._send(message)

    def _remote_store(self) -> str:
        """Return the URL of the store that the main thread is opening or reading, if any."""
        for frame, _ in traceback.walk_stack(sys._current_frames()[self._main_thread_id]):
            if frame.f_globals.get("__name__") == Store.__module__:
                store = frame.f_locals.get("self")
                if isinstance(store, Store) and store.is_remote:
                    return store.location
        return ""

    def _stack(self) -> str:
        """Return the main thread's stack, without the frames of worker.py and its callers."""
        frames = []
        for frame, line in traceback.walk_stack(sys._current_frames()[self._main_thread_id]):
            if frame.f_globals.get("__name__") == "zmqloader._workers.worker":
                break
            frames.append((frame, line))
        summary = traceback.StackSummary.extract(reversed(frames[:_MAX_FRAMES]))
        return "".join(summary.format()).rstrip()
