"""This module is a worker's main loop, which takes tasks from its group and sends batches back.

crash_log.py and watchdog.py cut stacks at this module, which they recognise by its name.
"""

import hashlib
import math
import os
import pickle
import signal
from dataclasses import dataclass, field

import zmq

from zmqloader._codec.buffers import Bytes
from zmqloader._codec.encoder import Payload
from zmqloader._fetch.progress import describe
from zmqloader._ship.loading import LoadedJob
from zmqloader._store import catalog
from zmqloader._wire import sockets
from zmqloader._wire.messages import (
    Ahead,
    Begin,
    Chunk,
    Load,
    Message,
    Output,
    ProtocolError,
    Ready,
    Result,
    Task,
    Tasks,
    read_tasks,
)
from zmqloader._wire.signing import Session
from zmqloader._workers.batch_maker import BatchMaker
from zmqloader._workers.crash_log import CrashLog
from zmqloader._workers.forked.claims import release_claims
from zmqloader._workers.processes import finish_and_exit, on_sigterm, pose_as_child_process
from zmqloader._workers.watchdog import Watchdog

_IDLE_INTERVAL_MS = 1000  # a worker frees unused memory after this long without a message


@dataclass(frozen=True)
class WorkerSetup:
    """The settings that all the workers of a group share."""

    address: str
    secret: bytes = field(repr=False)
    stores: tuple[str, ...] | None  # a pool's `Catalog.paths`, or None for local workers


class Worker:
    """One worker's side of the group's socket. Its BatchMaker runs the user's code."""

    def __init__(
        self,
        setup: WorkerSetup,
        worker_id: int,
        name: bytes,
        crash_log: CrashLog | None,
        job: LoadedJob | None = None,
    ) -> None:
        """A worker that has not inherited its `job` is sent one."""
        sockets.reuse_freed_chunks()
        self._socket = sockets.open_socket(zmq.Context(), zmq.DEALER)
        self._socket.routing_id = name
        self._socket.rcvtimeo = _IDLE_INTERVAL_MS
        self._socket.connect(setup.address)
        self._has_small_buffer = setup.address.startswith("ipc://")
        self._session = Session(setup.secret, name, "connect")
        self._maker = BatchMaker(worker_id, job, in_pool=setup.stores is not None)
        self._watchdog = Watchdog(self._maker.progress, self._send, self._send_output)
        self._crash_log = crash_log
        self._is_new = True
        self._exit_code: int | None = None
        catalog.served_paths = setup.stores
        pose_as_child_process(worker_id)

    def run(self) -> None:
        on_sigterm(lambda: self.stop(-signal.SIGTERM))
        if self._crash_log:
            self._crash_log.enable_dumps()
        self._send(Ready(os.getpid()))
        self._watchdog.start()
        while True:
            try:
                message = self._session.verify(self._receive())
            except zmq.Again:
                self._maker.buffers.trim()
                self._send_output()
                continue
            if isinstance(message, Task):
                self._run_task(message)
            elif isinstance(message, Tasks):
                for task in read_tasks(message):
                    self._run_task(task)
            elif isinstance(message, Ahead):
                self._maker.read_ahead(message.runs)
            elif isinstance(message, Begin):
                setup = pickle.loads(message.setup) if message.setup else None
                self._maker.begin(message.workers, setup)
            elif isinstance(message, Load):
                self._load(message.job, self._socket.recv())

    def _receive(self) -> bytes:
        if not self._has_small_buffer:
            return self._socket.recv()
        frame = self._socket.recv(copy=False)
        sockets.enlarge_send_buffer(frame)
        self._has_small_buffer = False
        return frame.bytes

    def _load(self, digest: bytes, joined: bytes) -> None:
        if hashlib.sha256(joined).digest() != digest:
            raise ProtocolError("a job does not match its digest")
        self._maker.load(joined)

    def _run_task(self, task: Task) -> None:
        progress = self._maker.progress
        # Writing each step to the crash log costs system calls, so first attempts do not do it.
        crash_log = self._crash_log if task.attempt else None
        progress.is_logged = crash_log is not None
        if crash_log:
            progress.listeners.append(lambda step: crash_log.write_step(describe(step)))
        if self._is_new:
            self._is_new = False
            progress.listeners.append(self._watchdog.report_if_starting)
        self._watchdog.watch(task.ticket)
        reply, payloads = self._maker.make(task)
        release_claims()
        self._watchdog.unwatch()
        if self._exit_code is not None:  # stop() was called during the task
            finish_and_exit(self._exit_code)
        self._send_output()
        if isinstance(reply, Result) and payloads:
            self._send_in_chunks(reply, payloads)
        else:
            self._send(reply)
        progress.listeners.clear()
        if crash_log:
            crash_log.write_step("")

    def _send_output(self) -> None:
        if self._maker.output and (data := self._maker.output.take()):
            self._send(Output(data))

    def _send(self, message: Message) -> None:
        self._socket.send(self._session.sign(message))

    def _send_in_chunks(self, result: Result, payloads: list[Payload]) -> None:
        remaining = sum(result.sizes)
        for position, payload in enumerate(payloads):
            offset = 0
            for piece in payload.pieces:
                for data in _split(piece):
                    remaining -= len(data)
                    message: Message = (
                        Chunk(result.ticket, position, offset, len(data), remaining == 0)
                        if position or offset
                        else Result(*result[:4], first=len(data))
                    )
                    sockets.send(self._socket, self._session.sign(message), data)
                    offset += len(data)

    def stop(self, code: int = 0) -> None:
        """Exit now if the worker is idle, and otherwise when its batch is made.

        The dataset may be writing a cache file or holding a lock, so it is not interrupted.
        """
        self._exit_code = code
        if self._watchdog.ticket is None:
            finish_and_exit(code)


def _split(piece: Bytes) -> list[Bytes]:
    """Split bytes into chunks of equal size, which the receiver's malloc can reuse best."""
    if len(piece) <= sockets.CHUNK_SIZE:
        return [piece]
    step = math.ceil(len(piece) / math.ceil(len(piece) / sockets.CHUNK_SIZE))
    return [piece[start : start + step] for start in range(0, len(piece), step)]
