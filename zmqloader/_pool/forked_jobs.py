"""This module is the server's side of the processes in job_processes.py.

Program processes and templates may be busy with the user's code for any length of time. So their
control channels end in one ZeroMQ STREAM socket, which never makes the server wait.
"""

import os
import pickle
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import zmq

from zmqloader._pool.job_processes import DropParts, Piece, StartProgram, StartTemplate, run_blank
from zmqloader._pool.job_runner import Event
from zmqloader._wire import sockets
from zmqloader._workers.forking import LENGTH, End, ParentHandle, frame
from zmqloader._workers.group import bind_privately
from zmqloader._workers.launcher import Launcher
from zmqloader._workers.processes import NAME_SIZE, Ending
from zmqloader._workers.template import StartWorker
from zmqloader._workers.worker import WorkerSetup


@dataclass(eq=False)
class _Channel:
    """The control channel to a program process or a template. It is a template's Launcher."""

    socket: sockets.Socket
    peer: bytes = b""  # empty until the process has connected
    unsent: list[bytes] = field(default_factory=list)

    def request(self, message: Any) -> None:
        self.unsent.append(frame(message))
        self.flush()

    def flush(self) -> None:
        while self.peer and self.unsent:
            with suppress(zmq.Again):  # The process has died, and its parent will report that.
                sockets.send_to(self.socket, self.peer, self.unsent.pop(0))

    def start(self, name: bytes, worker_id: int) -> None:
        self.request(StartWorker(name, worker_id))

    def end(self, name: bytes, how: Ending) -> None:
        self.request(End(name, how))


class ForkedJobs:
    """The JobRunner for systems that can fork. Creating it forks the blank process."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._blank = ParentHandle(
            run_blank, "the process (pid {pid}) that this pool's jobs are forked from"
        )
        self._is_used = False
        self._channels: dict[bytes, _Channel] = {}  # by the name of the process
        # For each connection: the name of its process once that is known, and its unread bytes.
        self._connections: dict[bytes, tuple[bytes, bytes]] = {}

    def open(self, context: sockets.Context, setup: WorkerSetup) -> dict[Any, Callable[[], None]]:
        self._worker_setup = setup
        self._socket = sockets.open_socket(context, zmq.STREAM)
        self._socket.sndtimeo = 0  # Otherwise a send to a process that has just died never ends.
        self._address = bind_privately(self._socket).replace("ipc://@", "\0")
        return {self._socket: self._read_channel, self._blank.fileno(): self._read_blank}

    def start_program(self, program: bytes, hash_seed: str) -> None:
        self._is_used = True
        self._channels[program] = _Channel(self._socket)
        self._blank.request(StartProgram(program, hash_seed, self._address, self._worker_setup))

    def request(self, program: bytes, request: Piece | DropParts) -> None:
        self._channels[program].request(request)

    def start_template(self, program: bytes, request: StartTemplate) -> tuple[Launcher, None]:
        self._channels[request.name] = _Channel(self._socket)
        self._channels[program].request(request)
        return self._channels[request.name], None

    def end_template(self, program: bytes, template: bytes) -> None:
        del self._channels[template]
        self._channels[program].end(template, Ending.KILL)

    def end_program(self, program: bytes) -> None:
        del self._channels[program]
        self._blank.end(program, Ending.KILL)

    def close(self) -> None:
        """End all the processes. Each worker has GRACE_SECONDS to finish its batch."""
        if hasattr(self, "_socket"):
            self._socket.close()
        if not self._is_used:  # It may still be importing torch, and has nothing to finish.
            os.kill(self._blank.pid, signal.SIGKILL)
        self._blank.stop()

    def _read_blank(self) -> None:
        self.events.append((b"", self._blank.next_exit()))

    def _read_channel(self) -> None:
        peer, data = self._socket.recv(), self._socket.recv()
        if not data:  # The process has just connected or disconnected.
            self._connections.pop(peer, None)
            return
        name, unread = self._connections.get(peer, (b"", b""))
        unread += data
        if not name and len(unread) >= NAME_SIZE:
            name, unread = unread[:NAME_SIZE], unread[NAME_SIZE:]
            if (channel := self._channels.get(name)) and not channel.peer:
                channel.peer = peer
                channel.flush()
        if name and (name not in self._channels or self._channels[name].peer != peer):
            unread = b""  # Nothing is unpickled for a process that is not, or no longer, ours.
        while name and len(unread) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                break
            self.events.append((name, pickle.loads(unread[LENGTH.size : end])))
            unread = unread[end:]
        self._connections[peer] = name, unread
