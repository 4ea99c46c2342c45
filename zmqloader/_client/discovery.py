"""Turns what the user gave as `pools=` into addresses, and keeps them up to date."""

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
    """Pools that a cluster engine runs."""

    _key: Key
    _remedy: str  # for when there is no pool

    @abc.abstractmethod
    def addresses(self) -> list[str]:
        """Where the pools are now."""


class GroupClosed(PoolError):
    """There is no use in waiting for its pools."""


PoolSpec: TypeAlias = str | Path | PoolGroup  # a str is an address, and a Path a folder
PoolsArgument: TypeAlias = (
    str | os.PathLike[str] | PoolGroup | Iterable[str | os.PathLike[str] | PoolGroup] | None
)


class Target(NamedTuple):
    address: str  # in numbers, as libzmq would stall every socket while it looks up a name
    name: str
    key: Key
    named: bool  # the user gave this very pool


def parse_pools(pools: PoolsArgument) -> tuple[PoolSpec, ...]:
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
        raise ValueError(f"{error}, or the path of a folder that pools announce in") from None


def key_for(specs: Iterable[PoolSpec], key_file: str | os.PathLike[str] | None) -> Key | None:
    """A group has its own."""
    return None if all(isinstance(spec, PoolGroup) for spec in specs) else load_key(key_file)


class Discovery:
    """Each entry that needs looking up has a thread, since any of them may block."""

    def __init__(
        self, specs: tuple[PoolSpec, ...], key: Key | None, notify: Callable[[], None]
    ) -> None:
        self.changed = True
        self.has_looked_up_all = False  # whether `targets` has had a first answer for every entry
        self._specs = specs
        self._key = key
        self._notify = notify
        self._found: dict[PoolSpec, list[Target]] = {}
        self._troubles: dict[PoolSpec, str] = {}
        self._unresolved: dict[
            PoolSpec, list[str]
        ] = {}  # troubles with the hosts that are announced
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
        self.changed = False
        found = self._found.copy()
        self.has_looked_up_all = all(spec in found for spec in self._specs)
        return {target.address: target for targets in found.values() for target in targets}

    @property
    def all_groups_closed(self) -> bool:
        return self._closed_groups.issuperset(self._specs)

    def troubles(self) -> list[str]:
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
            except Exception as error:  # it may pass, so what we knew stands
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
        """`resolved` keeps the address of each announced name, and when that was looked up."""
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
        return [Target(resolved[name][0], name, key, named=False) for name in sorted(resolved)]


def default_timeout(specs: tuple[PoolSpec, ...], has_served: bool) -> float:
    """An address that has never answered is likely a mistake. Others are worth waiting for."""
    likely_mistake = not has_served and all(isinstance(spec, str) for spec in specs)
    return FIRST_CONTACT_SECONDS if likely_mistake else OUTAGE_SECONDS
