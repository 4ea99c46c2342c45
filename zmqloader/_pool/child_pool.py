"""A pool as the child of a cluster engine's process, which has too many threads to fork safely."""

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
    """It ends with this process. The key goes through a pipe, and never into a file."""

    def __init__(self, setup: PoolSetup) -> None:
        command = [sys.executable, "-c", _BOOTSTRAP, *map(os.path.abspath, sys.path)]
        self._process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout is not None
        self._tell(pickle.dumps(setup))
        with self._process.stdout as answers:
            try:
                answer = pickle.load(answers)
            except EOFError:
                answer = PoolError(f"the pool exited with code {self.wait()} as it started")
        if isinstance(answer, Exception):
            raise answer
        self.address: str = answer

    def drain(self) -> None:
        self._tell(b"\0")

    def wait(self) -> int:
        return self._process.wait()

    def _tell(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(data)


def serve() -> None:
    logging.basicConfig(format="%(message)s")
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # what a dataset prints belongs in the log
        try:
            server = Server(pickle.load(sys.stdin.buffer))
        except ZmqLoaderError as error:
            pickle.dump(error, answers)
            return
        pickle.dump(server.address, answers)
    with closing(server):
        signal.signal(signal.SIGTERM, lambda *_: server.drain())
        threading.Thread(target=_obey_parent, args=(server,), daemon=True).start()
        server.run()


def _obey_parent(server: Server) -> None:
    while os.read(0, 1):
        server.drain()
    for _ in range(2):  # the parent has gone, so stop at once
        server.drain()
