"""Works out the settings that apply on this host, from arguments, variables and defaults."""

import math
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from zmqloader._base.errors import StoreUnavailable
from zmqloader._store.folders import CacheSettings
from zmqloader._store.remote import blocks

FOLDER_VARIABLE = "ZMQLOADER_CACHE_DIR"
LIMIT_VARIABLE = "ZMQLOADER_CACHE_LIMIT"
TIMEOUT_VARIABLE = "ZMQLOADER_STORE_TIMEOUT"
_SMALLEST_LIMIT = 10**6
_LARGEST_DEFAULT = 100 * 10**9


def lacks_extra() -> bool:
    """Return True if a package of the extra `cloud` is missing. This imports none of them."""
    return not all(map(find_spec, ("boto3", "obstore", "platformdirs", "tenacity")))


def cache_in_effect(cache: CacheSettings) -> tuple[str, int]:
    """Return the folder that holds the blocks, and the limit in bytes. Nothing is created."""
    import platformdirs

    chosen = cache.folder or os.environ.get(FOLDER_VARIABLE)
    parent = os.path.expanduser(chosen or platformdirs.user_cache_dir("zmqloader"))
    folder = os.path.abspath(os.path.join(parent, blocks.FOLDER_NAME))
    limit = cache.limit if cache.limit is not None else _limit_from_variable()
    if limit is None:
        return folder, _default_limit(folder)
    if limit < _SMALLEST_LIMIT:
        raise StoreUnavailable(f"the cache's limit must be at least 1MB, and is {limit:,} bytes")
    return folder, limit


def nearest_existing(folder: str) -> Path:
    return next(path for path in (Path(folder), *Path(folder).parents) if os.path.exists(path))


def room_for(folder: str) -> int:
    """Return how large the cache in a folder could get before its disk is full."""
    return shutil.disk_usage(nearest_existing(folder)).free + _used_by(folder)


def without_overridden(cache: CacheSettings) -> CacheSettings:
    """Drop the settings that this host has variables for, as they were meant for another host."""
    return CacheSettings(
        None if os.environ.get(FOLDER_VARIABLE) else cache.folder,
        None if os.environ.get(LIMIT_VARIABLE) else cache.limit,
    )


def patience() -> float:
    """Return for how many seconds a request that keeps failing is tried."""
    text = os.environ.get(TIMEOUT_VARIABLE) or "120"
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise StoreUnavailable(f"{TIMEOUT_VARIABLE} must be a number of seconds, and is {text!r}")
    return seconds


def _limit_from_variable() -> int | None:
    if not (text := os.environ.get(LIMIT_VARIABLE)):
        return None
    import humanfriendly

    try:
        return int(humanfriendly.parse_size(text))
    except humanfriendly.InvalidSize:
        raise StoreUnavailable(
            f"{LIMIT_VARIABLE} must be a size such as 200GB, and is {text!r}"
        ) from None


def _default_limit(folder: str) -> int:
    """Allow half of the room on the disk, but do not shrink a cache that was given more."""
    wanted = min(room_for(folder) // 2, _LARGEST_DEFAULT)
    return max(wanted, _used_by(folder) + blocks.FOLDER_COST, _SMALLEST_LIMIT)


def _used_by(folder: str) -> int:
    return sum(blocks.list_segments(folder).values())
