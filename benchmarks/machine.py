"""Describes the machine that runs the benchmarks, without naming the host or a path."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import zmq


def describe_machine() -> str:
    """It does not import torch, whose pages would then be shared with the measured processes."""
    details, system = "", platform.system()
    with suppress(OSError):
        details = Path("/proc/cpuinfo").read_text()
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    model = re.search(r"^model name\s*: (.+)", details, re.MULTILINE)
    processor = " ".join(model[1].split()) if model else platform.processor() or "unknown processor"
    virtual = " (a virtual machine)" if re.search(r"\bhypervisor\b", details) else ""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{processor}{virtual}, {cores} logical cores, {memory:.0f} GiB of memory, "
        f"{system} on {platform.machine()}, Python {platform.python_version()}, "
        f"torch {version('torch')}, libzmq {zmq.zmq_version()}"
    )
