"""Single rules of the pure state machines. test_simulation.py has them work together."""

import itertools
import math

import pytest

from zmqloader._base import clock
from zmqloader._schedule.dispatcher import RETIRED_SECONDS, Dispatcher
from zmqloader._schedule.scheduler import MAX_CRASHES, MAX_LOSSES, PendingBatch, Scheduler
from zmqloader._schedule.shares import Shares
from zmqloader._wire.messages import ANY_WORKER, Task


def task(ticket, attempt=0, hang_timeout=math.inf, worker=ANY_WORKER):
    return Task(ticket, attempt, 0, 0, 0, ticket, b"", hang_timeout, worker)


def dispatcher_for(*clients, slots=1, depth=1, size=None):
    """Its workers are called b"0", b"1" and so on, in the order in which they are started."""
    names = (b"%d" % number for number in itertools.count())
    dispatcher = Dispatcher(slots, depth, names.__next__)
    for client in clients:
        dispatcher.allow(client, size or slots)
    return dispatcher


def serve_all(dispatcher):
    """Finish the oldest running task again and again. Return who did what, in that order."""
    served, running = [], dispatcher.assign(0)
    while running:
        name, assigned = running.pop(0)
        worker = dispatcher.workers[name]
        served.append((worker.client, worker.id, assigned.number))
        dispatcher.finish(name, assigned.ticket, 0)
        running += dispatcher.assign(0)
    return served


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


def test_clients_take_turns_at_a_slot_each_with_its_own_worker():
    dispatcher = dispatcher_for(b"a", b"b")
    for client in b"a", b"b":
        for ticket in range(2):
            dispatcher.submit(client, task(ticket))
    assert serve_all(dispatcher) == [(b"a", 0, 0), (b"b", 0, 0), (b"a", 0, 1), (b"b", 0, 1)]
    assert [worker.client for worker in dispatcher.workers.values()] == [b"a", b"b"]


def test_a_client_gets_workers_beyond_its_share_only_while_there_are_fewer_than_slots():
    dispatcher = dispatcher_for(b"a", b"b", b"c", slots=3)
    for client in b"a", b"b", b"c":
        dispatcher.set_share(client, 1)
        for ticket in range(2):
            dispatcher.submit(client, task(ticket))
        assert len(serve_all(dispatcher)) == 2
    assert [worker.client for worker in dispatcher.workers.values()] == [b"a", b"a", b"b", b"c"]


def test_an_idle_loader_does_not_lower_the_share_of_one_that_starts_an_epoch():
    shares = Shares(8)
    assert (shares.open(b"train", 1), shares.open(b"validate", 1)) == (8, 4)
    shares.set_active(b"train", False)
    assert (shares.open(b"validate", 1), shares.open(b"rank", 8)) == (8, 1)


def test_pinned_workers_that_outnumber_the_slots_work_in_turn():
    dispatcher = dispatcher_for(b"a", slots=2, depth=2, size=5)
    for ticket in range(10):
        dispatcher.submit(b"a", task(ticket, worker=ticket % 5))
    assert serve_all(dispatcher) == [(b"a", ticket % 5, ticket) for ticket in range(10)]


def test_a_busy_pinned_worker_keeps_no_slot_from_other_workers_or_clients():
    dispatcher = dispatcher_for(b"a", b"b", slots=3)
    for ticket, worker in enumerate([0, 0, 1, 0]):
        dispatcher.submit(b"a", task(ticket, worker=worker))
    assert [assigned.number for _, assigned in dispatcher.assign(0)] == [0, 2]
    dispatcher.submit(b"b", task(7))
    assert [assigned.number for _, assigned in dispatcher.assign(0)] == [7]


def test_a_pinned_task_is_run_though_it_is_no_longer_wanted():
    dispatcher = dispatcher_for(b"a", b"b")
    for ticket in range(2):
        dispatcher.submit(b"a", task(ticket, worker=0))
        dispatcher.submit(b"b", task(ticket))
    for client in b"a", b"b":
        dispatcher.drop(client)
    assert serve_all(dispatcher) == [(b"a", 0, 0), (b"a", 0, 1)]


def test_a_repeated_attempt_goes_first_and_has_its_worker_to_itself():
    dispatcher = dispatcher_for(b"a", slots=2, depth=2)
    for submitted in task(1), task(2), task(3), task(0, attempt=1):
        dispatcher.submit(b"a", submitted)
    assert [(w, t.number) for w, t in dispatcher.assign(0)] == [(b"0", 0), (b"1", 1), (b"1", 2)]
    assert [lost.number for lost in dispatcher.remove_worker(b"1")] == [1, 2]


def test_a_new_worker_warms_up_before_a_repeated_attempt():
    dispatcher = dispatcher_for(b"a")
    dispatcher.submit(b"a", task(0))
    serve_all(dispatcher)
    dispatcher.remove_worker(b"0")
    dispatcher.submit(b"a", task(1, attempt=1))
    assert [number for _, _, number in serve_all(dispatcher)] == [0, 1]


def test_a_repeated_attempt_has_only_one_new_worker_warm_up():
    dispatcher = dispatcher_for(b"a", slots=32)
    dispatcher.submit(b"a", task(0))
    serve_all(dispatcher)
    dispatcher.submit(b"a", task(1))
    dispatcher.assign(0)
    dispatcher.submit(b"a", task(1, attempt=1))
    assert [(name, assigned.number) for name, assigned in dispatcher.assign(0)] == [(b"1", 0)]


@pytest.mark.parametrize("worker", [ANY_WORKER, 0])
def test_a_worker_that_may_not_be_killed_does_not_keep_its_slot_for_ever(worker):
    dispatcher = dispatcher_for(b"a", b"b")
    dispatcher.submit(b"a", task(0, worker=worker))
    ((name, stuck),) = dispatcher.assign(0)
    dispatcher.submit(b"b", task(1))
    for now, count in (299, 0), (301, 1):
        dispatcher.free_stuck_slots(now)
        assert len(dispatcher.assign(now)) == count
    dispatcher.finish(name, stuck.ticket, 400)
    assert dispatcher.busy == 1


def test_the_clock_for_a_hang_runs_only_once_a_worker_has_started():
    dispatcher = dispatcher_for(b"a")
    dispatcher.submit(b"a", task(0, hang_timeout=10))
    ((_, assigned),) = dispatcher.assign(0)
    assert dispatcher.stuck_workers(200) == []
    assert dispatcher.stuck_workers(302) == [(b"0", "hung for 300 s while starting", True)]
    dispatcher.connect(b"0", 200)
    assert dispatcher.stuck_workers(10**6) == []  # It is loading its first sample.
    dispatcher.workers[b"0"].is_starting = False
    dispatcher.hear(b"0", assigned.ticket, 900)
    assert dispatcher.stuck_workers(910) == []
    assert dispatcher.stuck_workers(912) == [(b"0", "hung for 10 s (hang_timeout)", True)]


def test_a_worker_that_moves_on_has_not_hung_unless_its_client_has_gone():
    dispatcher = dispatcher_for(b"a")
    dispatcher.submit(b"a", task(0, hang_timeout=10))
    ((name, assigned),) = dispatcher.assign(100)
    dispatcher.connect(name, 100)
    dispatcher.workers[name].is_starting = False
    dispatcher.hear(name, assigned.ticket, 109)
    dispatcher.hear(name, assigned.ticket, 115, moved=False)
    assert [len(dispatcher.stuck_workers(now)) for now in (119, 121)] == [0, 1]
    assert dispatcher.remove_client(b"a", 110) == [name]
    assert not dispatcher.stuck_workers(110 + RETIRED_SECONDS)
    assert dispatcher.stuck_workers(111 + RETIRED_SECONDS)


def test_an_hour_of_suspension_counts_as_a_moment(monkeypatch):
    readings = iter([50, 51, 3651, 3652])
    monkeypatch.setattr(clock, "time", type("Time", (), {"monotonic": lambda: next(readings)}))
    awake = clock.AwakeClock()
    assert [awake.now() for _ in range(3)] == [1, 2.5, 3.5]
