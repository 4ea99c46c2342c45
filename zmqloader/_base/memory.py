"""Finds how much memory this process can use, which a container may limit, and maps new memory."""

import mmap
import os
import sys
from contextlib import suppress

from zmqloader._base.cpus import own_cgroups


def usable_memory() -> int:
    """Return the machine's bytes of memory, or a lower limit of its cgroup.

    Windows has no `sysconf`, and there this returns a number that stands for no limit.
    """
    limits = [sys.maxsize]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for folder in own_cgroups("memory"):
        for name in "memory.max", "memory.limit_in_bytes":  # cgroup versions 2 and 1
            with suppress(OSError, ValueError):  # "max", which means no limit, raises ValueError.
                limits.append(int((folder / name).read_text()))
    return min(limits)


def free_memory(available: int) -> int:
    """Return the machine's `available` bytes, or fewer if a cgroup has fewer below its limit.

    A cgroup's cached files count as free, because the system drops them when memory is needed.
    """
    for folder in own_cgroups("memory"):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with suppress(OSError, ValueError):
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = (counts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                available = min(available, free + sum(map(int, cached)))
    return available


def private_map(size: int) -> mmap.mmap:
    """Return new memory that no other process shares, not even a fork."""
    # Windows has no forks, and charges a copy-on-write map to the page file twice.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    return mmap.mmap(-1, size, access=access)
