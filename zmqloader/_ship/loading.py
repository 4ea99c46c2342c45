"""This module makes a job from its parts, in a pool's processes or in a spawned worker."""

import importlib
import io
import os
import pickle
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from zmqloader._ship.job_pickler import load_job
from zmqloader._ship.modules.deferred_torch import torch_deferred
from zmqloader._ship.modules.importer import ShippedModules
from zmqloader._ship.modules.user_code import UserCode
from zmqloader._ship.parts import Outline
from zmqloader._ship.process_settings import ProcessSettings
from zmqloader._ship.shared_values import nothing_shared, write_shared_values


class Program(NamedTuple):
    """The code that a job runs in, and where. All the ranks and loaders of a run have the same."""

    code: UserCode
    import_path: list[str]  # the trainer's sys.path, without the folders of libraries
    folder: str | None  # the working folder to enter, or None to stay in the pool's
    users: str  # the identity of the run, or of the one process, that may use it


class TrainerSetup(NamedTuple):
    """What a worker needs besides its job. It may differ between ranks and between epochs."""

    folder: str  # the trainer's working folder, for messages
    started: float  # when the trainer's process started, as from `time.time()`
    imports: list[str]
    settings: ProcessSettings
    shared_values: bytes
    has_own_job: bool  # No other trainer has this job, so it is loaded with all these settings.


class LoadedJob(NamedTuple):
    """A job in the process that uses it, or the error that unpickling it raised."""

    job: Any
    error: Exception | None = None
    hint: str = ""  # text to add to every error of the job


class JobLoader:
    """Makes this process part of the trainer's program, and loads jobs of that program."""

    def __init__(self, pickled_program: Any) -> None:
        program: Program | None = pickle.loads(pickled_program)
        self._modules = ShippedModules(program.code if program else UserCode("", {}, {}))
        if program is None:  # A spawned local worker has the trainer's folder and path already.
            return
        if program.folder is not None:
            sys.path[:] = map(os.path.abspath, sys.path)
            with suppress(OSError):
                os.chdir(program.folder)
        # A shared disk may have what is not sent, such as compiled code.
        sys.path += [folder for folder in program.import_path if folder not in sys.path]
        self._modules.install()

    def import_ahead(self, setup: TrainerSetup) -> None:
        """Import what a job will need. A module that fails will fail again where it is needed."""
        importlib.invalidate_caches()
        self._modules.run_started = setup.started
        with setup.settings.while_loading():
            for name in setup.imports:
                with suppress(Exception, SystemExit):
                    importlib.import_module(name)
            self._modules.import_side_effect_modules()

    def load(self, outline: Outline, parts: dict[bytes, Any], setup: TrainerSetup) -> LoadedJob:
        """Unpickle a job, whose arrays then lie in `parts`. The other parts are freed."""
        arrays = [memoryview(parts[key]) for key, _ in outline.arrays]
        places = iter(pickle.loads(parts[outline.places.key])[0])
        buffers = (
            arrays[number][offset : offset + size]
            for number, offset, size in zip(places, places, places, strict=True)
        )
        stream = io.BufferedReader(_Joined(parts[key] for key, _ in outline.pickle))
        parts.clear()
        self.import_ahead(setup)
        write_shared_values(setup.shared_values)
        try:
            if setup.has_own_job:
                setup.settings.apply()
            with setup.settings.while_loading(), nothing_shared():
                job = load_job(stream, buffers)
                self._modules.import_side_effect_modules()
        except Exception as error:
            return LoadedJob(None, error, self._modules.failures)
        return LoadedJob(job, None, self._modules.failures)


def join_parts(outline: Outline, parts: Mapping[bytes, Any]) -> bytes:
    """Return a whole job as one string of bytes, for a spawned worker."""
    return b"".join([pickle.dumps(outline), *(parts[key] for key, _ in outline.parts)])


def load_joined(data: bytes, setup: TrainerSetup) -> LoadedJob:
    """Load the result of `join_parts`."""
    stream = io.BytesIO(data)
    outline: Outline = pickle.load(stream)
    parts = {key: bytearray(size) for key, size in outline.parts}
    for part in parts.values():
        stream.readinto(part)
    with torch_deferred():
        return JobLoader(parts[outline.program.key]).load(outline, parts, setup)


class _Joined(io.RawIOBase):
    """Reads several blocks as one stream, and lets go of each once it has been read."""

    def __init__(self, blocks: Iterable[Any]) -> None:
        self._unread = deque(memoryview(block) for block in blocks)

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._unread:
            return 0
        block = self._unread.popleft()
        size = min(len(block), len(target))
        target[:size] = block[:size]
        if size < len(block):
            self._unread.appendleft(block[size:])
        return size
