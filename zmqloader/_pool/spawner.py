"""Starts workers as fresh interpreters, using nothing that Windows lacks.

They never import the user's script. Each reads its set-up from its standard input, and ends when
that is closed.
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
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from zmqloader._pool.processes import GRACE_SECONDS, Exit, exit_now, lifelines, run_and_exit
from zmqloader._pool.worker import Worker, WorkerSetup

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    f"import {__name__} as spawner; spawner.run_worker()"
)


class Spawner:
    def __init__(self, setup: WorkerSetup, names: Sequence[bytes]) -> None:
        self._setup = setup
        self._running: dict[bytes, tuple[subprocess.Popen[bytes], threading.Thread]] = {}
        self._exits: queue.SimpleQueue[Exit] = queue.SimpleQueue()
        self._notices, self._notifier = socket.socketpair()  # a byte for each exit
        try:
            for worker_id, name in enumerate(names):
                self.start(name, worker_id)
        except BaseException:
            self.stop()
            raise

    def fileno(self) -> int:
        """Readable when `next_exit` has something to say."""
        return self._notices.fileno()

    def start(self, name: bytes, worker_id: int) -> None:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        command = [sys.executable, *flags, "-c", _BOOTSTRAP, *map(os.path.abspath, sys.path)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        assert process.stdin is not None
        lifelines.add(process.stdin)
        watcher = threading.Thread(target=self._report_exit, args=(name, process), daemon=True)
        self._running[name] = process, watcher
        watcher.start()
        authkey = bytes(multiprocessing.current_process().authkey)  # for Manager proxies
        with suppress(OSError):  # it has died, and the watcher will say so
            process.stdin.write(pickle.dumps((self._setup, worker_id, name, sys.argv, authkey)))

    def kill(self, name: bytes) -> None:
        self._running[name][0].kill()

    def next_exit(self) -> Exit:
        self._notices.recv(1)
        exit = self._exits.get()
        _hang_up(self._running.pop(exit.name)[0])
        return exit

    def stop(self) -> None:
        for process, _ in self._running.values():
            _hang_up(process)
        deadline = time.monotonic() + GRACE_SECONDS
        for process, watcher in self._running.values():
            if watcher is not threading.current_thread():  # a finalizer may run on any thread
                watcher.join(max(0, deadline - time.monotonic()))
                process.kill()
                watcher.join()
        self._notices.close()
        self._notifier.close()

    def _report_exit(self, name: bytes, process: subprocess.Popen[bytes]) -> None:
        self._exits.put(Exit(name, process.pid, process.wait()))
        with suppress(OSError):
            self._notifier.send(b"\0")


def _hang_up(process: subprocess.Popen[bytes]) -> None:
    if process.stdin is not None:
        process.stdin.close()


def run_worker() -> None:
    # Moved off descriptor 0, where a blocked read can stall the loading of DLLs on Windows.
    lifeline = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    try:
        setup, worker_id, name, sys.argv[:], authkey = pickle.load(lifeline)
    except EOFError:  # the owner has gone already
        return
    multiprocessing.current_process().authkey = authkey
    worker = Worker(setup, worker_id, name)
    threading.Thread(target=_end_with_owner, args=(lifeline, worker), daemon=True).start()
    run_and_exit(worker.run)


def _end_with_owner(lifeline: IO[bytes], worker: Worker) -> None:
    os.read(lifeline.fileno(), 1)
    threading.Timer(GRACE_SECONDS, exit_now, [0]).start()
    worker.stop()
