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
_SECONDS_PER_ENTRY = 0.5  # so that many ranks with long lists do not flood a name server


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
    return tuple(map(_parse_entry, [pools] if _is_one(pools) else pools))  # type: ignore[arg-type]


def _is_one(pools: object) -> bool:
    return isinstance(pools, str) or not isinstance(pools, Iterable)


def _parse_entry(entry: object) -> PoolSpec:
    if isinstance(entry, PoolGroup):
        return entry
    if isinstance(entry, os.PathLike):
        return Path(entry).expanduser().absolute()
    if isinstance(entry, str):
        text = entry.removeprefix("file://")
        if "://" not in text and (os.sep in text or "/" in text or os.path.isdir(text)):
            return Path(text).expanduser().absolute()
    try:
        return addresses.parse_address(entry)  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(f"{error}, or the path of a folder that pools announce in") from None


def key_for(entries: Iterable[PoolSpec], key_file: str | os.PathLike[str] | None) -> Key | None:
    """A group has its own."""
    return None if all(isinstance(entry, PoolGroup) for entry in entries) else load_key(key_file)


class Discovery:
    """Each entry that needs looking up has a thread, since any of them may block."""

    def __init__(
        self, entries: tuple[PoolSpec, ...], key: Key | None, notify: Callable[[], None]
    ) -> None:
        self.changed = True
        self.has_looked = False  # whether `targets` has had a first answer for every entry
        self._entries = entries
        self._key = key
        self._notify = notify
        self._found: dict[PoolSpec, list[Target]] = {}
        self._troubles: dict[PoolSpec, str] = {}
        self._unknown: dict[PoolSpec, list[str]] = {}  # troubles with the hosts that are announced
        self._ended: set[PoolSpec] = set()
        self._closed = threading.Event()
        for entry in entries:
            if isinstance(entry, str) and addresses.is_numeric(entry):
                self._found[entry] = self._look_up(entry, {})
            else:
                threading.Thread(
                    target=self._follow, args=(entry,), name="zmqloader-discovery", daemon=True
                ).start()

    def targets(self) -> dict[str, Target]:
        self.changed = False
        found = self._found.copy()
        self.has_looked = all(entry in found for entry in self._entries)
        return {target.address: target for targets in found.values() for target in targets}

    @property
    def is_hopeless(self) -> bool:
        return self._ended.issuperset(self._entries)

    def troubles(self) -> list[str]:
        empty = [
            self._troubles.get(entry, f"looking up {entry} has not ended")
            for entry in self._entries
            if not self._found.get(entry)
        ]
        return empty + [trouble for each in self._unknown.copy().values() for trouble in each]

    def close(self) -> None:
        self._closed.set()

    def _follow(self, entry: PoolSpec) -> None:
        interval = max(_INTERVAL_SECONDS, _SECONDS_PER_ENTRY * len(self._entries))
        resolved: dict[str, tuple[str, float]] = {}
        while True:
            try:
                found = self._look_up(entry, resolved)
                self._troubles[entry] = f"there is no pool in {entry}"
            except Exception as error:  # it may pass, so what we knew stands
                found = self._found.get(entry, [])
                if isinstance(error, GroupClosed):
                    self._ended.add(entry)
                    found = []
                reason = getattr(error, "strerror", None) or error
                verb = "reach the pool at" if isinstance(entry, str) else "list the pools in"
                self._troubles[entry] = f"cannot {verb} {entry}: {reason}"
            if found != self._found.get(entry):
                self._found[entry] = found
                self.changed = True
                self._notify()
            if self._closed.wait(interval):
                return

    def _look_up(self, entry: PoolSpec, resolved: dict[str, tuple[str, float]]) -> list[Target]:
        """`resolved` keeps the address of each announced name, and when that was looked up."""
        key = entry._key if isinstance(entry, PoolGroup) else self._key
        assert key is not None
        if isinstance(entry, str):
            found = [entry] if addresses.is_numeric(entry) else addresses.resolve(entry)
            if len(found) == 1:
                return [Target(found[0], entry, key, named=True)]
            return [Target(each, f"{each} (one of {entry})", key, named=False) for each in found]
        listed = read_announcements(entry) if isinstance(entry, Path) else entry.addresses()
        unknown, now = [], time.monotonic()
        for name in resolved.keys() - listed:
            del resolved[name]
        for name in listed:
            try:
                if name not in resolved or now - resolved[name][1] > _RESOLVE_SECONDS:
                    resolved[name] = addresses.resolve(name)[0], now
            except OSError as error:
                if name not in resolved:
                    unknown.append(f"cannot look up the pool {name} ({error}). See its --advertise")
        self._unknown[entry] = unknown
        return [Target(resolved[name][0], name, key, named=False) for name in sorted(resolved)]


def default_timeout(entries: tuple[PoolSpec, ...], has_served: bool) -> float:
    """An address that has never answered is likely a mistake. Others are worth waiting for."""
    mistaken = not has_served and all(isinstance(entry, str) for entry in entries)
    return FIRST_CONTACT_SECONDS if mistaken else OUTAGE_SECONDS
