"""This module lets trainers find pools through a shared folder (`serve --announce`).

Each pool keeps a `.pool` file there that holds its address, and renews the file regularly. A pool
that is killed leaves its file behind, so readers ignore files that are too old.

Others may be able to write to the folder, so neither side trusts what it finds there.
"""

import logging
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

from zmqloader._base.errors import PoolError
from zmqloader._wire.addresses import parse_address

logger = logging.getLogger("zmqloader")

_SUFFIX = ".pool"
_RENEW_SECONDS = 30
_STALE_SECONDS = 600
_LONGEST_FILE = 1024


class Announcement:
    """One pool's file in the folder. A thread renews it until it is withdrawn."""

    def __init__(self, folder: Path, address: str) -> None:
        self._address = address
        self._path = folder / (re.sub(r"[^\w.-]", "_", address.removeprefix("tcp://")) + _SUFFIX)
        self._withdrawn = threading.Event()
        try:
            self._write()
        except OSError as error:
            raise PoolError(f"cannot announce the pool in {folder}: {error}") from None
        # A shared file system can stall, so the pool's main thread does not renew the file.
        self._thread = threading.Thread(target=self._renew_until_withdrawn, daemon=True)
        self._thread.start()

    def withdraw(self) -> None:
        """Have the thread delete the file, and wait up to 2 s for that."""
        if not self._withdrawn.is_set():
            self._withdrawn.set()
            self._thread.join(2)

    def _write(self) -> None:
        """Replace the file in one step, so that no reader sees half of it."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(".draft")
        # Writing to an old draft would follow a link, and so could overwrite any file of this user.
        draft.unlink(missing_ok=True)
        with draft.open("x") as file:
            file.write(self._address + "\n")
        draft.replace(self._path)

    def _renew_until_withdrawn(self) -> None:
        while not self._withdrawn.wait(_RENEW_SECONDS):
            try:
                self._write()
            except OSError as error:
                logger.warning("cannot renew the announcement %s: %s", self._path, error)
        with suppress(OSError):
            self._path.unlink()


def read_announcements(folder: Path) -> list[str]:
    """Return the addresses in the folder's `.pool` files, leaving out the stale ones."""
    renewed = {}
    for name in sorted(os.listdir(folder)):
        if name.endswith(_SUFFIX):
            with suppress(OSError, ValueError):  # it was just deleted, or holds no address
                path = folder / name
                renewed[_read_address(path)] = path.stat().st_mtime
    # This machine's clock may be ahead of the file server's, so ages are measured from the time
    # of the newest file if that is earlier.
    now = min(time.time(), max(renewed.values(), default=0))
    return [address for address, when in renewed.items() if now - when < _STALE_SECONDS]


def _read_address(path: Path) -> str:
    """Return the address in one file, or raise ValueError. It may be a pipe or a device."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
    try:
        data = os.read(descriptor, _LONGEST_FILE + 1)
    finally:
        os.close(descriptor)
    if len(data) > _LONGEST_FILE:
        raise ValueError(f"{path} is too long")
    return parse_address(data.decode())
