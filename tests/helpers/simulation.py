"""The real Scheduler, Dispatcher and Shares, joined by a simulated network, workers and clock.

The little that is around them here does what the message loop, worker group and server do.
"""

import heapq
import itertools
import random
from collections import Counter

from zmqloader._schedule.dispatcher import Dispatcher
from zmqloader._schedule.homes import Homes
from zmqloader._schedule.scheduler import PendingBatch, Scheduler
from zmqloader._schedule.shares import Shares
from zmqloader._wire.messages import Task

PREFETCH = 2
HANG_SECONDS = 40.0
SILENT_SECONDS = 30.0


class World:
    def __init__(self, seed, jitter=0.2, prefetch=PREFETCH):
        self.prefetch = prefetch
        self.rng = random.Random(seed)
        self.jitter = jitter
        self.now = 0.0
        self.ranks, self.pools = [], []
        self.counts = Counter()
        self.echo_rate = 0.0  # of replies that are delivered twice
        self.numbers = itertools.count()
        self._events = []

    def after(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self.numbers), action, arguments))

    def every_second(self, action):
        def repeat():
            action()
            self.after(1, repeat)

        self.after(self.rng.random(), repeat)

    def add_pool(self, workers, slowness=1.0):
        self.pools.append(pool := Pool(self, workers, slowness))
        for rank in self.ranks:
            rank.connect(pool)
        return pool

    def add_rank(self, batches, cost=0.05, step=0.0, in_order=True):
        """`cost` is the seconds that a batch takes to make, or a function of its number."""
        self.ranks.append(rank := Rank(self, batches, cost, step, in_order))
        for pool in self.pools:
            rank.connect(pool)
        return rank

    def run(self, until=3000, ranks=None):
        """Until the ranks have all their batches, or that time."""
        waiting = list(self.ranks if ranks is None else ranks)
        while waiting and self._events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._events)
            self.counts["events"] += 1
            action(*arguments)
            while waiting and waiting[-1].ended is not None:
                waiting.pop()


class Link:
    """One connection. Like TCP it keeps order, and delivers late or never."""

    def __init__(self, world, rank, pool):
        self.world, self.rank, self.pool = world, rank, pool
        self.name = str(next(world.numbers)).encode()
        self.open = True
        self.draining = False
        self.delay = 0.001
        self.weight = 1
        self.blocked_until = 0.0
        self.heard = world.now
        self._last = {}

    def send(self, receiver, action, *arguments):
        world = self.world
        arrival = max(world.now, self.blocked_until) + self.delay * (1 + world.rng.random())
        arrival = self._last[receiver] = max(arrival, self._last.get(receiver, 0) + 1e-9)
        world.after(arrival - world.now, self._deliver, receiver, action, arguments)

    def cut(self):
        if self.open:
            self.open = False
            self.world.after(self.delay, self.rank.lose, self)
            self.world.after(1, self.pool.dismiss, self)

    def _deliver(self, receiver, action, arguments):
        if self.open:
            if receiver is self.rank:
                self.heard = self.world.now
            action(self, *arguments)


class Worker:
    def __init__(self, name):
        self.name, self.tasks, self.slowness, self.frozen = name, [], 1.0, False


class Pool:
    def __init__(self, world, size, slowness):
        self.world, self.size, self.slowness = world, size, slowness
        self.made = Counter()  # batches, by rank
        self.busy_seconds = Counter()
        self.links = {}
        self.start()
        world.every_second(self._tick)

    def start(self):
        self.up, self.draining, self.workers = True, False, {}
        self.dispatcher = Dispatcher(self.size, 2, lambda: b"%d" % next(self.world.numbers))
        self.shares = Shares(self.size)

    def kill(self):
        self.up, self.workers = False, {}
        links, self.links = self.links, {}
        for link in links.values():
            link.cut()

    def drain(self):
        self.draining = True
        for link in self.links.values():
            link.send(link.rank, link.rank.hear_draining)

    def crash(self, worker, crashed=False):
        del self.workers[worker.name]
        dead = self.dispatcher.workers[worker.name]
        for task in self.dispatcher.remove_worker(worker.name):
            link = self.links[dead.client]
            self._reply(link, link.rank.hear_lost, task.ticket, crashed)
        if dead.client in self.links:
            new = self.dispatcher.add_worker(dead.client, dead.id)
            self._start_worker(new.name)
            self._send(self.dispatcher.warm_up(new, self.world.now))
        self._dispatch()

    def hear_open(self, link):
        if not self.up or self.draining:
            link.cut()
            return
        self.links[link.name] = link
        self.dispatcher.allow(link.name, self.size)
        self.dispatcher.set_share(
            link.name, share := self.shares.open(link.name, len(self.world.ranks))
        )
        link.send(link.rank, link.rank.hear_share, share)

    def hear_task(self, link, task):
        self.dispatcher.submit(link.name, task)
        self._dispatch()

    def hear_drop(self, link, ticket):
        self.dispatcher.drop(link.name, ticket)
        self._dispatch()

    def hear_pong(self, link, active):
        self.shares.set_active(link.name, active)

    def dismiss(self, link):
        if self.links.pop(link.name, None):
            self.shares.remove(link.name)
            for name in self.dispatcher.remove_client(link.name, self.world.now):
                if not (self.workers[name].tasks or self.workers[name].frozen):
                    self.crash(self.workers[name])
            self._dispatch()

    def _start_worker(self, name):
        self.workers[name] = Worker(name)
        self.dispatcher.connect(name, self.world.now)

    def _tick(self):
        if self.up:
            self.shares.tick()
            for link in self.links.values():
                link.send(link.rank, link.rank.hear_ping, self.shares.of(link.name))
                self.dispatcher.set_share(link.name, link.weight * self.shares.of(link.name))
            self._dispatch()
            for name, _, hung in self.dispatcher.stuck_workers(self.world.now):
                self.crash(self.workers[name], crashed=hung)

    def _dispatch(self):
        self._send(self.dispatcher.assign(self.world.now))
        assert sum(bool(worker.tasks) for worker in self.workers.values()) <= self.size

    def _send(self, assignments):
        for name, task in assignments:
            if name not in self.workers:
                self._start_worker(name)
            worker = self.workers[name]
            worker.tasks.append(task)
            assert len(worker.tasks) <= (1 if task.attempt else 2)
            if len(worker.tasks) == 1:
                self._begin(worker)

    def _begin(self, worker):
        world, task = self.world, worker.tasks[0]
        cost = world.ranks[task.rank].cost
        cost = cost(task.number) if callable(cost) else cost
        cost *= self.slowness * worker.slowness * (1 + world.jitter * world.rng.uniform(-1, 1))
        world.after(cost, self._end, worker, cost)
        self.dispatcher.workers[worker.name].is_starting = False  # Its first sample is quick.

    def _end(self, worker, cost):
        if worker.frozen or worker.name not in self.workers:
            return
        task = worker.tasks[0]
        rank = self.world.ranks[task.rank]
        if task.number == rank.fatal:
            self.crash(worker, crashed=True)
            return
        del worker.tasks[0]
        self.made[rank] += 1
        self.busy_seconds[rank] += cost
        held = self.dispatcher.hear(worker.name, task.ticket, self.world.now)
        self.dispatcher.finish(worker.name, task.ticket, self.world.now)
        if held.wanted:
            batch = task.rank, int(task.indices)
            client = self.dispatcher.workers[worker.name].client
            self._reply(self.links[client], rank.hear_result, held.task.ticket, batch)
        if worker.tasks:
            self._begin(worker)
        self._dispatch()

    def _reply(self, link, action, *arguments):
        link.send(link.rank, action, *arguments)
        if self.world.rng.random() < self.world.echo_rate:
            self.world.counts["echoes"] += 1
            self.world.after(self.world.rng.random(), link.send, link.rank, action, *arguments)


class Rank:
    def __init__(self, world, batches, cost, step, in_order):
        self.world, self.batches, self.cost, self.step = world, batches, cost, step
        self.number = len(world.ranks)
        self.scheduler = Scheduler(world.prefetch, in_order, rng=world.rng)
        self.links = {}  # by pool
        self.taken, self.times = [], []
        self.ended = None
        self.fatal = None  # the number of a batch that crashes every worker
        self.paused_until = 0.0
        self.sent = 0
        self.homes = None
        self._advanced_at = world.now
        self.most_held = self.widest_window = 0
        self._open_tickets = set()  # each may come to hold a batch's memory
        self._complete = 0  # batches that have come and not been taken
        self._stepping = False
        self._taken_at_tick = 0
        self._active = True
        world.every_second(self._tick)

    def read_in_turns(self, turn, ranks=1, store_share=0.0):
        """Keep each `turn` batches on their homes. Workers wait that share of their time."""
        self.homes, self._turn, self._store_share = Homes(), turn, store_share
        self.homes.begin(self.number, ranks)
        self.scheduler.homes_of = lambda pending: self.homes.of(pending.number // turn)
        self.fetches = set()  # each turn, with each pool that has made one of its batches

    def connect(self, pool):
        link = self.links[pool] = Link(self.world, self, pool)
        link.send(pool, pool.hear_open)

    def lose(self, link):
        self.scheduler.remove_source(link, "link")
        self._advance()

    def hear_share(self, link, share):
        if not link.draining:
            self.scheduler.set_source(link, link.pool.size, share, self.world.now)
            self._advance()

    def hear_ping(self, link, share):
        link.weight = self.homes.weight_at(link) if self.homes else 1
        link.send(link.pool, link.pool.hear_pong, self._active)
        self.hear_share(link, share)

    def hear_draining(self, link):
        link.draining = True
        self.scheduler.retire(link)

    def hear_result(self, link, ticket, batch):
        if ticket in self._open_tickets:
            self._open_tickets.remove(ticket)
            self._complete += 1
        if self.homes:
            self.homes.record_batch(1, self._store_share)
            self.fetches.add((batch[1] // self._turn, link.pool))
        self.scheduler.finish(ticket, batch, self.world.now)
        self._advance()

    def hear_lost(self, link, ticket, crashed):
        self.world.counts["losses"] += 1
        self.scheduler.retry(ticket, "death", crashed, self.world.now)
        self._advance()

    def _tick(self):
        self._active = len(self.taken) != self._taken_at_tick or bool(self._open_tickets)
        self._taken_at_tick = len(self.taken)
        for pool, link in self.links.copy().items():
            if not link.open:
                self.lose(link)
                self.connect(pool)
            elif self.world.now - link.heard > SILENT_SECONDS or (
                link.draining and not self.scheduler.count_at(link)
            ):
                link.cut()
        self._advance()
        if self.homes:
            self.homes.tick(link for link in self.links.values() if not link.pool.dispatcher.busy)

    def _end_step(self):
        self._stepping, self._advanced_at = False, self.world.now
        self._advance()

    def _advance(self):
        world, scheduler = self.world, self.scheduler
        if self.homes:
            links = sorted(scheduler.sources, key=lambda link: world.pools.index(link.pool))
            self.homes.set_sources({link: link.pool.size for link in links}, {})
            self.homes.record_wait(0 if self._stepping else world.now - self._advanced_at)
        self._advanced_at = world.now
        if not self._stepping and self.ended is None:
            if (outcome := scheduler.take()) is not None:
                self._consume(outcome)
            while scheduler.added < self.batches and scheduler.has_room():
                scheduler.add(b"%d" % scheduler.added)
        while scheduler.withdrawn:
            link, ticket = scheduler.withdrawn.pop()
            self._open_tickets.remove(ticket)
            link.send(link.pool, link.pool.hear_drop, ticket)
        for link, ticket, pending in scheduler.assign(world.now):
            self.sent += 1
            world.counts["duplicates"] += len(pending.tickets) > 1
            self._open_tickets.add(ticket)
            fields = (
                pending.attempt,
                0,
                0,
                self.number,
                pending.number,
                pending.indices,
                HANG_SECONDS,
            )
            link.send(link.pool, link.pool.hear_task, Task(ticket, *fields))
        self.widest_window = max(self.widest_window, scheduler.window)
        self.most_held = max(self.most_held, len(self._open_tickets) + self._complete)

    def _consume(self, outcome):
        self._complete -= not isinstance(outcome, PendingBatch)
        self.taken.append(outcome)
        self.times.append(self.world.now)
        if len(self.taken) == self.batches:
            self.ended = self.world.now
        self._stepping = True
        self.world.after(max(self.step, self.paused_until - self.world.now), self._end_step)


FAULTS = (
    "crash", "crash all", "freeze", "slow worker", "slow link", "cut", "partition", "restart",
    "join", "drain", "pause",
)  # fmt: skip


def strike(world, fault):
    rng, pool, rank = world.rng, world.rng.choice(world.pools), world.rng.choice(world.ranks)
    if not pool.workers:
        return
    world.counts[fault] += 1
    worker, link = rng.choice(list(pool.workers.values())), rank.links[pool]
    match fault:
        case "crash":
            pool.crash(worker)
        case "crash all":
            for worker in list(pool.workers.values()):
                pool.crash(worker)
        case "freeze":
            worker.frozen = True
        case "slow worker":
            worker.slowness = rng.choice([5, 50])
        case "slow link":
            link.delay = rng.choice([0.1, 3])
        case "cut":
            link.cut()
        case "partition":
            until = world.now + rng.choice([1, 10, 100])
            for each in rng.choice([[link], pool.links.values()]):
                each.blocked_until = until
        case "restart":
            pool.kill()
            world.after(rng.uniform(0, 20), pool.start)
        case "join":
            world.add_pool(rng.randint(1, 4), rng.choice([0.5, 1, 8]))
        case "drain":
            pool.drain()
            world.add_pool(pool.size)
        case "pause":
            rank.paused_until = world.now + rng.choice([5, 60])
