"""This module asks pools for their status or for a store's manifest, without a loader.

`zmqloader status`, `zmqloader doctor` and `StoreDataset(pools=...)` use it.
"""

import logging
import time
from collections.abc import Generator
from typing import Any

import msgpack
import zmq

from zmqloader._base.errors import PoolError, StoreError
from zmqloader._client.connection import Connection, ConnectionLost, ConnectionState
from zmqloader._client.discovery import Discovery, PoolSpec
from zmqloader._store.manifest import Manifest
from zmqloader._wire import messages, sockets
from zmqloader._wire.keys import Key

logger = logging.getLogger("zmqloader")

_POLL_MS = 20
_OTHER_POOLS_SECONDS = 3  # the wait for the other pools, once one has answered
_WARN_AFTER_SECONDS = 5


def ask_pools(
    specs: tuple[PoolSpec, ...], key: Key | None, store: str, seconds: float
) -> Generator[tuple[str, dict[str, Any] | PoolError], None, None]:
    """Ask every pool for the manifest of `store`, or for its status if `store` is empty.

    Yield each pool's name with its answer or its refusal, as these arrive. After at most `seconds`,
    yield an error for each pool that has not answered or was not found.
    """
    context: sockets.Context = zmq.Context()
    waiting: dict[str, Connection] = {}
    asked: set[str] = set()
    started = ticked = time.monotonic()
    deadline, warn_at = started + seconds, started + _WARN_AFTER_SECONDS
    discovery = Discovery(specs, key, lambda: None)
    try:
        while time.monotonic() < deadline and not discovery.all_groups_closed:
            if time.monotonic() > warn_at and deadline >= started + seconds:
                warn_at = deadline
                names = ", ".join(map(str, specs))
                logger.warning("zmqloader is waiting up to %g s for a pool in %s", seconds, names)
            for address, target in discovery.targets().items():
                if address not in asked:
                    asked.add(address)
                    waiting[address] = Connection(context, target, must_encrypt=False)
            if asked and not waiting and discovery.has_looked_up_all:
                break
            time.sleep(_POLL_MS / 1000)
            tick = time.monotonic() - ticked > messages.PING_SECONDS
            ticked = time.monotonic() if tick else ticked
            for address, connection in list(waiting.items()):
                if (answer := _poll_for_answer(connection, store, tick)) is not None:
                    waiting.pop(address).close()
                    deadline = min(deadline, time.monotonic() + _OTHER_POOLS_SECONDS)
                    yield connection.target.name, answer
        for connection in waiting.values():
            yield connection.target.name, PoolError(connection.diagnose())
        for trouble in discovery.troubles():
            yield "", PoolError(trouble)
    finally:
        discovery.close()
        for connection in waiting.values():
            connection.close()
        context.destroy()


def _poll_for_answer(
    connection: Connection, store: str, tick: bool
) -> dict[str, Any] | PoolError | None:
    """Handle what has arrived from one pool. Return its answer or refusal, or None to go on."""
    try:
        if tick:
            connection.tick()
        while connection.state is not ConnectionState.DOWN and connection.socket.poll(0):
            match connection.receive():
                case messages.Welcome():
                    connection.send(messages.Ask(store))
                case messages.Answer(data):
                    return dict(msgpack.unpackb(data, unicode_errors="surrogatepass"))
        if connection.state is not ConnectionState.DOWN and connection.events.poll(0):
            connection.read_event()
    except (ConnectionLost, messages.ProtocolError) as error:
        connection.drop(error)
    return PoolError(f"{connection} {connection.trouble}") if connection.refused else None


def fetch_manifest(
    specs: tuple[PoolSpec, ...], key: Key | None, store: str, seconds: float
) -> Manifest:
    """Return the manifest of a store that the pools have. They must not disagree about it."""
    troubles, answered = [], False
    found: dict[str, tuple[Manifest, str]] = {}  # by content id
    for name, answer in ask_pools(specs, key, store, seconds):
        if isinstance(answer, PoolError):
            troubles.append(str(answer))
        elif answer["manifest"]:
            manifest = Manifest.decode(answer["manifest"], f"{store} at {name}")
            found[manifest.content_id] = manifest, name
        else:
            answered = True
            troubles.append(f"the pool at {name} {answer['trouble']}")
    if len(found) > 1:
        versions = ", ".join(f"{id_[:12]} at {name}" for id_, (_, name) in sorted(found.items()))
        raise StoreError(f"the pools have different stores named {store}: {versions}")
    if not found:
        raise (StoreError if answered else PoolError)(
            f"cannot open the store {store} through a pool: {'; '.join(troubles[:5])}"
        )
    return found.popitem()[1][0]
