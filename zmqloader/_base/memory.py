"""Finds how much memory this process can use, which in a container may be less than it sees."""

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
