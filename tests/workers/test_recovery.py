"""Whichever worker, pool or connection fails, every batch is the same as if nothing had failed."""

import os
import signal
import time

import psutil
import pytest
from faults import digest, hashes, pool_processes, quiet_hashes, seeded, workers_under
from samples import Computed, block_until, first_time, noisy
from support import KILL, WINDOWS, environment, is_alive, wait_until

from zmqloader import PoolError
from zmqloader._client import connection
from zmqloader._wire import sockets
from zmqloader._workers.worker import Worker

DATASET = noisy(120)


@pytest.fixture(scope="module")
def quiet():
    """The hashes of the batches of a run in which nothing fails."""
    expected = quiet_hashes(DATASET)
    assert len(set(expected)) == 60
    return expected


@pytest.fixture(params=["local", "pool"])
def group(request, start_pool):
    """Loader arguments for two workers, and a function that finds their processes."""
    if request.param == "local":
        return {"num_workers": 2}, lambda: workers_under(os.getpid())
    pool = start_pool()
    return {"pools": pool.address}, lambda: pool_processes(pool, "worker", 2)


def signal_workers(find, count, number):
    def send():
        for worker in find()[:count]:
            worker.send_signal(number)
            if number == KILL:
                wait_until(lambda w=worker: not is_alive(w), "it is dead")

    return send


@pytest.mark.parametrize("count", [1, 2])
def test_killed_workers(group, quiet, count, tmp_path):
    arguments, find = group

    def read(index, dataset=DATASET):
        (tmp_path / str(os.getpid())).touch()
        return dataset[index]

    def find_connected():
        """One that dies before it connects is replaced only once the loop asks for a batch."""
        workers = find()
        markers = [tmp_path / str(worker.pid) for worker in workers]
        wait_until(lambda: all(map(os.path.exists, markers)), "each worker has read a sample")
        return workers

    kill = signal_workers(find_connected, count, KILL)
    loader = seeded(Computed(len(DATASET), read), **arguments)
    assert hashes(loader, dict.fromkeys([0, 10, 11, 40], kill)) == quiet


def test_a_replacement_killed_while_starting(monkeypatch, quiet, tmp_path, caplog):
    def run(worker, original=Worker.run):
        if (tmp_path / "killed").exists() and first_time(tmp_path / "died"):
            os.kill(os.getpid(), KILL)
        original(worker)

    def kill():
        first = workers_under(os.getpid())[0]
        (tmp_path / "killed").touch()
        first.kill()
        wait_until(lambda: "while starting" in caplog.text, "its replacement has died")

    monkeypatch.setattr(Worker, "run", run)
    assert hashes(seeded(DATASET, num_workers=2), {10: kill}) == quiet


@pytest.mark.parametrize("count", [1, 2])
def test_stopped_workers(group, quiet, count):
    arguments, find = group
    stop = signal_workers(find, count, signal.SIGSTOP)
    assert hashes(seeded(DATASET, **arguments), {10: stop}) == quiet


def test_a_worker_killed_in_the_middle_of_sending(monkeypatch, tmp_path, caplog):
    dataset, chunks, send = noisy(12, 5_000_000), [], sockets.send
    expected = quiet_hashes(dataset)

    def send_then_die(socket, envelope, chunk=None):
        send(socket, envelope, chunk)
        chunks.append(chunk)
        if len(chunks) == 3 and first_time(tmp_path / "died"):
            block_until(tmp_path / "part received")
            os.kill(os.getpid(), KILL)

    def run(worker, original=Worker.run):
        sockets.send = send_then_die
        original(worker)

    monkeypatch.setattr(Worker, "run", run)
    with seeded(dataset, num_workers=1, prefetch_factor=1) as loader:
        batches = iter(loader)
        partial = batches._epoch._engine._messages._receiver._partial
        wait_until(lambda: any(a.missing < 5_000_000 for a in partial.copy().values()), "a part")
        (tmp_path / "part received").touch()
        assert list(map(digest, batches)) == expected
    assert "killed by SIGKILL" in caplog.text


def test_a_deadlocked_workers_batch_is_also_given_to_another(idle_workers, quiet, tmp_path):
    reads = []

    def read(index):
        reads.append(index)
        with open(tmp_path / "reads", "a") as log:
            log.write(".")
        if len(reads) == 11 and first_time(tmp_path / "stuck"):
            time.sleep(600)
        return DATASET[index]

    assert hashes(seeded(Computed(120, read), **idle_workers)) == quiet
    assert 120 < (tmp_path / "reads").stat().st_size <= 120 + 3 * 2


def test_a_stopped_worker_is_replaced(start_pool):
    pool = start_pool(workers=1)
    loader = seeded([7], pools=pool.address, persistent_workers=True)
    assert [int(batch) for batch in loader] == [7]
    (stopped,) = pool_processes(pool, "worker", 1)
    stopped.suspend()
    assert [int(batch) for batch in loader] == [7]
    assert "had been stopped by a signal" in pool.log()
    assert not is_alive(stopped)


def test_the_only_pool_is_killed_and_restarted(start_pool, quiet, caplog):
    pool = start_pool()

    def restart():
        pool.process.kill()
        wait_until(lambda: "trying to reconnect" in caplog.text, "the loader notices")
        start_pool(bind=pool.address)

    assert hashes(seeded(DATASET, pools=pool.address), {10: restart}) == quiet


@pytest.mark.parametrize("number", [KILL] if WINDOWS else [KILL, signal.SIGSTOP])
def test_one_of_two_pools_is_lost(start_pool, quiet, number):
    pools = start_pool(), start_pool()
    loader = seeded(DATASET, pools=[pool.address for pool in pools])
    assert hashes(loader, {3: lambda: pools[0].process.send_signal(number)}) == quiet


def test_a_connection_is_cut(pool, lay_cable, quiet, caplog):
    cable = lay_cable(pool)
    assert hashes(seeded(DATASET, pools=cable.address), {5: cable.cut, 30: cable.cut}) == quiet
    assert caplog.text.count("closed the connection") == 2


@pytest.mark.parametrize("fault", ["black hole", "throttle"])
def test_one_of_two_connections_all_but_stops(start_pool, lay_cable, quiet, fault, caplog):
    cables = [lay_cable(start_pool()) for _ in range(2)]

    def inject_fault():
        cables[0].bytes_per_second = 20_000
        if fault == "black hole":
            cables[0].flowing.clear()

    assert hashes(seeded(DATASET, pools=[c.address for c in cables]), {3: inject_fault}) == quiet
    assert "trying to reconnect" not in caplog.text  # so it did not wait for a timeout


def test_the_only_connection_drops_packets_for_a_while(pool, lay_cable, quiet, monkeypatch, caplog):
    monkeypatch.setattr(connection, "SILENT_TICKS", 2)
    cable = lay_cable(pool)

    def outage():
        cable.flowing.clear()
        wait_until(lambda: "does not answer" in caplog.text, "the connection is given up")
        cable.flowing.set()

    assert hashes(seeded(DATASET, pools=cable.address), {5: outage}) == quiet


def test_a_stopped_template_does_not_hold_up_the_end(leftovers):
    with seeded(DATASET, num_workers=2) as loader:
        batches = iter(loader)
        next(batches)
        psutil.Process(workers_under(os.getpid())[0].ppid()).suspend()
    leftovers()


def test_hung_workers_that_are_in_the_way_are_replaced(idle_workers, quiet, tmp_path):
    def read(index):
        if index % 40 == 0 and first_time(tmp_path / f"stuck at {index}"):
            time.sleep(600)
        return DATASET[index]

    assert hashes(seeded(Computed(120, read), **idle_workers)) == quiet


def test_a_node_whose_workers_all_crash_fails_no_batch(start_pool, patient, quiet, caplog):
    broken = start_pool(env=environment(BROKEN="1"))
    dataset = Computed(120, lambda i: os._exit(4) if "BROKEN" in os.environ else DATASET[i])
    assert hashes(seeded(dataset, num_workers=1, pools=broken.address)) == quiet
    assert f"in the pool at {broken.address}, worker" in caplog.text


def test_sigterm_to_a_worker_is_named_and_not_blamed_on_the_batch():
    dataset = Computed(1, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(PoolError, match=r"was lost 10 times.*killed by SIGTERM"):
        list(seeded(dataset, num_workers=1))
