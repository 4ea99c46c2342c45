"""The two pure state machines."""

from hypothesis import given
from hypothesis import strategies as st

from zmqloader._pool.dispatcher import Dispatcher
from zmqloader._trainer.scheduler import ATTEMPTS, Scheduler
from zmqloader._wire.messages import Task


def task(ticket, attempt=0):
    return Task(ticket, attempt, b"", 0, 0, 0, ticket, b"")


@given(st.randoms(use_true_random=True), st.booleans())
def test_each_batch_is_taken_once_whatever_happens_to_the_sources(rng, in_order):
    scheduler = Scheduler(prefetch_factor=2, in_order=in_order)
    tickets, taken = [], []
    for _ in range(100_000):
        while scheduler.added < 40 and scheduler.has_room():
            scheduler.add(b"")
        assert scheduler.added - scheduler.taken <= 2 * (1 + 2 + 3)
        tickets += [(ticket, work.number) for _, ticket, work in scheduler.assign()]
        event = rng.random()
        if event < 0.1:
            source = rng.randint(1, 3)
            scheduler.add_source(source, workers=source)
        elif event < 0.12:
            scheduler.remove_source(rng.randint(1, 3))
        elif event < 0.7 and tickets:
            ticket, number = rng.choice(tickets)  # stale and repeated news too
            if rng.random() < 0.8 or scheduler.retry(ticket):
                scheduler.finish(ticket, number)
        elif (number := scheduler.take()) is not None:
            taken.append(number)
        if len(taken) == 40:
            break
    assert (taken if in_order else sorted(taken)) == list(range(40))


def test_workers_get_one_batch_each_until_the_first_is_back():
    scheduler = Scheduler(prefetch_factor=2, in_order=True)
    scheduler.add_source("small", workers=1)
    scheduler.add_source("large", workers=2)
    while scheduler.has_room():
        scheduler.add(b"")
    assert [source for source, _, _ in scheduler.assign()] == ["small", "large", "large"]
    scheduler.finish(0, "done")
    assert len(scheduler.assign()) == 3
    assert not scheduler.has_room()
    assert scheduler.take() == "done"
    assert scheduler.has_room()


def test_attempts_run_out():
    scheduler = Scheduler(prefetch_factor=1, in_order=True)
    scheduler.add_source("only", workers=1)
    scheduler.add(b"")
    given_up = [scheduler.retry(scheduler.assign()[0][1]) is not None for _ in range(ATTEMPTS)]
    assert given_up == [False] * (ATTEMPTS - 1) + [True]


def test_clients_take_turns():
    dispatcher = Dispatcher(depth=1)
    for client in b"a", b"b":
        for ticket in range(2):
            dispatcher.submit(client, task(ticket))
    dispatcher.add_worker(b"w")
    served = []
    while assignments := dispatcher.assign():
        ((worker, assigned),) = assignments
        order = dispatcher.order_of(worker, assigned.ticket)
        served.append((order.client, order.task.ticket))
        dispatcher.finish(worker, assigned.ticket)
    assert served == [(b"a", 0), (b"b", 0), (b"a", 1), (b"b", 1)]


def test_a_retried_task_has_its_worker_to_itself():
    dispatcher = Dispatcher(depth=2)
    dispatcher.add_worker(b"v")
    dispatcher.add_worker(b"w")
    for submitted in task(0, attempt=1), task(1), task(2), task(3):
        dispatcher.submit(b"a", submitted)
    assert [(w, t.number) for w, t in dispatcher.assign()] == [(b"v", 0), (b"w", 1), (b"w", 2)]
    assert [order.task.number for order in dispatcher.remove_worker(b"w")] == [1, 2]
