"""Keeps forked children from holding a pool's connection open after we have closed it, or died."""

import os
import weakref
from contextlib import suppress

# For each connection, its descriptor and that socket's inode. libzmq may close it at any time.
_sockets: weakref.WeakKeyDictionary[object, tuple[int, int]] = weakref.WeakKeyDictionary()


def withhold_from_forks(owner: object, descriptor: int) -> None:
    with suppress(OSError):
        _sockets[owner] = descriptor, os.fstat(descriptor).st_ino


def _close_inherited() -> None:
    for descriptor, inode in list(_sockets.values()):
        with suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                os.close(descriptor)
    _sockets.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
