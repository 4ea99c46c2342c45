"""This module starts pools on a Ray cluster.

Ray places the pools and restarts them. The batches travel over ZeroMQ, as from any other pool.
"""

import logging
import os
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from zmqloader._base.extras import install_advice

try:
    import ray
except ImportError as error:
    raise ImportError(install_advice("zmqloader.ray", "ray", error)) from error

from zmqloader._base.errors import PoolError
from zmqloader._client.discovery import GroupClosed, PoolGroup
from zmqloader._pool.ray_actors import Directory
from zmqloader._pool.server import DRAIN_SECONDS, PoolSetup
from zmqloader._wire.keys import Key

__all__ = ["RayPools", "start_pools"]

logger = logging.getLogger("zmqloader")

_START_SECONDS = 30
_ANSWER_SECONDS = 30
_DIRECTORY_TRIES = 10


class RayPools(PoolGroup):
    """The pools that `start_pools` started. Pass it as `pools=` in any process of the cluster."""

    _remedy = "Has the Ray cluster a node with room for a pool? `ray status` tells."

    def __init__(self, _directory: Any, _key: Key) -> None:
        self._directory = _directory
        self._key = _key

    def __repr__(self) -> str:
        return "the Ray cluster"

    def addresses(self) -> list[str]:
        """Return the addresses of the pools that have started."""
        return [report for report in self._ask("reports") if isinstance(report, str)]

    def scale(self, count: int) -> None:
        """Change the number of pools to `count`, even during an epoch.

        A pool that is removed finishes its batches first.
        """
        _check_count("count", count, least=0)
        surplus = self._ask("scale", count)
        stops = [actor.stop.remote() for actor in surplus]
        if stops:
            ray.wait(stops, num_returns=len(stops), timeout=DRAIN_SECONDS + 5)
        for actor in surplus:
            ray.kill(actor)

    def close(self) -> None:
        """Stop the pools. They also end with the process that started them."""
        if ray.is_initialized():
            with suppress(GroupClosed, ray.exceptions.RayActorError):
                self.scale(0)
            ray.kill(self._directory)

    def __enter__(self) -> "RayPools":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of the directory actor, and wait for its result."""
        if not ray.is_initialized():  # A call would make Ray start a new cluster.
            raise PoolError("this process is not connected to Ray")
        try:
            answer = getattr(self._directory, method).remote(*arguments)
            return list(ray.get(answer, timeout=_ANSWER_SECONDS))
        except ray.exceptions.ActorDiedError as error:
            raise GroupClosed("the pools have been closed, or their node has died") from error


def start_pools(
    count: int,
    workers: int,
    *,
    stores: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    encrypt: bool = False,
    **actor_options: Any,
) -> RayPools:
    """Start `count` pools of `workers` workers each, with a new key of their own.

    The call waits up to 30 s for the first pool. The others join when Ray has room for them.

    Args:
        stores: The paths of stores on the pools' machines, as for `zmqloader serve --store`.
        encrypt: Whether to encrypt all traffic, as with `zmqloader serve --encrypt`.
        actor_options: Ray's options for each pool's actor. By default a pool reserves one CPU for
            each worker.
    """
    _check_count("count", count, least=0)
    _check_count("workers", workers, least=1)
    paths = [stores] if isinstance(stores, str | os.PathLike) else stores
    # The key travels through Ray, so the user's own key is not used.
    key = Key(secrets.token_hex(32).encode(), "that start_pools made")
    setup = PoolSetup("", workers, key, [os.fspath(path) for path in paths], encrypt)
    options = {"num_cpus": workers, "max_restarts": -1, **actor_options}
    directory = _start_directory(setup, options)
    pools = RayPools(directory, key)
    try:
        pools.scale(count)
        deadline = time.monotonic() + _START_SECONDS
        while count and not (reports := pools._ask("reports")) and time.monotonic() < deadline:
            time.sleep(0.05)
        if count and reports and isinstance(reports[0], PoolError):
            raise reports[0]
        if count and not reports:
            logger.warning("zmqloader: Ray has not yet found room for a pool with %s", options)
    except BaseException:
        ray.kill(directory)
        raise
    return pools


def _start_directory(setup: PoolSetup, options: dict[str, Any]) -> Any:
    """Start the actor that keeps track of the pools.

    It runs on the caller's node, so that the loss of any other node cannot end it.
    """
    if not ray.is_initialized():
        ray.init()
    node = ray.get_runtime_context().get_node_id()
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
    actor_class: Any = ray.remote(Directory)
    # Creating the actor can fail, because Ray may ask a node that has died unnoticed or that does
    # not know this node yet. Ray's max_restarts would also retry, but it would then restart the
    # actor after a later death too, and the new actor would not know the pools.
    for _ in range(_DIRECTORY_TRIES):
        directory = actor_class.options(num_cpus=0, scheduling_strategy=here).remote(setup, options)
        try:
            ray.get(directory.reports.remote())
        except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as error:
            failure = error
            ray.kill(directory)
            time.sleep(1)
        else:
            return directory
    raise PoolError(f"Ray cannot start the actor that keeps track of the pools: {failure}")


def _check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
