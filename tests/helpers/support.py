"""Helpers for tests that use real processes. Every wait has a deadline."""

import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from zmqloader._client.discovery import parse_pools
from zmqloader._client.query import ask_pools
from zmqloader._wire.keys import load_key

HELPERS = Path(__file__).parent
PROGRAMS = HELPERS / "programs"
TESTS = HELPERS.parent
ROOT = TESTS.parent
WINDOWS = sys.platform == "win32"
DEADLINE = 240 if WINDOWS else 60  # Under Wine, a process is slow to start.
KILL = signal.SIGTERM if WINDOWS else signal.SIGKILL  # On Windows, no process can handle this.
KILLED = KILL if WINDOWS else -KILL  # the exit code
ZMQLOADER = [sys.executable, "-m", "zmqloader"]


def wait_until(condition, what, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return value


def environment(**changes):
    """With the tests' datasets importable."""
    return {**os.environ, "PYTHONPATH": str(HELPERS), **changes}


def ray_variables(folder):
    """For a Ray that keeps its files in `folder`."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": str(folder),
        "HOME": str(folder),
        "RAY_worker_niceness": "0",  # At Ray's default of 15, other tests starve its workers.
    }


def run(command, *, check=True, seconds=DEADLINE, **options):
    options.setdefault("env", environment())
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=seconds, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def cli(*arguments, **options):
    return run([*ZMQLOADER, *arguments], **options)


def cli_error(*arguments, **options):
    done = cli(*arguments, check=False, **options)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    return done.stderr


def write_script(folder, source, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return [sys.executable, str(path)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def lacking(reason):
    """CI must not pass by skipping."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(tool):
    if not shutil.which(tool):
        lacking(f"needs {tool}")


def unshare(*flags):
    need("unshare")
    command = ["unshare", *flags, *(["--map-root-user"] if os.geteuid() else [])]
    if run([*command, "true"], check=False).returncode:
        lacking("needs permission to make namespaces")
    return command


def in_container(command, shm="ro", alone=False):
    """Run `command` with its own /dev/shm, and no network but loopback.

    If `alone`, it sees no other process either, and all that it starts ends with it.
    """
    need("ip")
    flags = ["--mount", "--net", *["--pid", "--kill-child", "--mount-proc"] * alone]
    setup = f'mount -t tmpfs -o {shm} tmpfs /dev/shm && ip link set lo up && exec "$@"'
    return [*unshare(*flags), "sh", "-c", setup, "sh", *command]


class Pool:
    """A real `zmqloader serve` on loopback."""

    def __init__(
        self, log, *options, workers=2, bind="tcp://127.0.0.1:0", env=None, hide=None, prefix=()
    ):
        """`hide` is a folder that is to be empty for it. `prefix` starts its command line."""
        self._log = log
        if hide:
            mount = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
            prefix = [*prefix, *unshare("--mount"), "sh", "-c", mount, hide]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [
                    *prefix,
                    *ZMQLOADER,
                    "serve",
                    "--bind",
                    bind,
                    "--workers",
                    str(workers),
                    *map(str, options),
                ],
                stdout=output,
                stderr=output,
                env=env or environment(),
            )
        try:
            self.address = self.wait_for_log(r"Serving on (\S+)")[1]
        except BaseException:
            self.stop()
            raise

    def log(self):
        return self._log.read_text(errors="replace")

    def folder(self):
        return psutil.Process(self.process.pid).cwd()

    def wait_for_log(self, pattern):
        return wait_until(lambda: re.search(pattern, self.log()), f"the pool logs {pattern!r}")

    def status(self):
        entries = parse_pools(self.address)
        ((_, answer),) = ask_pools(entries, load_key(None), "", DEADLINE)
        return answer

    def stop(self):
        if not WINDOWS:
            self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self.process.wait(DEADLINE)
        finally:
            self.process.kill()


def assert_same(actual, expected):
    """Equal, and of the same types all the way down."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.requires_grad == expected.requires_grad
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(actual, expected)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected
