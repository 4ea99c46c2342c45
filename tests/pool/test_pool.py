"""One pool: how it starts, serves, refuses a trainer and ends."""

import os
import signal
import socket
import threading

import psutil
import pytest
from samples import Computed, block_until, filled
from support import DEADLINE, KILL, KILLED, WINDOWS, assert_same, cli_error, is_alive, wait_until
from torch.utils.data import DataLoader

from zmqloader import PoolError, ZmqLoader
from zmqloader._cli.serve import serve
from zmqloader._client import connection, discovery, job_connection
from zmqloader._trainer.engine import engine
from zmqloader._wire.messages import PROTOCOL_VERSION


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(engine, "FIRST_ANSWER_SECONDS", 0.2)
    monkeypatch.setattr(discovery, "FIRST_CONTACT_SECONDS", 0.2)


@pytest.fixture
def idle_port():
    """A socket of our own, bound but not listening."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder, f"tcp://127.0.0.1:{holder.getsockname()[1]}"


def test_a_pool_listens_on_one_port_and_by_default_on_loopback(pool):
    server = psutil.Process(pool.process.pid)
    pids = {process.pid for process in (server, *server.children(recursive=True))}
    listening = [
        f"tcp://{held.laddr.ip}:{held.laddr.port}"
        for held in psutil.net_connections()
        if held.pid in pids and held.status == psutil.CONN_LISTEN
    ]
    assert listening == [pool.address]
    assert serve.make_context("serve", []).params["bind"] == "tcp://127.0.0.1:5555"


def test_one_pool_serves_several_trainers_at_once(pool):
    datasets = [filled(40, size) for size in (10, 100_000, 100_000, 1_200_000)]
    loaders = [ZmqLoader(dataset, 2, pools=[pool.address]) for dataset in datasets]
    expected = zip(*(DataLoader(dataset, 2) for dataset in datasets), strict=True)
    for ours, theirs in zip(zip(*loaders, strict=True), expected, strict=True):
        assert_same(ours, theirs)


def test_a_job_is_sent_once_and_released_with_the_last_loader(start_pool):
    pool = start_pool(workers=1)
    dataset = [bytes([i]) * 3_000_000 for i in range(3)]  # more than one part
    first, second = (ZmqLoader(dataset, None, pools=pool.address) for _ in range(2))
    assert list(first) == list(first) == list(second) == dataset
    first.close()
    pool.wait_for_log("left")
    assert list(second) == dataset
    assert (pool.log().count("received"), pool.log().count("released")) == (1, 0)
    second.close()
    pool.wait_for_log("released job")


def test_an_unreachable_pool_is_named(impatient, idle_port):
    holder, address = idle_port
    with pytest.raises(PoolError, match=f"cannot reach the pool at {address}: Connection refused"):
        list(ZmqLoader(range(3), pools=[address]))
    holder.listen()
    with pytest.raises(PoolError, match=f"something listens at {address}, but"):
        list(ZmqLoader(range(3), pools=[address]))


def test_other_workers_carry_on_without_an_unreachable_pool(impatient, idle_port, caplog):
    assert len(list(ZmqLoader(range(9), num_workers=1, pools=[idle_port[1]]))) == 9
    assert f"{idle_port[1]} has not answered" in caplog.text


def test_a_dataset_that_cannot_be_pickled_is_explained(pool):
    with pytest.raises(PoolError, match=r"cannot be pickled for a pool.*threading.Thread"):
        list(ZmqLoader([threading.Thread()], pools=pool.address))


def test_a_worker_stuck_for_a_departed_trainer_is_replaced(start_pool, tmp_path):
    pool = start_pool(workers=1)
    dataset = Computed(1, lambda _: (tmp_path / "stuck").touch() or block_until(tmp_path / "never"))
    with ZmqLoader(dataset, pools=pool.address) as loader:
        batches = iter(loader)
        wait_until((tmp_path / "stuck").exists, "the worker is stuck")
    del batches
    assert list(ZmqLoader(range(3), None, pools=pool.address, timeout=30)) == [0, 1, 2]


def test_a_start_that_failed_is_tried_again(pool, tmp_path):
    loader = ZmqLoader(
        [7], None, pools=pool.address, worker_init_fn=lambda _: (tmp_path / "x").stat()
    )
    for _ in range(2):
        with pytest.raises(FileNotFoundError):
            list(loader)
    (tmp_path / "x").touch()
    assert list(loader) == [7]


def test_another_python_is_refused(pool, monkeypatch):
    monkeypatch.setattr(job_connection, "PYTHON_VERSION", "3.99")
    with pytest.raises(PoolError, match=f"{pool.address} runs Python 3.*this trainer 3.99"):
        list(ZmqLoader(range(3), pools=pool.address))


@pytest.mark.parametrize(
    ("version", "in_error", "in_log"),
    [(99, "the pool", "this pool"), (PROTOCOL_VERSION - 1, "this trainer", "the trainer")],
)
def test_another_protocol_version_is_refused_and_the_older_side_is_named(
    start_pool, monkeypatch, version, in_error, in_log
):
    pool = start_pool(workers=1)
    monkeypatch.setattr(connection, "PROTOCOL_VERSION", version)
    versions = f"speaks protocol version {PROTOCOL_VERSION}, and this trainer {version}"
    with pytest.raises(PoolError, match=f"{versions}. Upgrade zmqloader on {in_error},"):
        list(ZmqLoader(range(3), pools=pool.address))
    pool.wait_for_log(
        f"refused a trainer that speaks protocol version {version}, "
        f"because this pool speaks {PROTOCOL_VERSION}. Upgrade zmqloader on {in_log}"
    )


def test_mistakes_in_serve_are_named(pool, tmp_path):
    assert "the port is already in use" in cli_error("serve", "--bind", pool.address)
    assert "not a pool address" in cli_error("serve", "--bind", "5555")
    assert "--workers" in cli_error("serve", "--workers", 0)
    assert "does not exist" in cli_error("serve", "--key-file", tmp_path / "missing")


@pytest.mark.parametrize("ending", [KILL] if WINDOWS else [signal.SIGTERM, signal.SIGINT, KILL])
def test_a_pools_workers_end_with_it(start_pool, ending):
    pool = start_pool(bind="localhost:0")
    assert (
        len({int(b) for b in ZmqLoader(Computed(8, lambda _: os.getpid()), pools=pool.address)})
        == 2
    )
    family = psutil.Process(pool.process.pid).children(recursive=True)
    os.kill(pool.process.pid, ending)
    assert pool.process.wait(DEADLINE) == (KILLED if ending == KILL else 0)
    wait_until(lambda: not any(map(is_alive, family)), "the workers are gone")
    assert "Traceback" not in pool.log()
