"""Runs the program under check, and kills all its processes once they have reported.

They get SIGKILL, so no `finally` block, exit handler or signal handler can take the stop for the
end of training, and save a model.
"""

import fcntl
import subprocess
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from zmqloader._check.events import LOADER_SECONDS, PATH_VARIABLE, Event, read_new_events
from zmqloader._workers.processes import adopt_orphans, die_with_parent

_POLL_SECONDS = 0.05
_RANK_SECONDS = 30.0  # how long a rank may stay silent after another has stopped
_CLEAN_UP_SECONDS = 2.0
# These processes remove the program's shared memory after it has died, and then exit.
_CLEANERS = "multiprocessing.resource_tracker", "torch_shm_manager"


def run_checked(command: list[str], environment: dict[str, str]) -> tuple[list[Event], int | None]:
    """Return the program's events, and its exit code or None if it had to be stopped."""
    adopt_orphans()
    with tempfile.NamedTemporaryFile(prefix="zmqloader-check-") as file:
        # A trainer that has stopped waits for this lock, so it exits even if we are killed.
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            program = subprocess.Popen(
                command,
                env={**environment, PATH_VARIABLE: file.name},
                start_new_session=True,  # Ctrl-C must not reach the program's own handlers either.
                preexec_fn=die_with_parent,
            )
            events: list[Event] = []
            heard_at = time.monotonic()
            while True:
                code = program.poll()
                if new := read_new_events(file.file):  # type: ignore[arg-type]
                    events, heard_at = events + new, time.monotonic()
                if code is not None or _has_answer(events, time.monotonic() - heard_at):
                    return events, code
                time.sleep(_POLL_SECONDS)
        finally:
            _kill_descendants()


def _has_answer(events: list[Event], silent_seconds: float) -> bool:
    """Return True once every rank has stopped, or one has and the others seem to wait for it."""
    stopping = {event.trainer for event in events if event.kind == "stopping"}
    if not stopping:
        return False
    ranks = {event.trainer: int(event.text) for event in events if event.kind == "stopped"}
    last = {event.trainer: event.kind for event in events if event.kind in ("begun", "ended")}
    running = {trainer for trainer in last if psutil.pid_exists(trainer)} - ranks.keys()
    if stopping - ranks.keys() or any(last[trainer] == "begun" for trainer in running):
        return silent_seconds > LOADER_SECONDS + _RANK_SECONDS
    return silent_seconds > _RANK_SECONDS or (not running and len(ranks) >= max(ranks.values()))


def _kill_descendants() -> None:
    """Kill every process below this one. All are suspended first, so none sees another die."""
    own = psutil.Process()
    suspended: set[psutil.Process] = set()
    while found := {p for p in own.children(recursive=True) if not _cleans_up(p)} - suspended:
        for process in found:
            with suppress(psutil.Error):
                process.suspend()
        suspended |= found
    _kill(suspended)
    _, cleaners = psutil.wait_procs(own.children(recursive=True), _CLEAN_UP_SECONDS)
    _kill(cleaners)
    psutil.wait_procs(cleaners, _CLEAN_UP_SECONDS)


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _cleans_up(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(name in " ".join(process.cmdline()) for name in _CLEANERS)
    return False
