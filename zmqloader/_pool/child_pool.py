"""This module runs a pool in a child process, for a cluster engine such as Ray.

A pool forks its workers, and the engine's own process has too many threads to fork safely.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import closing, suppress

from zmqloader._base.errors import PoolError, ZmqLoaderError
from zmqloader._pool.server import PoolSetup, Server

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as pool; pool.serve()"


class ChildPool:
    """A pool that runs in a new interpreter, and that ends when this process does.

    The set-up goes to the child's standard input, so the key is never written to a file. The child
    answers on its standard output with its address or its error.
    """

    def __init__(self, setup: PoolSetup) -> None:
        command = [sys.executable, "-c", _BOOTSTRAP, *map(os.path.abspath, sys.path)]
        self._process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout is not None
        self._write(pickle.dumps(setup))
        with self._process.stdout as pipe:
            try:
                answer = pickle.load(pipe)
            except EOFError:
                answer = PoolError(f"the pool exited with code {self.wait()} as it started")
        if isinstance(answer, Exception):
            raise answer
        self.address: str = answer

    def drain(self) -> None:
        """Ask the pool to drain, without waiting for it."""
        self._write(b"\0")

    def wait(self) -> int:
        return self._process.wait()

    def _write(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(data)


def serve() -> None:
    """Run the pool. This is the main function of the child process."""
    logging.basicConfig(format="%(message)s")
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # What a dataset prints must go to the log, and not into the pipe.
        try:
            server = Server(pickle.load(sys.stdin.buffer))
        except ZmqLoaderError as error:
            pickle.dump(error, pipe)
            return
        pickle.dump(server.address, pipe)
    with closing(server):
        signal.signal(signal.SIGTERM, lambda *_: server.drain())
        threading.Thread(target=_drain_on_request, args=(server,), daemon=True).start()
        server.run()


def _drain_on_request(server: Server) -> None:
    """Drain the pool when the parent writes a byte, and stop it when the parent has gone."""
    while os.read(0, 1):
        server.drain()
    for _ in range(2):  # The second call stops the pool at once.
        server.drain()
