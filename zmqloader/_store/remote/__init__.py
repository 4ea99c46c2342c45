"""Gives access to a store in an object store, through a cache on this host's disk.

A process that reads a store never talks to the network, and starts no thread. It reads blocks from
the cache's files, and asks the host's transfer process for everything else. So it may fork at any
time, although the cloud client does not survive a fork.

In a process that uses a store:

- `folder.py` has the `Folder` and its `ByteSource`. `urls.py` checks a URL.
- `settings.py` works out the cache's folder and limit. `blocks.py` names and reads its files.
- `link.py` finds or starts the transfer process, and carries requests to it.

In the transfer process:

- `transfer_process.py` answers the requests.
- `downloads.py` decides what to fetch next, and `cache.py` keeps it within the limit.
- `bucket.py` makes requests and retries them, and `uploads.py` uses it to write.
- `failures.py` says what a failed request means. `aws.py` finds AWS's settings and credentials.
"""

from zmqloader._store.folders import CacheSettings, Folder
from zmqloader._store.remote.blocks import BLOCK_SIZE as BLOCK_SIZE
from zmqloader._store.remote.folder import RemoteFolder
from zmqloader._store.remote.settings import cache_in_effect


def open_remote_folder(location: str, cache: CacheSettings) -> Folder:
    """Return the Folder for a URL, or raise StoreError if it is not valid. Nothing is fetched."""
    return RemoteFolder(location, cache)


def remove_remote_tree(location: str) -> None:
    """Delete every object below a URL."""
    RemoteFolder(location, CacheSettings()).remove_all()


def cache_limit_of(cache: CacheSettings) -> int:
    """Return the limit that applies on this host, in bytes."""
    return cache_in_effect(cache)[1]
