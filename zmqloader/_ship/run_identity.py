"""This module tells one run from another, so that a pool shares modules only within a run.

A module may read the command line or the environment as it is imported, and keep the result where
the trainer cannot replace it.
"""

import os
import re
import secrets
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

_TOKEN = secrets.token_hex(16)
_IMPORTED_AT = time.time()
_RANK_OPTION = re.compile(r"--[\w-]*rank(?:=| )\d+")


def process_identity() -> str:
    """Return text that no other process has, not even a fork of this one."""
    return f"{_TOKEN} {os.getpid()}"


def process_start() -> float:
    """Return when this process started, or without /proc when it imported this module."""
    with suppress(OSError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        return time.time() - age
    return _IMPORTED_AT


def run_identity() -> str:
    """Return text that the ranks of a run have in common: where they meet, or their arguments."""
    if not (port := os.environ.get("MASTER_PORT")):
        return _RANK_OPTION.sub("", " ".join(map(str, sys.argv[1:])))
    host = os.environ.get("MASTER_ADDR", "localhost")
    is_local = host in ("localhost", "::1") or host.startswith("127.")
    return f"{socket.gethostname() if is_local else host}:{port}"
