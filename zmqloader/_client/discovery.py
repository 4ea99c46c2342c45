"""This module turns what the user gave as `pools=` into addresses, and keeps them up to date.

Each item of `pools=` becomes a spec: an address, a folder in which pools announce themselves, or a
PoolGroup. One spec can stand for several pools, and each of those is a Target.
"""

import abc
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from zmqloader._base.errors import PoolError
from zmqloader._wire import addresses
from zmqloader._wire.announcements import read_announcements
from zmqloader._wire.keys import Key, load_key

FIRST_CONTACT_SECONDS = 10.0
OUTAGE_SECONDS = 300.0
_INTERVAL_SECONDS = 2.0
_RESOLVE_SECONDS = 10.0  # between lookups of the hosts that are announced
_SECONDS_PER_SPEC = 0.5  # so that many ranks with long lists do not flood a name server


class PoolGroup(abc.ABC):
    """The base class for a set of pools that a cluster engine runs, such as RayPools."""

    _key: Key
    _remedy: str  # the advice in the error that says that there is no pool

    @abc.abstractmethod
    def addresses(self) -> list[str]:
        """Return the pools' current addresses. Raise GroupClosed if they are gone for good."""


class GroupClosed(PoolError):
    """A PoolGroup has been closed, so there is no use in waiting for its pools."""


PoolSpec: TypeAlias = str | Path | PoolGroup  # A str is an address, and a Path is a folder.
PoolsArgument: TypeAlias = (
    str | os.PathLike[str] | PoolGroup | Iterable[str | os.PathLike[str] | PoolGroup] | None
)


class Target(NamedTuple):
    """One pool that has been found, with all that is needed to connect to it."""

    address: str  # It is numeric, because libzmq stalls every socket while it looks up a name.
    name: str  # what messages call the pool
    key: Key
    named: bool  # True if the user gave this one pool's address, so that its refusal is an error
    # These are the entries of folders and groups that lead to `address`. There are none if the user
    # gave the address or its host name.
    listed_as: frozenset[str] = frozenset()


def parse_pools(pools: PoolsArgument) -> tuple[PoolSpec, ...]:
    """Check the `pools=` argument, and return it as specs. No host name is looked up."""
    if pools is None:
        return ()
    return tuple(map(_parse_spec, [pools] if _is_single(pools) else pools))  # type: ignore[arg-type]


def _is_single(pools: object) -> bool:
    return isinstance(pools, str) or not isinstance(pools, Iterable)


def _parse_spec(spec: object) -> PoolSpec:
    if isinstance(spec, PoolGroup):
        return spec
    if isinstance(spec, os.PathLike):
        return Path(spec).expanduser().absolute()
    if isinstance(spec, str):
        text = spec.removeprefix("file://")
        if "://" not in text and (os.sep in text or "/" in text or os.path.isdir(text)):
            return Path(text).expanduser().absolute()
    try:
        return addresses.parse_address(spec)  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(
            f"{error}, or the path of a folder that pools announce in, such as ./pools"
        ) from None


def key_for(specs: Iterable[PoolSpec], key_file: str | os.PathLike[str] | None) -> Key | None:
    """Load the key that the specs need. Return None if all are groups, which have their own."""
    return None if all(isinstance(spec, PoolGroup) for spec in specs) else load_key(key_file)


class Discovery:
    """Finds the pools that the specs stand for, and keeps looking until it is closed.

    A lookup can block, so each spec that needs one has its own thread. When a thread finds a
    change, it sets `changed` and calls `notify`.
    """

    def __init__(
        self, specs: tuple[PoolSpec, ...], key: Key | None, notify: Callable[[], None]
    ) -> None:
        self.changed = True
        self.has_looked_up_all = False  # whether the last `targets` covered every spec
        self._specs = specs
        self._key = key
        self._notify = notify
        self._found: dict[PoolSpec, list[Target]] = {}
        self._troubles: dict[PoolSpec, str] = {}  # what to say if the spec has no pool
        self._unresolved: dict[PoolSpec, list[str]] = {}  # why announced hosts were not found
        self._closed_groups: set[PoolSpec] = set()
        self._closed = threading.Event()
        for spec in specs:
            if isinstance(spec, str) and addresses.is_numeric(spec):
                self._found[spec] = self._look_up(spec, {})
            else:
                threading.Thread(
                    target=self._keep_looking_up,
                    args=(spec,),
                    name="zmqloader-discovery",
                    daemon=True,
                ).start()

    def targets(self) -> dict[str, Target]:
        """Return the pools that are known now, by address, and clear `changed`."""
        self.changed = False
        found = self._found.copy()
        self.has_looked_up_all = all(spec in found for spec in self._specs)
        merged: dict[str, Target] = {}
        for targets in found.values():
            for target in targets:
                merged[target.address] = _merge(merged.get(target.address, target), target)
        return merged

    @property
    def all_groups_closed(self) -> bool:
        """True if every spec is a group that has been closed, so that no pool can appear."""
        return self._closed_groups.issuperset(self._specs)

    def troubles(self) -> list[str]:
        """Return a sentence for each spec that has no pool, and each host that is not found."""
        empty = [
            self._troubles.get(spec, f"looking up {spec} has not ended")
            for spec in self._specs
            if not self._found.get(spec)
        ]
        return empty + [trouble for each in self._unresolved.copy().values() for trouble in each]

    def close(self) -> None:
        self._closed.set()

    def _keep_looking_up(self, spec: PoolSpec) -> None:
        interval = max(_INTERVAL_SECONDS, _SECONDS_PER_SPEC * len(self._specs))
        resolved: dict[str, tuple[str, float]] = {}
        while True:
            try:
                found = self._look_up(spec, resolved)
                self._troubles[spec] = f"there is no pool in {spec}"
            except Exception as error:  # The failure may be brief, so the known pools are kept.
                found = self._found.get(spec, [])
                if isinstance(error, GroupClosed):
                    self._closed_groups.add(spec)
                    found = []
                reason = getattr(error, "strerror", None) or error
                verb = "reach the pool at" if isinstance(spec, str) else "list the pools in"
                self._troubles[spec] = f"cannot {verb} {spec}: {reason}"
            if found != self._found.get(spec):
                self._found[spec] = found
                self.changed = True
                self._notify()
            if self._closed.wait(interval):
                return

    def _look_up(self, spec: PoolSpec, resolved: dict[str, tuple[str, float]]) -> list[Target]:
        """Return the pools that one spec stands for now.

        `resolved` is a cache that holds the address of each announced name, and when it was looked
        up.
        """
        key = spec._key if isinstance(spec, PoolGroup) else self._key
        assert key is not None
        if isinstance(spec, str):
            found = [spec] if addresses.is_numeric(spec) else addresses.resolve(spec)
            if len(found) == 1:
                return [Target(found[0], spec, key, named=True)]
            return [Target(each, f"{each} (one of {spec})", key, named=False) for each in found]
        listed = read_announcements(spec) if isinstance(spec, Path) else spec.addresses()
        unresolved, now = [], time.monotonic()
        for name in resolved.keys() - listed:
            del resolved[name]
        for name in listed:
            try:
                if name not in resolved or now - resolved[name][1] > _RESOLVE_SECONDS:
                    resolved[name] = addresses.resolve(name)[0], now
            except OSError as error:
                if name not in resolved:
                    unresolved.append(
                        f"cannot look up the pool {name} ({error}). See its --advertise"
                    )
        self._unresolved[spec] = unresolved
        return [
            Target(resolved[name][0], name, key, named=False, listed_as=frozenset([name]))
            for name in sorted(resolved)
        ]


def _merge(first: Target, second: Target) -> Target:
    """Return one target for two that have the same address. One that the user gave wins."""
    if first.listed_as and second.listed_as:
        return second._replace(listed_as=first.listed_as | second.listed_as)
    return first if second.listed_as else second


def default_timeout(specs: tuple[PoolSpec, ...], has_served: bool) -> float:
    """Return how long to wait for a pool when the user gave no `pool_timeout`.

    The wait is short if there are only addresses and none has ever answered, because they are
    probably wrong. A folder, a group or a pool that has served before is worth waiting for.
    """
    likely_mistake = not has_served and all(isinstance(spec, str) for spec in specs)
    return FIRST_CONTACT_SECONDS if likely_mistake else OUTAGE_SECONDS
