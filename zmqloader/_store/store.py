"""Defines what the rest of zmqloader needs from a store, and opens one."""

from collections.abc import Sequence
from typing import Any, Protocol

from zmqloader._store.manifest import Manifest
from zmqloader._store.reader import StoreReader
from zmqloader._store.records import Header


class Store(Protocol):
    """An open store, which any thread or fork may read."""

    manifest: Manifest

    def read(self, index: int, names: Sequence[str] | None) -> tuple[Header, dict[str, Any]]:
        """Return a sample's header and the named fields, or all its fields if `names` is None.

        Images are not decoded. A damaged record or a missing field raises StoreError.
        """

    def read_ahead(self, indices: Sequence[int], block_size: int = 1) -> None:
        """Start to fetch these records, so that `read` waits less for them.

        With a `block_size` above 1, also fetch the whole blocks of consecutive records that they
        lie in. Errors are ignored here, because `read` reports them for the right record.
        """


def open_store(location: str) -> Store:
    """Open the store in the folder `location`, or raise a StoreError that says what is wrong."""
    return StoreReader(location)
