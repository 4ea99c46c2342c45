"""Makes the loaders on several threads take turns with the process's global generators.

A seeded batch that is made in the trainer needs those generators to itself, so its turn is
exclusive. So is that of a fork or a pickle, which must not copy a dataset in the middle of a batch.
All else that may draw from them, such as a sampler, takes a shared turn.

A plain lock could deadlock, because a dataset may wait for a thread that uses another loader. So a
turn whose thread is blocked is suspended, and its generators are put aside:

- A thread that waits for a Queue, an Event, a Future or another Condition takes a new turn when it
  wakes, before any of the user's code runs.
- Any other thread cannot be held back. It gets its turn back when the others have left, and it is
  an error if it has moved before then.
"""

import dis
import functools
import os
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from zmqloader._base.errors import ZmqLoaderError
from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import set_states, states_of

_POLL_SECONDS = 0.005
_WAITING_SECONDS = 0.5  # A thread that has waited for a Condition for this long is suspended.
_BLOCKED_SECONDS = 10.0  # So is one that has been idle in any other single call for this long.
_LOCKED_SECONDS = 1.0  # This is enough at a lock that only a thread without its turn can release.
_IDLE_FRACTION = 0.05  # An idle thread uses less of a CPU than this.
_CONDITION_WAIT = threading.Condition.wait.__code__
_THREAD_JOIN = threading.Thread.join.__code__


class Turn:
    """A context in which this thread may use the global generators.

    A turn that `seeds` them is exclusive, and must restore them itself. If it seeds others too,
    `put_aside` undoes that while it is suspended, and returns the function that redoes it.
    """

    def __init__(
        self,
        is_exclusive: bool = False,
        seeds: bool = False,
        put_aside: Callable[[], Callable[[], None]] = lambda: lambda: None,
    ) -> None:
        self._is_exclusive, self._seeds, self._put_aside = is_exclusive or seeds, seeds, put_aside
        self._is_nested = self._is_suspended = self._is_disturbed = self._was_suspended = False
        self._outside: dict[str, Any] = {}  # the global generators' states without this turn
        self._inside: dict[str, Any] = {}  # and with it, while it is suspended
        # Where its thread was last seen, since when, and with how much CPU time.
        self._seen: tuple[Any, float, float] = None, 0.0, 0.0
        self._takes_new_turn = False
        self._join: Any = None  # the call of `join` in which its thread was suspended
        self._is_still_blocked = False  # It got its turn back, and has not been seen to move since.

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        self._outer = outer = _state.turns.get(self._thread)
        self._is_nested = outer is not None and (outer._seeds or not self._is_exclusive)
        if self._is_nested:
            return
        try:
            with _state.changed:
                _state.turns.pop(self._thread, None)
                self._wait()
                _state.turns[self._thread] = self
                # This is slow. With one thread, any other would be the dataset's own.
                if self._seeds and threading.active_count() > 1:
                    self._outside = states_of(global_generators())
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        if self._is_nested:
            return
        with _state.changed:
            _state.turns.pop(self._thread, None)
            if self._outer is not None:
                _state.turns[self._thread] = self._outer
            if self._is_suspended:
                self._is_suspended = False
                self._note_overlap()
            elif self._was_suspended and self._seeds:  # The others may have drawn since it began.
                set_states(global_generators(), self._outside)
            for other in reversed(list(_state.turns.values())):
                if other._is_suspended and not other._takes_new_turn:
                    if other._has_moved():
                        other._note_overlap(self)
                    if not other._conflicts():
                        other._resume()
                        other._is_still_blocked = True
            if _state.waiting:
                _state.changed.notify_all()
        self._seen, self._join = (None, 0.0, 0.0), None
        if self._is_disturbed:
            raise ZmqLoaderError(
                "two loaders on different threads have used the global random generators at once, "
                "because a dataset was blocked for long while it made a batch in this process. "
                "Give that loader num_workers=1 or more."
            )

    def _wait(self) -> None:
        """Wait, in the order of arrival, until no conflicting turn is running."""
        _state.waiting.append(self)
        try:
            # A finalizer that starts a loader may have interrupted this thread's own wait.
            while _state.waiting[0]._thread != self._thread or not all(
                other._suspend_if_blocked() for other in self._conflicts()
            ):
                _state.changed.wait(_POLL_SECONDS)
        finally:
            _state.waiting.remove(self)
            if _state.waiting:
                _state.changed.notify_all()

    def _conflicts(self) -> list["Turn"]:
        return [
            other
            for other in _state.turns.values()
            if other is not self
            and not other._is_suspended
            and (self._is_exclusive or other._is_exclusive)
        ]

    def _suspend_if_blocked(self) -> bool:
        """Suspend this turn if its thread is blocked. Another thread calls this."""
        place, now, cpu = self._place(), time.monotonic(), _cpu_seconds(self._thread)
        last_place, since, last_cpu = self._seen
        idle = 0.0 if self._is_still_blocked else _IDLE_FRACTION * max(now - since, 0.1)
        if place != last_place or cpu - last_cpu > idle:
            self._seen, self._is_still_blocked = (place, now, cpu), False
            return False
        frame = place[0]
        condition = frame.f_locals.get("self") if frame.f_code is _CONDITION_WAIT else None
        join = _join_around(frame)
        if condition is not None:
            patience = 0.0 if condition in _state.conditions else _WAITING_SECONDS
        elif join is not None and join.f_locals.get("self") is threading.current_thread():
            patience = 0.0  # It is waiting for this very thread to end.
        elif place[1] in _with_entries(frame.f_code) and self._do_all_others_wait():
            patience = _LOCKED_SECONDS
        else:
            patience = _BLOCKED_SECONDS
        if now - since < patience:
            return False
        if condition is not None and not self._hold_back(condition, place):
            return False
        self._seen, self._takes_new_turn = (place, since, cpu), condition is not None
        self._is_suspended = self._was_suspended = True
        self._join = join
        if self._seeds:
            self._inside, self._bring_back = states_of(global_generators()), self._put_aside()
            set_states(global_generators(), self._outside)
        return True

    def _do_all_others_wait(self) -> bool:
        """Return True if each other thread waits for a turn, a Condition or a thread's end."""
        return all(
            thread in (self._thread, threading.get_ident()) or frame.f_globals is vars(threading)
            for thread, frame in sys._current_frames().items()
        )

    def _hold_back(self, condition: Any, place: Any) -> bool:
        """Make this turn's thread take a new turn as it wakes. Return False if it is too late."""
        waiter = place[0].f_locals.get("waiter")
        if waiter is None or waiter not in condition._waiters:
            return False
        if condition not in _state.conditions:
            _state.conditions.add(condition)
            # A waking thread calls this next, and does not hold the Condition's own lock yet.
            vars(condition)["_acquire_restore"] = _after_new_turn(condition)
        return bool(self._place() == place)

    def _resume(self) -> None:
        self._is_suspended, self._join = False, None
        if self._seeds:
            self._outside = self._outside and states_of(global_generators())
            set_states(global_generators(), self._inside)
            self._bring_back()

    def _place(self) -> tuple[Any, int]:
        frame = sys._current_frames()[self._thread]
        return frame, frame.f_lasti

    def _has_moved(self) -> bool:
        if self._join is not None:  # It may have been on its way to block there.
            return _join_around(self._place()[0]) is not self._join
        return (self._place(), _cpu_seconds(self._thread)) != (self._seen[0], self._seen[2])

    def _note_overlap(self, *leaving: "Turn") -> None:
        """Note that this turn's thread ran while it was suspended, which spoils seeded batches."""
        for turn in self, *self._conflicts(), *leaving:
            turn._is_disturbed |= turn._seeds


def _after_new_turn(condition: Any) -> Callable[[Any], None]:
    acquire = condition._acquire_restore

    def acquire_after_new_turn(saved: Any) -> None:
        try:
            turn = _state.turns.get(threading.get_ident())
            if turn is not None:
                with _state.changed:
                    if turn._is_suspended:
                        turn._wait()
                        turn._resume()
                        turn._seen = None, 0.0, 0.0
        finally:
            acquire(saved)

    return acquire_after_new_turn


@functools.lru_cache(maxsize=64)
def _with_entries(code: types.CodeType) -> set[int]:
    """Return the offsets of the instructions that enter a `with`. On Python 3.14 each is a call."""
    return {
        step.offset
        for before, step in pairwise(dis.get_instructions(code))
        if step.opname in ("SETUP_WITH", "BEFORE_WITH")
        or (before.opname, before.argrepr) == ("LOAD_SPECIAL", "__enter__")
    }


def _join_around(frame: Any) -> Any:
    """Return the frame of the `Thread.join` that a frame of the threading module belongs to."""
    while frame is not None and frame.f_globals is vars(threading):
        if frame.f_code is _THREAD_JOIN:
            return frame
        frame = frame.f_back
    return None


def _cpu_seconds(thread: int) -> float:
    """Return a thread's CPU time, or 0 on a system that does not tell it."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return 0.0
    return time.clock_gettime(time.pthread_getcpuclockid(thread))


class _State:
    """The turns of this process. They are changed only while `changed` is held."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.turns: dict[int, Turn] = {}  # each thread's innermost turn, running or suspended
        self.waiting: list[Turn] = []
        self.conditions: weakref.WeakSet[Any] = weakref.WeakSet()  # those that hold threads back


_state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_state.__init__)  # type: ignore[misc]
