"""This module starts workers as new interpreters, using nothing that Windows lacks.

A spawned worker never imports the user's script. Its standard input is its control channel: it
reads its set-up from there, and it ends when the channel closes.
"""

import multiprocessing
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, NamedTuple

from zmqloader._base.errors import PoolError
from zmqloader._ship.process_settings import fixed_hash_seed
from zmqloader._workers.crash_log import HAS_CRASH_LOGS, CrashLog
from zmqloader._workers.processes import (
    GRACE_SECONDS,
    Ending,
    Exit,
    WorkerProcess,
    control_channels,
    die_with_parent,
    exit_now,
    run_and_exit,
    start_lock,
)
from zmqloader._workers.worker import Worker, WorkerSetup

# This is the program of a spawned worker.
_BOOTSTRAP = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    f"import {__name__} as spawner; spawner.run_worker()"
)
_BLAS_THREADS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"


class _RunningWorker(NamedTuple):
    """A spawned worker, with the thread that started it and waits for its exit."""

    process: subprocess.Popen[bytes]
    watcher: threading.Thread
    child: WorkerProcess


class SpawnLauncher:
    """The Launcher for spawned workers. They are the owner's own children, with no template."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._running: dict[bytes, _RunningWorker] = {}
        self._exited_names: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._exit_reader, self._exit_writer = socket.socketpair()  # carries one byte for each exit

    def fileno(self) -> int:
        """Return a descriptor that is readable when `next_exit` has something to report."""
        return self._exit_reader.fileno()

    def start(self, name: bytes, worker_id: int, hash_seed: str = "") -> None:
        crash_log = CrashLog.open() if HAS_CRASH_LOGS else None
        started: Future[subprocess.Popen[bytes]] = Future()
        watcher = threading.Thread(
            target=self._start_and_wait, args=(name, hash_seed, crash_log, started), daemon=True
        )
        try:
            with start_lock:
                watcher.start()
                process = started.result()
                control_channels.add(process.stdin)
        except (OSError, ValueError) as error:
            if crash_log:
                crash_log.close()
            raise PoolError(f"workers cannot start: {error}") from None
        assert process.stdin is not None
        self._running[name] = _RunningWorker(
            process, watcher, WorkerProcess(name, process.pid, crash_log)
        )
        authkey = bytes(multiprocessing.current_process().authkey)  # Manager proxies need it
        arguments = self._setup, worker_id, name, crash_log
        with suppress(OSError):  # the worker has died, and the watcher will report that
            process.stdin.write(pickle.dumps((arguments, sys.argv, authkey)))

    def end(self, name: bytes, how: Ending) -> None:
        if how is Ending.STOP:
            _close_channel(self._running[name].process)
        elif self._running[name].process.returncode is None:
            self._running[name].child.end(how)

    def next_exit(self) -> Exit:
        self._exit_reader.recv(1)
        process, _, child = self._running.pop(self._exited_names.get())
        _close_channel(process)
        return child.collect_exit(process.returncode)

    def stop(self) -> None:
        """End all the workers and wait for them. Each has GRACE_SECONDS to finish its batch."""
        for running in self._running.values():
            _close_channel(running.process)
        deadline = time.monotonic() + GRACE_SECONDS
        while self._running:
            _, watcher, child = self._running.popitem()[1]
            if watcher is not threading.current_thread():  # a finalizer may run on any thread
                watcher.join(max(0, deadline - time.monotonic()))
                if watcher.is_alive():
                    child.end(Ending.KILL)
                watcher.join()
            child.collect_exit(0)  # closes its crash log
        self._exit_reader.close()
        self._exit_writer.close()

    def _start_and_wait(
        self,
        name: bytes,
        hash_seed: str,
        crash_log: CrashLog | None,
        started: Future[subprocess.Popen[bytes]],
    ) -> None:
        """Start a worker, wait for it, and report its exit. Each worker has a thread for this.

        The same thread must do both, because Linux kills a worker when the thread that started it
        ends (see `die_with_parent`).
        """
        try:
            command, variables = new_interpreter(_BOOTSTRAP, hash_seed)
            process = subprocess.Popen(
                command, 0, stdin=subprocess.PIPE, pass_fds=crash_log or (), env=variables
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        process.wait()
        self._exited_names.put(name)
        with suppress(OSError):
            self._exit_writer.send(b"\0")


def limits_blas_threads() -> bool:
    """Return True if workers get one BLAS thread each, as they do on Windows by default.

    Each thread has a buffer, which Windows charges to the page file even if it is never used.
    """
    return sys.platform == "win32" and os.environ.keys().isdisjoint(_BLAS_THREADS)


def new_interpreter(code: str, hash_seed: str) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment that run `code` with this process's import path.

    The interpreter gets `hash_seed`, or else the seed that this one started with, if that is fixed.
    """
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    code = f"import sys; sys.path[:] = sys.argv[1:]; {code}"
    seed = hash_seed or fixed_hash_seed()
    variables = {**os.environ, "PYTHONHASHSEED": seed} if seed else dict(os.environ)
    if limits_blas_threads():
        variables.update(dict.fromkeys(_BLAS_THREADS, "1"))
    return [sys.executable, *flags, "-c", code, *map(os.path.abspath, sys.path)], variables


def _close_channel(process: subprocess.Popen[bytes]) -> None:
    if process.stdin is not None:
        process.stdin.close()


def run_worker() -> None:
    """Run a spawned worker. `_BOOTSTRAP` calls this in the new interpreter."""
    die_with_parent()
    # The channel leaves descriptor 0, where a blocked read can stall DLL loading on Windows.
    channel = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as devnull:
        os.dup2(devnull.fileno(), 0)
    try:
        arguments, sys.argv[:], authkey = pickle.load(channel)
    except EOFError:  # the owner has gone already
        return
    multiprocessing.current_process().authkey = authkey
    worker = Worker(*arguments)
    threading.Thread(target=_end_with_owner, args=(channel, worker), daemon=True).start()
    run_and_exit(worker.run)


def _end_with_owner(channel: IO[bytes], worker: Worker) -> None:
    """Wait for the control channel to close, and then end the worker within GRACE_SECONDS.

    crash_log.py recognises this thread by the name of this function.
    """
    os.read(channel.fileno(), 1)
    threading.Timer(GRACE_SECONDS, exit_now, [0]).start()
    worker.stop()
