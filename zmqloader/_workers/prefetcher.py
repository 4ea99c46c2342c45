"""A worker's thread for `Ahead` messages. Finding records can take a round trip to the server."""

import threading
from queue import SimpleQueue

from zmqloader._fetch.stores import StoreMap
from zmqloader._workers.forked.deadlocks import mark_as_our_thread


class Prefetcher:
    """Starts to fetch the runs of samples that are put in its queue."""

    def __init__(self, stores: StoreMap) -> None:
        self.queue: SimpleQueue[list[int]] = SimpleQueue()
        self._stores = stores
        threading.Thread(target=self._run, name="zmqloader-prefetcher", daemon=True).start()

    def _run(self) -> None:
        mark_as_our_thread()
        while True:
            self._stores.later(self.queue.get())
