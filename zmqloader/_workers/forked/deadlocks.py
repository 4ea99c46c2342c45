"""This module recognises a forked worker that waits for a thread which the fork did not copy."""

import ctypes
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())
_FUTEX_PRIVATE = 128
_PR_SET_NAME = 15
_OUR_THREAD = b"zmqloader"


def fork_advice(stranded: Sequence[str] = ()) -> str:
    """Return the sentences for a forked worker's hang. `stranded` names the likely attributes."""
    suspects = f" A possible cause is {' or '.join(stranded)}." if stranded else ""
    return (
        "If this sample loads without workers, the fork may have copied a lock that was held, or "
        f"a thread pool without its threads, such as OpenMP's or a video decoder's.{suspects} "
        "Create such things in worker_init_fn, and not in __init__ or by a look at dataset[0]. Or "
        'start local workers with multiprocessing_context="spawn".'
    )


def mark_as_our_thread() -> None:
    """Tell `is_deadlocked` that this thread will never wake the user's code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_NAME, _OUR_THREAD)


def is_deadlocked(pid: int) -> bool:
    """Return True if each of a child's threads waits, without a timeout, for another of them.

    A thread may wake another while they are being looked at, so one such answer is not proof.
    """
    try:
        calls = [
            (thread / "syscall").read_text().split()
            for thread in Path(f"/proc/{pid}/task").iterdir()
            if thread.name == str(pid)
            or not (thread / "comm").read_bytes().startswith((_OUR_THREAD, b"ZMQbg"))
        ]
    except OSError:
        return False
    # These are the call's number, and then the futex's address, operation, value and timeout.
    return bool(calls) and all(
        call[0] == _FUTEX and int(call[2], 16) & _FUTEX_PRIVATE and not int(call[4], 16)
        for call in calls
    )
