"""Runs commands in forks, which start at once, and kills them at chosen moments.

On Windows they run in new interpreters.
"""

import gc
import io
import itertools
import multiprocessing.connection
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random
from typing import NamedTuple

import cloudpickle

from zmqloader._cli import main
from zmqloader._store.store import open_store, store_exists
from zmqloader._store.writing import writer

WINDOWS = sys.platform == "win32"
DEADLINE = 240 if WINDOWS else 60
KILL = signal.SIGTERM if WINDOWS else signal.SIGKILL  # On Windows, no process can handle this.
KILLED = KILL if WINDOWS else -KILL  # the exit code
# Python reports these calls before it makes them. Every step of publishing a store is among them.
# A test may report each request to an object store, with `sys.audit("request")`.
FILE_CALLS = {"open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "request"}
LAST_CALLS = 40  # about as many as publishing takes


class Ending(NamedTuple):
    status: int
    output: str
    seconds: float
    calls: int  # the number of FILE_CALLS, if the command ran to its end


class _ByValue(NamedTuple):
    function: object

    def __reduce__(self):
        return cloudpickle.loads, (cloudpickle.dumps(self.function),)


class Command:
    """A `zmqloader` command that is running in a fork. `prepare` is called there first."""

    def __init__(self, *arguments, at_call=None, prepare=lambda: None):
        context = multiprocessing.get_context("spawn" if WINDOWS else "fork")
        prepare = _ByValue(prepare) if WINDOWS else prepare
        self._answer, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_run, args=(arguments, at_call, prepare, sender))
        gc.freeze()  # The finalizers of inherited garbage may wait for threads that a fork lacks.
        self._process.start()
        gc.unfreeze()
        self._started = time.monotonic()
        sender.close()

    def wait(self, kill_after=None):
        try:
            seconds = DEADLINE if kill_after is None else kill_after
            has_ended = bool(multiprocessing.connection.wait([self._answer], seconds))
            assert has_ended or kill_after is not None, "the command hangs"
            answer = KILLED, "", 0
            try:
                answer = self._answer.recv() if has_ended else answer
            except EOFError:
                self._process.join(DEADLINE)
                answer = self._process.exitcode, f"it ended with {self._process.exitcode}", 0
            return Ending(*answer[:2], time.monotonic() - self._started, answer[2])
        finally:
            self._process.kill()
            self._process.join(DEADLINE)
            self._answer.close()


def _run(arguments, at_call, prepare, sender):
    calls, output = itertools.count(), io.StringIO()

    def count(event, _arguments):
        if event in FILE_CALLS and next(calls) == at_call:
            os.kill(os.getpid(), KILL)

    prepare()
    sys.addaudithook(count)
    sys.stdout = sys.stderr = output
    try:
        main.main(list(map(str, arguments)))
    except SystemExit as ending:
        sender.send((ending.code, output.getvalue(), next(calls)))
    except BaseException as error:
        sender.send((None, f"{output.getvalue()}{error!r}", 0))


def succeed(*arguments, **options):
    ending = Command(*arguments, **options).wait()
    assert ending.status == 0, ending.output
    return ending


def fail(*arguments, **options):
    ending = Command(*arguments, **options).wait()
    assert ending.status in (1, 2), ending.output
    return ending.output


def checked_id(location):
    """Read every record, and return the content id, or None if there is no store."""
    if not store_exists(str(location)):
        return None
    store = open_store(str(location))
    assert list(store.check_records()) == [None] * store.manifest.count
    return store.manifest.content_id


def hidden(folder):
    return sorted(path.name for path in Path(folder).glob(".*"))


def checkpoint_often():
    """Make a checkpoint after every third sample, so that small inputs have many."""
    writer.CHUNK_SAMPLES, writer._CHECKPOINT_SECONDS = 3, -1


def stop_at(number, ending=KILL):
    """Return a `prepare` that sends a signal when sample `number` is about to be written."""

    def prepare():
        checkpoint_often()
        append = writer.Writer.append

        def append_or_stop(self, sample):
            if self.count == number:
                os.kill(os.getpid(), ending)
            append(self, sample)

        writer.Writer.append = append_or_stop

    return prepare


def kill(*arguments, at_sample):
    ending = Command(*arguments, prepare=stop_at(at_sample)).wait()
    assert ending.status == KILLED, ending.output


def kill_at_random(arguments, store, reset, trials, seed, prepare=checkpoint_often):
    """Kill a command up to three times, run it to its end, and check the store after each run.

    `reset` puts back what was at `store` before. A kill comes after a random time, or at a random
    call to the file system, which also reaches steps that last for microseconds.
    Return a Counter of what the kills led to.
    """
    reset()
    old, quiet = checked_id(store), succeed(*arguments, prepare=prepare)
    new, seen, random = checked_id(store), Counter(), Random(seed)
    assert new != old
    for trial in range(trials):
        reset()
        for _ in range(random.randint(1, 3)):
            if trial % 3 == 0:
                Command(*arguments, prepare=prepare).wait(random.uniform(0, quiet.seconds))
            else:
                first = 0 if trial % 3 == 1 else max(0, quiet.calls - LAST_CALLS)
                call = random.randrange(first, quiet.calls)
                Command(*arguments, prepare=prepare, at_call=call).wait()
            found = checked_id(store)
            assert found in (old, new), f"trial {trial}"
            seen["old" if found == old else "new"] += 1
        rerun = Command(*arguments, prepare=prepare).wait()
        assert rerun.status == 0 or "already exists" in rerun.output, rerun
        assert checked_id(store) == new, f"trial {trial}"
        seen["resumed"] += "Going on" in rerun.output
    return seen
