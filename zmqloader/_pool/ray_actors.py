"""This module holds the two Ray actors behind `zmqloader.ray`."""

import dataclasses
import itertools
import os
import socket
import sys
import threading
from typing import Any

import ray

from zmqloader._base.errors import PoolError, ZmqLoaderError
from zmqloader._pool.child_pool import ChildPool
from zmqloader._pool.server import PoolSetup
from zmqloader._wire.addresses import join_address


class PoolActor:
    """An actor that runs one pool, and tells the directory its address or why it cannot start.

    The actor exits when its pool dies. Ray then restarts the actor, which starts a new pool.
    """

    def __init__(self, setup: PoolSetup, directory: Any, number: int) -> None:
        self._stopping = False
        self._pool = None
        bind = join_address(ray.util.get_node_ip_address(), 0)
        try:
            self._pool = ChildPool(dataclasses.replace(setup, bind=bind))
        except ZmqLoaderError as error:
            failure = f"a pool cannot start on {socket.gethostname()}: {error}"
            print(f"zmqloader: {failure}", file=sys.stderr)  # Ray shows this in the driver.
            ray.get(directory.report.remote(number, PoolError(failure)))
            return
        ray.get(directory.report.remote(number, self._pool.address))
        threading.Thread(target=self._exit_with, args=(self._pool,), daemon=True).start()

    def stop(self) -> None:
        """Drain the pool, and wait until it has exited."""
        self._stopping = True
        if self._pool is not None:
            self._pool.drain()
            self._pool.wait()

    def _exit_with(self, pool: ChildPool) -> None:
        pool.wait()
        if not self._stopping:
            os._exit(1)


class Directory:
    """An actor that owns the pool actors and knows their addresses.

    These are kept in an actor so that every copy of a RayPools object, in any process, sees the
    same pools.
    """

    def __init__(self, setup: PoolSetup, options: dict[str, Any]) -> None:
        self._setup = setup
        self._options = options
        self._numbers = itertools.count()
        self._actors: dict[int, Any] = {}
        self._reports: dict[int, str | PoolError] = {}

    def scale(self, count: int) -> list[Any]:
        """Add or remove pool actors until there are `count`.

        Those without a running pool are removed first. A removed actor that has not reported yet is
        killed. The others are returned, so that the caller can drain them.
        """
        directory = ray.get_runtime_context().current_actor
        while len(self._actors) < count:
            number = next(self._numbers)
            actor_class: Any = ray.remote(PoolActor)
            self._actors[number] = actor_class.options(**self._options).remote(
                self._setup, directory, number
            )
        started_first = sorted(
            self._actors, key=lambda n: not isinstance(self._reports.get(n), str)
        )
        running = []
        for number in started_first[count:]:
            actor = self._actors.pop(number)
            if self._reports.pop(number, None):
                running.append(actor)
            else:
                ray.kill(actor)
        return running

    def report(self, number: int, outcome: str | PoolError) -> None:
        """Record the address of a pool that has started, or the error of one that could not."""
        if number in self._actors:
            self._reports[number] = outcome

    def reports(self) -> list[str | PoolError]:
        return list(self._reports.values())
