"""Single rules of the pure state machines. test_simulation.py has them work together."""

import math

import pytest

from zmqloader._base import clock
from zmqloader._schedule.dispatcher import ABANDONED_SECONDS, Dispatcher
from zmqloader._schedule.scheduler import MAX_CRASHES, MAX_LOSSES, PendingBatch, Scheduler
from zmqloader._wire.messages import Task


def task(ticket, attempt=0, hang_timeout=math.inf):
    return Task(ticket, attempt, b"", 0, 0, 0, ticket, b"", hang_timeout)


def test_workers_get_one_batch_each_until_the_first_is_back():
    scheduler = Scheduler(prefetch_factor=2, in_order=True)
    scheduler.set_source("small", 1, 1, 0)
    scheduler.set_source("large", 2, 2, 0)
    while scheduler.has_room():
        scheduler.add(b"")
    assert sorted(source for source, _, _ in scheduler.assign(0)) == ["large", "large", "small"]
    scheduler.finish(0, "done", 1)
    assert len(scheduler.assign(1)) == 3
    assert not scheduler.has_room()
    assert scheduler.take() == "done"
    assert scheduler.has_room()


@pytest.mark.parametrize(
    ("ending", "tries"), [("crash", MAX_CRASHES), ("kill", MAX_LOSSES), ("disconnect", MAX_LOSSES)]
)
def test_attempts_run_out(ending, tries):
    scheduler = Scheduler(prefetch_factor=1, in_order=True)
    scheduler.add(b"")
    for _ in range(tries):
        assert scheduler.take() is None
        scheduler.set_source("only", 1, 1, 0)
        ((_, ticket, _),) = scheduler.assign(0)
        if ending == "disconnect":
            scheduler.remove_source("only", "why")
        else:
            scheduler.retry(ticket, "why", ending == "crash", 0)
    given_up = scheduler.take()
    assert (type(given_up), given_up.cause) == (PendingBatch, "why")


def test_clients_take_turns():
    dispatcher = Dispatcher(depth=1)
    for client in b"a", b"b":
        for ticket in range(2):
            dispatcher.submit(client, task(ticket))
    dispatcher.add_worker(b"w")
    served = []
    while assignments := dispatcher.assign(0):
        ((worker, assigned),) = assignments
        held = dispatcher.hear(worker, assigned.ticket, 0)
        served.append((held.client, held.task.ticket))
        dispatcher.finish(worker, assigned.ticket, 0)
    assert served == [(b"a", 0), (b"b", 0), (b"a", 1), (b"b", 1)]


def test_a_repeated_attempt_goes_first_and_has_its_worker_to_itself():
    dispatcher = Dispatcher(depth=2)
    dispatcher.add_worker(b"v")
    dispatcher.add_worker(b"w")
    for submitted in task(1), task(2), task(3), task(0, attempt=1):
        dispatcher.submit(b"a", submitted)
    assert [(w, t.number) for w, t in dispatcher.assign(0)] == [(b"v", 0), (b"w", 1), (b"w", 2)]
    assert [held.task.number for held in dispatcher.remove_worker(b"w")] == [1, 2]


def test_the_clock_for_a_hang_starts_again_when_a_worker_connects():
    dispatcher = Dispatcher(1)
    dispatcher.add_worker(b"w", connected=False)
    dispatcher.submit(b"a", task(0, hang_timeout=10))
    dispatcher.assign(0)
    assert dispatcher.stuck_workers(200) == []
    assert dispatcher.stuck_workers(302) == [(b"w", "hung for 300 s while starting")]
    dispatcher.connect(b"w", 200)
    assert dispatcher.stuck_workers(210) == []
    assert dispatcher.stuck_workers(212) == [(b"w", "hung for 10 s (hang_timeout)")]


def test_a_worker_that_moves_on_has_not_hung_unless_its_client_has_gone():
    dispatcher = Dispatcher(depth=1)
    dispatcher.add_worker(b"w")
    dispatcher.submit(b"a", task(0, hang_timeout=10))
    dispatcher.assign(100)
    dispatcher.hear(b"w", 0, 109)
    dispatcher.hear(b"w", 0, 115, moved=False)
    assert [len(dispatcher.stuck_workers(now)) for now in (119, 121)] == [0, 1]
    dispatcher.cancel(b"a", abandoned_at=110)
    assert not dispatcher.stuck_workers(110 + ABANDONED_SECONDS)
    assert dispatcher.stuck_workers(111 + ABANDONED_SECONDS)


def test_an_hour_of_suspension_counts_as_a_moment(monkeypatch):
    readings = iter([50, 51, 3651, 3652])
    monkeypatch.setattr(clock, "time", type("Time", (), {"monotonic": lambda: next(readings)}))
    awake = clock.AwakeClock()
    assert [awake.now() for _ in range(3)] == [1, 2.5, 3.5]
