"""The stores that this process's pool was given with --store."""

from collections.abc import Mapping

stores: Mapping[str, str] | None = None  # paths by content id; None outside a pool's workers
