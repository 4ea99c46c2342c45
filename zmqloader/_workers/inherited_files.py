"""Gives a forked worker its own position in each file that the trainer has open for reading.

Otherwise they all share one, and a dataset that opened a file in __init__ reads the wrong bytes.
"""

import os
import stat
import sys
from contextlib import suppress


def readable_file_positions() -> dict[int, int]:
    """By descriptor. Call before the fork, as the trainer may read on afterwards."""
    positions: dict[int, int] = {}
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # no /proc
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with suppress(OSError):
                    mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
                    if mode == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
                        positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def reopen_privately(positions: dict[int, int]) -> None:
    for descriptor, position in positions.items():
        with suppress(OSError):  # closed since, or no longer readable
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                continue
            # Through /proc this works even if the file has been renamed or deleted.
            private = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            try:
                os.lseek(private, position, os.SEEK_SET)
                os.dup2(private, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(private)
