"""Ways to disturb a run, and to tell that its batches are still the same."""

import hashlib
import socket
import threading
import time
from contextlib import suppress

import psutil
import torch
from support import DEADLINE, WINDOWS, is_alive, wait_until

from zmqloader import ZmqLoader


def seeded(dataset, batch_size=2, **arguments):
    arguments.setdefault("timeout", DEADLINE)
    generator = torch.Generator().manual_seed(0)
    return ZmqLoader(dataset, batch_size, shuffle=True, generator=generator, **arguments)


def digest(batch):
    return hashlib.sha256(b"".join(part.numpy().tobytes() for part in batch)).hexdigest()


def hashes(loader, events=None):
    """`events` maps a batch's number to what is to happen once it has come."""
    result = []
    with loader:
        for number, batch in enumerate(loader):
            result.append(digest(batch))
            (events or {}).get(number, lambda: None)()
    return result


def quiet_hashes(dataset, batch_size=2):
    return hashes(seeded(dataset, batch_size, num_workers=1))


def _spawned_workers(parent, count):
    with suppress(psutil.Error, OSError):  # A child may be starting or ending.
        workers = [c for c in parent.children() if "run_worker" in "".join(c.cmdline())]
        # Under Wine, psutil takes a process that has no creation time yet for another one later.
        if all(abs(time.time() - worker.create_time()) < 86400 for worker in workers):
            return len(workers) == count and (workers or True)


def workers_under(pid, count=2):
    """The children of the newest template that the trainer has forked."""

    def find():
        parent = psutil.Process(pid)
        if WINDOWS:
            return _spawned_workers(parent, count)
        with suppress(psutil.NoSuchProcess, ValueError):
            forks = [c for c in parent.children() if c.cmdline() == parent.cmdline()]
            workers = list(filter(is_alive, max(forks, key=lambda c: c.create_time()).children()))
            return len(workers) == count and workers

    return wait_until(find, "the workers have started")


def pool_processes(pool, kind, count):
    """Wait until the pool has `count` processes of one kind, and return them."""

    def find():
        found = [psutil.Process(pool.process.pid)]
        if WINDOWS and kind == "worker":
            return _spawned_workers(found[0], count)
        with suppress(psutil.NoSuchProcess):
            for _ in range(1 + ["blank", "program", "template", "worker"].index(kind)):
                found = [child for parent in found for child in parent.children()]
            found = list(filter(is_alive, found))
            return len(found) == count and (found or True)

    return wait_until(find, f"the pool has {count} {kind} processes")


class Cable:
    """A TCP relay on loopback, in front of a pool, that can be made to misbehave."""

    def __init__(self, address):
        self.flowing = threading.Event()  # clear it for a black hole
        self.flowing.set()
        self.bytes_per_second = None
        self.tap = None  # a bytearray that gets all that passes
        self._target = "127.0.0.1", int(address.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._ends, self._threads = [], []
        self._start(self._accept)

    def cut(self):
        for end in self._ends.copy():
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        if WINDOWS:  # Either call ends a wait for a connection only on its own system.
            self._listener.close()
        else:
            self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join(DEADLINE)
        self.bytes_per_second = None
        self.flowing.set()
        self.cut()
        for thread in self._threads:
            thread.join(DEADLINE)
        for end in self._listener, *self._ends:
            end.close()

    def _start(self, target, *arguments):
        self._threads.append(threading.Thread(target=target, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(self._target)
                self._ends += [near, far]
                for pair in (near, far), (far, near):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._start(self._carry, *pair)

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 14):
                self.flowing.wait(DEADLINE)
                if rate := self.bytes_per_second:
                    time.sleep(len(data) / rate)
                if self.tap is not None:
                    self.tap += data
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
