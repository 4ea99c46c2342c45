"""This module is a pool's server, which lets any number of trainers share its slots.

The server listens on one TCP port, and one thread handles all its messages. It passes a new peer's
messages to `Handshake`, and an admitted trainer's to `Trainers`. That thread never touches a
chunk's bytes, which libzmq's I/O threads read and write. Every batch passes through this process,
so the server also sets how much freed memory the process keeps.
"""

import ctypes
import errno
import logging
import math
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgpack
import zmq

from zmqloader._base.errors import PoolError
from zmqloader._base.memory import usable_memory
from zmqloader._base.version import __version__
from zmqloader._pool.forked_jobs import ForkedJobs
from zmqloader._pool.handshake import Admitted, Handshake
from zmqloader._pool.job_runner import JobRunner
from zmqloader._pool.spawned_jobs import SpawnedJobs
from zmqloader._pool.trainers import Trainers
from zmqloader._store.catalog import Catalog
from zmqloader._wire import addresses, messages, sockets
from zmqloader._wire.announcements import Announcement
from zmqloader._wire.keys import Key
from zmqloader._wire.messages import PING_SECONDS
from zmqloader._wire.zmq_auth import ZmqAuthenticator, require_curve
from zmqloader._workers.group import WorkerGroup
from zmqloader._workers.processes import FORKS_BY_DEFAULT

if TYPE_CHECKING:
    from zmqloader._pool.metrics import Metrics

logger = logging.getLogger("zmqloader")

# Ending the workers takes 3 s more. Kubernetes and Slurm wait 30 s before they kill a process.
DRAIN_SECONDS = 20
# The next task waits at the worker, so that the worker is never idle during a round trip.
_TASKS_PER_WORKER = 2
_KEEPALIVE_SECONDS = 60

# These are the C library and the numbers of the malloc settings that _keep_freed_memory changes.
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


@dataclass(frozen=True)
class PoolSetup:
    """The settings of a pool, which match the options of `zmqloader serve`."""

    bind: str
    workers: int
    key: Key
    stores: Sequence[str] = ()
    encrypt: bool = False
    announce: Path | None = None
    advertise: str | None = None  # the host to announce
    metrics: str | None = None  # the address on which to serve metrics
    job_memory: int | None = None  # in bytes. The default is half of the memory.


class Server:
    """A pool. Creating it opens the port, and `run` serves trainers."""

    def __init__(self, setup: PoolSetup) -> None:
        if setup.encrypt:
            require_curve()
        self._setup = setup
        self.job_memory = setup.job_memory or usable_memory() // 2
        self._catalog = Catalog(setup.stores)
        self._handshake = Handshake(setup.key.secret)
        self._announcement: Announcement | None = None
        self.metrics: Metrics | None = None
        self._started = time.monotonic()
        self._drain_deadline = math.inf
        with ExitStack() as resources:
            self._open(resources)
            self._resources = resources.pop_all()

    def run(self) -> None:
        """Serve until the pool has drained, or has run out of time to do so."""
        handlers: dict[Any, Callable[[], None]] = {
            self._socket: self._read_trainer,
            self._authenticator.requests: self._authenticate,
            self._group.socket: self._relay_reply,
            **self._runner_handlers,
            self._wakeup_reader.fileno(): self._begin_drain,
        }
        watched = [(source, sockets.POLLIN) for source in handlers]
        now = next_tick = time.monotonic()
        while now < self._drain_deadline and (self._trainers or not self._trainers.draining):
            for source, _ in zmq.zmq_poll(watched, int(1000 * max(0, next_tick - now)) + 1):
                handlers[source]()
                self._trainers.flush()
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + PING_SECONDS
                self._tick()
                self._trainers.flush()

    def drain(self) -> None:
        """Have `run` return once the open tasks are finished. A second call stops it at once.

        Any thread or signal handler may call this.
        """
        with suppress(OSError):
            self._wakeup_writer.send(b"\0")

    def close(self) -> None:
        self._resources.close()

    def _open(self, resources: ExitStack) -> None:
        """Start the processes and open the ports, and have `resources` close them all."""
        setup, contexts = self._setup, resources.enter_context(ExitStack())
        _allow_many_descriptors()
        # This comes first, so that no process inherits a socket, a thread or the malloc settings.
        runner: JobRunner = ForkedJobs() if FORKS_BY_DEFAULT and zmq.has("ipc") else SpawnedJobs()
        resources.callback(runner.close)
        _keep_freed_memory()
        # Each side has I/O threads of its own, so that the many connections of workers do not crowd
        # the few of trainers onto one thread.
        inner = sockets.new_context(setup.workers)
        contexts.callback(inner.destroy)
        outer = sockets.new_context(setup.workers)
        contexts.callback(outer.destroy)
        self._group = WorkerGroup(inner, setup.workers, _TASKS_PER_WORKER, self._catalog.paths)
        self._runner_handlers = runner.open(inner, self._group.setup)
        self._wakeup_reader, self._wakeup_writer = map(resources.enter_context, socket.socketpair())
        self._socket = resources.enter_context(sockets.open_socket(outer, zmq.ROUTER))
        self._socket.maxmsgsize = sockets.LARGEST_REQUEST
        # Keepalive probes find a dead host. The kernel of a suspended trainer still answers them.
        self._socket.tcp_keepalive = 1
        self._socket.tcp_keepalive_idle = _KEEPALIVE_SECONDS
        self._socket.backlog = 1024  # The ranks of a large run all connect at once.
        self._socket.ipv6 = addresses.is_ipv6(setup.bind)
        self._authenticator = ZmqAuthenticator(self._socket, setup.key.secret, setup.encrypt)
        self._trainers = Trainers(
            self._socket, self._group, runner, setup.workers, self.job_memory, self._answer_ask
        )
        try:
            self._socket.bind(addresses.resolve_for_bind(setup.bind))
        except zmq.ZMQError as error:
            raise PoolError(
                f"cannot listen on {setup.bind}: {_explain_bind_error(error)}"
            ) from None
        self.address = self._socket.get_string(zmq.LAST_ENDPOINT)
        host, port = addresses.host_and_port(self.address)
        host = setup.advertise or (socket.gethostname() if host in ("0.0.0.0", "::") else host)
        self._own_address = addresses.join_address(host, port)
        if setup.metrics is not None:
            from zmqloader._pool.metrics import Metrics  # It is slow to import.

            self.metrics = Metrics(setup.metrics, self._status())
            resources.callback(self.metrics.close)
        if setup.announce is not None:
            if host in ("127.0.0.1", "::1"):
                logger.warning("only this machine can reach %s. See --bind", self.address)
            self._announcement = Announcement(setup.announce, self._own_address)
            resources.callback(self._announcement.withdraw)

    def _tick(self) -> None:
        """Do the work that is due once a second."""
        self._trainers.tick()
        self._group.tick()
        self._handshake.tick()
        if self.metrics is not None:
            self.metrics.status = self._status()
        if self._trainers.jobs.has_freed_memory:
            self._trainers.jobs.has_freed_memory = False
            _return_freed_memory()

    def _begin_drain(self) -> None:
        self._wakeup_reader.recv(1)
        if self._trainers.draining:
            self._drain_deadline = 0
            return
        logger.info("draining")
        self._drain_deadline = time.monotonic() + DRAIN_SECONDS
        if self._announcement:
            self._announcement.withdraw()
        self._trainers.drain()

    def _authenticate(self) -> None:
        """Answer libzmq's question whether a new peer may connect."""
        if host := self._authenticator.answer():
            self._handshake.warn(f"refused a trainer at {host} that holds another key")

    def _read_trainer(self) -> None:
        peer, envelope = self._socket.recv(), self._socket.recv()
        sockets.skip_rest(self._socket)
        if peer in self._trainers:
            self._trainers.handle(peer, envelope)
        elif isinstance(answer := self._handshake.handle(peer, envelope), Admitted):
            self._trainers.add(peer, answer, self._own_address)
        elif answer:
            sockets.send_to(self._socket, peer, answer)

    def _relay_reply(self) -> None:
        """Pass one message from a worker on to the trainer whose task it is about."""
        if received := self._group.receive():
            peer, reply = received
            chunk = self._group.socket.recv(copy=False) if messages.has_chunk(reply) else None
            self._trainers.relay(peer, reply, chunk)

    def _answer_ask(self, store: str) -> bytes:
        """Return the data that answers an Ask: a store's manifest, or the pool's status."""
        answer = self._catalog.look_up(store) if store else self._status()
        packed: bytes = msgpack.packb(answer, unicode_errors="surrogatepass")
        return packed

    def _status(self) -> dict[str, Any]:
        """Return what `zmqloader status` shows. The keys are those of `status --json`."""
        return {
            "host": socket.gethostname(),
            "version": __version__,
            "python": messages.PYTHON_VERSION,
            "uptime_seconds": round(time.monotonic() - self._started),
            "encrypted": self._setup.encrypt,
            "draining": self._trainers.draining,
            "workers": self._setup.workers,
            "busy_workers": self._group.dispatcher.busy,
            "restarts": self._group.restarts,
            "job_bytes": self._trainers.jobs.held_bytes(),
            "job_bytes_limit": self.job_memory,
            **self._trainers.throughput.describe(),
            **asdict(self._trainers.totals),
            "clients": self._trainers.describe(),
            "stores": self._catalog.describe(),
        }


def _explain_bind_error(error: zmq.ZMQError) -> str:
    if error.errno == zmq.EADDRINUSE:
        return "the port is already in use. Stop what uses it, or choose another with --bind."
    if error.errno in (zmq.EADDRNOTAVAIL, errno.ENODEV):
        return "that is not an address of this machine"
    return zmq.strerror(error.errno or 0)


def _allow_many_descriptors() -> None:
    """Lift the usual limit of 1,024 open files. A template has 8 for each of its workers."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _keep_freed_memory() -> None:
    """Have glibc keep freed memory for reuse, instead of returning it to the system.

    The backlog of relayed chunks keeps growing and shrinking, and fresh pages are slow. The setting
    affects the whole process, so a trainer must never make it.
    """
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        # Otherwise each I/O thread would keep as much as it has ever needed.
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def _return_freed_memory() -> None:
    """Give the kept memory back to the system. The server does so after an upload or a job."""
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)
