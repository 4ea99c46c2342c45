"""Which pools a trainer has links to, as they come and go, and why it has none."""

import logging
from collections.abc import Callable

from zmqloader._base.errors import PoolError
from zmqloader._client.connection import LinkLost, State
from zmqloader._client.discovery import Discovery, Entry, PoolGroup, Target, default_timeout
from zmqloader._client.job_connection import PoolLink
from zmqloader._ship.pickled_job import PickledJob
from zmqloader._wire import sockets
from zmqloader._wire.keys import Key
from zmqloader._wire.messages import ProtocolError

logger = logging.getLogger("zmqloader")

_MOST_EXPLAINED = 4
_REFUSED_SECONDS = 3
_REMEDY = "Is `zmqloader serve` running there, with a --bind address that this machine can reach?"


class Membership:
    def __init__(
        self,
        context: sockets.Context,
        pools: tuple[Entry, ...],
        key: Key | None,
        encrypt: bool,
        pool_timeout: float | None,
        notify: Callable[[], None],
    ) -> None:
        self.links: list[PoolLink] = []
        self.discovery = Discovery(pools, key, notify)
        self.started = False  # once it is, a refusal is no longer an error while others serve
        self._context = context
        self._pools = pools
        self._encrypt = encrypt
        self._pool_timeout = pool_timeout
        self._job: PickledJob | None = None
        self._ranks = 1
        self._has_served = False

    @property
    def has_settled(self) -> bool:
        """Whether every pool has answered, in one way or another."""
        return self.discovery.has_looked and all(k.ready or k.trouble for k in self.links)

    @property
    def is_served(self) -> bool:
        return any(link.state is State.JOINED and not link.draining for link in self.links)

    @property
    def timeout(self) -> float:
        if self._pool_timeout is not None:
            return self._pool_timeout
        return default_timeout(self._pools, self._has_served)

    def open(self, job: PickledJob, ranks: int) -> None:
        self._job, self._ranks = job, ranks
        for link in self.links:
            link.open(job, ranks)

    def update(self) -> None:
        """A pool that is no longer listed is kept for as long as it serves."""
        targets = self.discovery.targets()
        kept = []
        for link in self.links:
            if targets.pop(link.target.address, None) or link.state is State.JOINED:
                kept.append(link)
            else:
                link.close()
        self.links = kept
        for target in targets.values():
            self._add(target)

    def lose(self, link: PoolLink, error: LinkLost | ProtocolError, in_epoch: bool) -> None:
        was_joined, was_refused = link.state is State.JOINED, link.refused
        self._has_served |= was_joined
        if was_joined and link.draining:
            link.close()
        link.drop(error)
        if was_joined and in_epoch:
            level = logging.INFO if link.draining else logging.WARNING
            logger.log(level, "zmqloader: %s %s; trying to reconnect", link, link.trouble)
        elif link.refused and not was_refused and self.started:
            logger.warning("zmqloader: %s %s", link, link.trouble)

    def conclude_greeting(self, has_workers: bool) -> None:
        """A mistake in the set-up is an error, however short the epoch."""
        for link in self.links:
            if link.refused and link.target.named and not self.started:
                raise PoolError(f"{link} {link.trouble}")
        if not self.started:
            self.check_refusals(waited=0)
        self.started = True
        absent = [
            f"{link} {link.trouble if link.refused else 'has not answered'}"
            for link in sorted(self.links, key=lambda link: not link.refused)
            if link.state is not State.JOINED and (has_workers or link.refused)
        ]
        for trouble in [*absent, *self.discovery.troubles() * has_workers][:_MOST_EXPLAINED]:
            logger.warning("zmqloader: %s; going on without it", trouble)

    def check_refusals(self, waited: float) -> None:
        """Do not wait for pools that refuse us, if no other has ever answered."""
        refusing = [link for link in self.links if link.refused]
        none_to_come = len(refusing) == len(self.links) or waited > _REFUSED_SECONDS
        if refusing and none_to_come and not self._has_served:
            raise PoolError(f"{refusing[0]} {refusing[0].trouble}")
        if self.discovery.is_hopeless and self._pools:
            raise PoolError("; ".join(self.discovery.troubles()))

    def describe(self) -> str:
        names = [link.target.name for link in self.links[:_MOST_EXPLAINED]]
        return ", ".join(names or map(str, self._pools))

    def outage(self) -> PoolError:
        causes = [link.diagnose() for link in self.links[:_MOST_EXPLAINED]]
        causes += self.discovery.troubles()[:_MOST_EXPLAINED]
        remedy = next((e._remedy for e in self._pools if isinstance(e, PoolGroup)), _REMEDY)
        return PoolError(
            f"{'; '.join(causes)}. Gave up after {self.timeout:g} s (pool_timeout). {remedy}"
        )

    def close(self) -> None:
        self.discovery.close()
        for link in self.links:
            link.close()

    def _add(self, target: Target) -> None:
        self.links.append(link := PoolLink(self._context, target, self._encrypt))
        if self._job is not None:
            link.open(self._job, self._ranks)
