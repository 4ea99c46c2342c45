"""Has glibc keep a pool's freed memory, as a relay's backlog of chunks keeps swelling and ebbing.

This changes the whole process, so it is for the server and never for a trainer.
"""

import ctypes
import sys

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_TOP_PAD, 64 << 20)  # a whole heap of a thread's arena, or it unmaps empty ones
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def return_freed_memory() -> None:
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)
