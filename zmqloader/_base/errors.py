"""The errors that zmqloader raises itself. Their messages are written for the user."""


class ZmqLoaderError(RuntimeError):
    """Base class of zmqloader's own errors."""

    __module__ = "zmqloader"


class StoreError(ZmqLoaderError):
    """A store is missing, unfinished or damaged, or cannot be packed."""

    __module__ = "zmqloader"


class PoolError(ZmqLoaderError):
    """A pool is out of reach or refuses us, or its workers keep dying."""

    __module__ = "zmqloader"


def check_seeding(seeding: str) -> None:
    if seeding not in ("batch", "worker"):
        raise ValueError(f"seeding must be 'batch' or 'worker', not {seeding!r}")
