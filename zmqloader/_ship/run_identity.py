"""This module tells one run from another, so that a pool shares modules only within a run.

A module may read the command line or the environment as it is imported, and keep the result where
the trainer cannot replace it.
"""

import os
import re
import secrets
import socket
import sys

_TOKEN = secrets.token_hex(16)
_RANK_OPTION = re.compile(r"--[\w-]*rank(?:=| )\d+")


def process_identity() -> str:
    """Return text that no other process has, not even a fork of this one."""
    return f"{_TOKEN} {os.getpid()}"


def run_identity() -> str:
    """Return text that the ranks of a run have in common: where they meet, or their arguments."""
    if not (port := os.environ.get("MASTER_PORT")):
        return _RANK_OPTION.sub("", " ".join(map(str, sys.argv[1:])))
    host = os.environ.get("MASTER_ADDR", "localhost")
    is_local = host in ("localhost", "::1") or host.startswith("127.")
    return f"{socket.gethostname() if is_local else host}:{port}"
