"""This module keeps a loader connected to its pools as they come and go.

It also decides whether a pool's failure is an error or a warning, and explains why no pool is
serving.
"""

import logging
from collections import Counter
from collections.abc import Callable

import zmq

from zmqloader._base.errors import PoolError
from zmqloader._client.connection import ConnectionLost, ConnectionState
from zmqloader._client.discovery import Discovery, PoolGroup, PoolSpec, Target, default_timeout
from zmqloader._client.job_connection import JobConnection, JobOffer
from zmqloader._wire import addresses, sockets
from zmqloader._wire.keys import Key
from zmqloader._wire.messages import ProtocolError

logger = logging.getLogger("zmqloader")

_MOST_EXPLAINED = 4  # the most pools that one message names
_REFUSED_SECONDS = 3  # the wait for the other pools when one has refused and none has served
_REMEDY = "Is `zmqloader serve` running there, with a --bind address that this machine can reach?"
_THREADS_FOR_FOUND_POOLS = 4  # A folder, a host name or a group may stand for any number of pools.


def count_io_threads(local_workers: int, pools: tuple[PoolSpec, ...]) -> int:
    """Return how many I/O threads a loader needs: one for each pool and each two local workers."""
    known = sum(isinstance(spec, str) and addresses.is_numeric(spec) for spec in pools)
    for_pools = known if known == len(pools) else max(len(pools), _THREADS_FOR_FOUND_POOLS)
    return for_pools + (local_workers + 1) // 2


class PoolSet:
    """A loader's connections, one for each pool that discovery has found."""

    def __init__(
        self,
        context: sockets.Context,
        pools: tuple[PoolSpec, ...],
        key: Key | None,
        encrypt: bool,
        pool_timeout: float | None,
        notify: Callable[[], None],
    ) -> None:
        self.connections: list[JobConnection] = []
        self.discovery = Discovery(pools, key, notify)
        # Once the first epoch has started, a refusal is only a warning while other pools serve.
        self.started = False
        self._context = context
        self._pools = pools
        self._encrypt = encrypt
        self._pool_timeout = pool_timeout
        self._offer: JobOffer | None = None  # None between epochs
        self.has_served = False

    @property
    def has_settled(self) -> bool:
        """True once every pool is ready for tasks or has failed."""
        return self.discovery.has_looked_up_all and all(
            connection.ready or connection.trouble or connection.declined
            for connection in self.connections
        )

    @property
    def is_served(self) -> bool:
        return any(connection.is_serving for connection in self.connections)

    @property
    def is_uploading(self) -> bool:
        """True if no pool has the job yet, and some pool is fetching it."""
        return self.is_served and not any(connection.has_job for connection in self.connections)

    @property
    def has_ending_workers(self) -> bool:
        return any(each.is_serving and each.has_ending_workers for each in self.connections)

    @property
    def pieces_sent(self) -> int:
        return sum(connection.pieces_sent for connection in self.connections)

    @property
    def timeout(self) -> float:
        """The number of seconds for which the loader may wait without any pool."""
        if self._pool_timeout is not None:
            return self._pool_timeout
        return default_timeout(self._pools, self.has_served)

    def open(self, offer: JobOffer) -> None:
        """Open the job on every pool, including those that are found later."""
        self._offer = offer
        for connection in self.connections:
            connection.open(offer)

    def end_epoch(self, keeps_workers: bool) -> None:
        self._offer = None
        for connection in self.connections:
            connection.end_epoch(keeps_workers)

    def update(self) -> None:
        """Connect to newly found pools, and close the connections to those no longer listed.

        A pool that is no longer listed is kept for as long as it stays connected.
        """
        targets = self.discovery.targets()
        kept = []
        for connection in self.connections:
            if target := targets.pop(connection.target.address, None):
                # The pool's name stays, because the loader's statistics are kept under it.
                connection.target = connection.target._replace(listed_as=target.listed_as)
            if target or connection.state is ConnectionState.JOINED:
                kept.append(connection)
            else:
                connection.close()
        self.connections = kept
        for target in targets.values():
            self._add(target)

    def lose(
        self, connection: JobConnection, error: ConnectionLost | ProtocolError, in_epoch: bool
    ) -> None:
        """Drop a connection that has failed, and log that if it matters to the user."""
        was_joined, was_refused = connection.state is ConnectionState.JOINED, connection.refused
        self.has_served |= was_joined
        if was_joined and connection.draining:
            connection.close()
        connection.drop(error)
        if was_joined and in_epoch:
            level = logging.INFO if connection.draining else logging.WARNING
            logger.log(
                level, "zmqloader: %s %s; trying to reconnect", connection, connection.trouble
            )
        elif connection.refused and not was_refused and self.started:
            logger.warning("zmqloader: %s %s", connection, connection.trouble)

    def check_first_answers(self, has_workers: bool) -> None:
        """End the wait for pools at the start of an epoch, and warn about the absent ones.

        At the first epoch, a refusal is an error if the user named that pool or if all pools
        refuse. It is raised here so that it shows even if the epoch is very short. `has_workers`
        says whether the loader has other workers to go on with.
        """
        for connection in self.connections:
            if connection.refused and connection.target.named and not self.started:
                raise PoolError(f"{connection} {connection.trouble}")
        if not self.started and not any(connection.declined for connection in self.connections):
            self.check_refusals(waited=0)
        self.started = True
        absent = [
            f"{connection} {connection.trouble if connection.refused else 'has not answered'}"
            for connection in sorted(
                self.connections, key=lambda connection: not connection.refused
            )
            if connection.state is not ConnectionState.JOINED
            and (has_workers or connection.refused)
        ]
        for trouble in [*absent, *self.discovery.troubles() * has_workers][:_MOST_EXPLAINED]:
            logger.warning("zmqloader: %s; going on without it", trouble)

    def check_refusals(self, waited: float) -> None:
        """Raise PoolError if there is no use in waiting for a pool any longer.

        That is so if pools decline the job, if they refuse this trainer and no other has ever
        served it, or if all the groups are closed. `waited` is the number of seconds that the
        loader has been without a pool.
        """
        declining = [connection for connection in self.connections if connection.declined]
        if declining and (len(declining) == len(self.connections) or waited > _REFUSED_SECONDS):
            raise PoolError(f"{declining[0]} {declining[0].declined}")
        refusing = [connection for connection in self.connections if connection.refused]
        none_to_come = len(refusing) == len(self.connections) or waited > _REFUSED_SECONDS
        if refusing and none_to_come and not self.has_served:
            raise PoolError(f"{refusing[0]} {refusing[0].trouble}")
        if self.discovery.all_groups_closed and self._pools:
            raise PoolError("; ".join(self.discovery.troubles()))

    def describe(self) -> str:
        """Name the first few pools, or the specs if no pool has been found."""
        names = [connection.target.name for connection in self.connections[:_MOST_EXPLAINED]]
        return ", ".join(names or map(str, self._pools))

    def outage_error(self) -> PoolError:
        """Return the error to raise when no pool has served for `timeout` seconds."""
        causes = [connection.diagnose() for connection in self.connections[:_MOST_EXPLAINED]]
        causes += self.discovery.troubles()[:_MOST_EXPLAINED]
        remedy = next(
            (spec._remedy for spec in self._pools if isinstance(spec, PoolGroup)), _REMEDY
        )
        return PoolError(
            f"{'; '.join(causes)}. Gave up after {self.timeout:g} s (pool_timeout). {remedy}"
        )

    def close(self) -> None:
        self.discovery.close()
        for connection in self.connections:
            connection.close()

    def _add(self, target: Target) -> None:
        # libzmq counts a connection only later, and so would give one thread all that come at once.
        loads = Counter(connection.io_thread for connection in self.connections)
        thread = min(range(int(self._context.get(zmq.IO_THREADS))), key=loads.__getitem__)
        connection = JobConnection(self._context, target, self._encrypt, thread)
        self.connections.append(connection)
        if self._offer is not None:
            connection.open(self._offer)
