"""This module is the code of the processes that stand between a pool's server and its workers.

    server
      blank process      has imported torch, and runs none of the user's code
        program process  has imported one program's modules, and holds the parts of its jobs
          template       has unpickled one job
            worker       makes batches for one trainer

Each is forked from the one above it, so what a process does reaches only those below it. A job's
arrays stay where the program process put them, and all its templates and workers share those pages
until they write to one. The server has threads and an open port, so it forks only the blank
process, before it has either.

The server sends these processes their requests from forked_jobs.py.
"""

import mmap
import os
import pickle
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from zmqloader._base.import_hooks import when_imported
from zmqloader._fetch.owned.search import prepare_search
from zmqloader._ship.loading import JobLoader, TrainerSetup
from zmqloader._ship.parts import Outline, Part
from zmqloader._ship.process_settings import fixed_hash_seed
from zmqloader._store import catalog
from zmqloader._workers.crash_log import CrashLog
from zmqloader._workers.forked.file_positions import FilePositions
from zmqloader._workers.forked.inherited import Inheritance
from zmqloader._workers.forking import AdoptingParent, Parent
from zmqloader._workers.processes import run_and_exit
from zmqloader._workers.spawner import new_interpreter
from zmqloader._workers.template import serve_workers
from zmqloader._workers.worker import WorkerSetup


class StartProgram(NamedTuple):
    """A request to the blank process."""

    name: bytes
    hash_seed: str  # as in Open
    address: str  # the Unix socket to which program processes and templates connect
    worker_setup: WorkerSetup


class Piece(NamedTuple):
    """A request to a program process to store some bytes of a part. It answers with Stored."""

    part: Part
    offset: int
    data: bytes


class DropParts(NamedTuple):
    """A request to a program process to free some parts."""

    keys: list[bytes]


class StartTemplate(NamedTuple):
    """A request to a program process that has all of a job's parts."""

    name: bytes
    outline: Outline
    setup: bytes  # the pickled TrainerSetup of one of the job's trainers
    # The program process imports the job's modules, so that later templates need not. An import may
    # crash or hang, so this is false if that could harm another loader.
    shares_imports: bool


class Stored(NamedTuple):
    """A program process has stored a Piece."""


class Loaded(NamedTuple):
    """A template is ready to fork workers."""

    has_failed: bool  # The job could not be unpickled, and its workers will say why.


def run_blank(channel: socket.socket) -> None:
    """Run the blank process."""
    parent = AdoptingParent(channel)
    _prepare_libraries()
    parent.serve(lambda request: parent.fork(request.name, partial(_run_program, request)))


def _prepare_libraries() -> None:
    # A process that has used the threads of either library cannot use them after a fork.
    when_imported("cv2", lambda cv2: cv2.setNumThreads(0))
    with suppress(Exception):  # A pool whose jobs do without torch need not have it.
        import torch

        torch.set_num_threads(1)


def _run_program(request: StartProgram, crash_log: CrashLog) -> None:
    if request.hash_seed in ("", fixed_hash_seed()):
        _ProgramProcess(request, crash_log).run()
        return
    # Samples may depend on how strings are hashed, and only a new interpreter can change that.
    reader, writer = os.pipe()
    os.write(writer, pickle.dumps((request, crash_log)))
    os.dup2(reader, 0)
    for descriptor in crash_log:
        os.set_inheritable(descriptor, True)
    code = f"import {__name__} as processes; processes.continue_program()"
    command, variables = new_interpreter(code, request.hash_seed)
    os.execve(command[0], command, variables)


def continue_program() -> None:
    """Run a program process in the interpreter that `_run_program` has started."""
    request, crash_log = pickle.load(sys.stdin.buffer)
    _prepare_libraries()
    run_and_exit(_ProgramProcess(request, crash_log).run)


class _ProgramProcess:
    """The main loop of a program process."""

    def __init__(self, request: StartProgram, crash_log: CrashLog) -> None:
        self._address, self._worker_setup = request.address, request.worker_setup
        self._parent = self._connect(request.name, crash_log)
        self._parts: dict[bytes, mmap.mmap] = {}
        self._loader: JobLoader | None = None

    def run(self) -> None:
        self._parent.serve(self._handle)

    def _connect(self, name: bytes, crash_log: CrashLog) -> Parent:
        """Open this process's control channel. Its secret name shows the server who it is."""
        crash_log.enable_dumps()
        channel = socket.socket(socket.AF_UNIX)
        try:
            channel.connect(self._address)
            channel.sendall(name)
        except ConnectionError:  # The server has ended since it asked for this process.
            sys.exit()
        return Parent(channel)

    def _handle(self, request: Piece | DropParts | StartTemplate) -> None:
        match request:
            case Piece(part, offset, data):
                if not offset:
                    self._parts[part.key] = _allocate(part.size)
                self._parts[part.key][offset : offset + len(data)] = data
                self._parent.report(Stored())
            case DropParts(keys):
                for key in keys:
                    del self._parts[key]
            case StartTemplate(name, outline, pickled_setup, shares_imports):
                self._loader = self._loader or JobLoader(self._parts[outline.program.key])
                setup: TrainerSetup = pickle.loads(pickled_setup)
                if shares_imports:
                    self._loader.import_ahead(setup)
                    self._parent.take_signals()
                positions = FilePositions()
                self._parent.fork(name, partial(self._run_template, request, setup, positions))

    def _run_template(
        self,
        request: StartTemplate,
        setup: TrainerSetup,
        file_positions: FilePositions,
        crash_log: CrashLog,
    ) -> None:
        assert self._loader is not None
        file_positions.make_private()
        parent = self._connect(request.name, crash_log)
        catalog.served_paths = self._worker_setup.stores  # Unpickling may read a store.
        job = self._loader.load(request.outline, self._parts, setup)
        if job.error is None:
            prepare_search(job.job)
        parent.take_signals()
        parent.report(Loaded(job.error is not None))
        serve_workers(parent, self._worker_setup, job, Inheritance(job.job))


def _allocate(size: int) -> mmap.mmap:
    """Return private memory that is given back to the system as soon as it is freed."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # A fork then has far fewer page tables to copy.
    return memory
