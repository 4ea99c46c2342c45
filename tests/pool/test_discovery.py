"""Pools that come and go."""

import os
import signal
import socket
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
from faults import digest, hashes, quiet_hashes, seeded
from samples import Computed, block_until, noisy
from support import DEADLINE, cli, cli_error, wait_until

from zmqloader import PoolError, ZmqLoader
from zmqloader._client import discovery
from zmqloader._wire import addresses
from zmqloader._wire.announcements import read_announcements

DATASET = noisy(200, 1000)


@pytest.fixture(autouse=True)
def look_often(monkeypatch):
    monkeypatch.setattr(discovery, "_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(discovery, "_SECONDS_PER_SPEC", 0)


def test_pools_join_and_leave_a_folder_mid_epoch(start_pool, tmp_path, caplog, leftovers):
    folder = tmp_path / "not yet made"
    pools = [start_pool("--announce", folder)]

    def join():
        pools.append(start_pool("--announce", folder))
        pools[1].wait_for_log("loaded job")

    loader = seeded(DATASET, pools=folder, prefetch_factor=2)
    assert hashes(loader, {10: join, 30: pools[0].stop}) == quiet_hashes(DATASET)
    assert read_announcements(folder) == [pools[1].address]
    assert pools[1].status()["batches"] >= 60
    assert not caplog.text
    pools[1].stop()
    assert not os.listdir(folder)
    leftovers()


def test_the_loop_waits_for_the_first_pool(start_pool, tmp_path, caplog):
    def start_when_missed():
        wait_until(lambda: "no pool yet" in caplog.text, "the loader says that it waits")
        start_pool("--announce", tmp_path / "pools")

    thread = threading.Thread(target=start_when_missed)
    thread.start()
    assert list(ZmqLoader([7], None, pools=f"{tmp_path}/pools", timeout=DEADLINE)) == [7]
    thread.join(DEADLINE)


def test_with_no_pool_left_the_loader_says_so_waits_and_raises(start_pool, caplog):
    pool = start_pool()
    batches = iter(seeded(DATASET, pools=pool.address, pool_timeout=1.5))
    next(batches)
    pool.process.kill()
    started = time.monotonic()
    with pytest.raises(PoolError, match=rf"cannot reach the pool at {pool.address}.*after 1\.5 s"):
        list(batches)
    assert time.monotonic() - started > 1.5
    assert caplog.text.count("has no pool left. Waiting up to 1.5 s") == 1


def test_an_empty_or_missing_folder_is_named(tmp_path):
    with pytest.raises(PoolError, match=f"there is no pool in {tmp_path}"):
        list(ZmqLoader([7], pools=tmp_path, pool_timeout=0))
    with pytest.raises(PoolError, match=f"cannot list the pools in {tmp_path}/x: No such file"):
        list(ZmqLoader([7], pools=f"file://{tmp_path}/x", pool_timeout=0))


def test_a_pool_with_another_key_in_the_folder_does_not_end_the_run(start_pool, tmp_path, caplog):
    cli("keygen", tmp_path / "other")
    other = start_pool("--announce", tmp_path / "pools", "--key-file", tmp_path / "other")
    with pytest.raises(PoolError, match="refused the key"):
        list(ZmqLoader([7], pools=tmp_path / "pools"))
    start_pool("--announce", tmp_path / "pools")
    assert list(ZmqLoader([7], None, pools=tmp_path / "pools")) == [7]
    assert f"{other.address} refused the key" in caplog.text


def test_a_dead_pools_file_does_not_hide_a_wrong_key(start_pool, tmp_path):
    (tmp_path / "key").write_text("k" * 32)
    start_pool("--announce", tmp_path / "pools")
    start_pool("--announce", tmp_path / "pools").process.kill()
    with pytest.raises(PoolError, match=r"^the pool at .* refused the key"):
        list(ZmqLoader([7], pools=tmp_path / "pools", key_file=tmp_path / "key"))


def test_an_announced_name_is_looked_up_again(tmp_path, monkeypatch):
    answers = {}

    def resolve(name):
        if name not in answers:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [answers[name]]

    monkeypatch.setattr(addresses, "resolve", resolve)
    monkeypatch.setattr(discovery, "_RESOLVE_SECONDS", 0)
    (tmp_path / "a.pool").write_text("node:1")
    with closing(discovery.Discovery((tmp_path,), "a key", lambda: None)) as found:
        wait_until(lambda: "cannot look up the pool tcp://node:1" in str(found.troubles()), "said")
        for address in "tcp://127.0.0.2:1", "tcp://127.0.0.3:1":
            answers["tcp://node:1"] = address
            wait_until(lambda a=address: list(found.targets()) == [a], "it has moved")


def test_stale_and_foreign_files_are_ignored(tmp_path):
    for name, text in {"a.pool": "h:1", "old.pool": "h:2", "b.pool": "?", "c.txt": "h:3"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "binary.pool").write_bytes(b"\xff")
    os.utime(tmp_path / "old.pool", (0, 0))
    assert read_announcements(tmp_path) == ["tcp://h:1"]


def test_the_host_to_announce_can_be_chosen(start_pool, tmp_path):
    pool = start_pool("--announce", tmp_path / "pools", "--advertise", "localhost")
    assert read_announcements(tmp_path / "pools") == [
        pool.address.replace("127.0.0.1", "localhost")
    ]
    assert list(ZmqLoader([7], None, pools=tmp_path / "pools")) == [7]
    assert "needs --announce" in cli_error("serve", "--advertise", "localhost")
    assert "cannot announce" in cli_error("serve", "--bind=127.0.0.1:0", "--announce=/dev/null/x")


def test_a_name_server_that_stalls_or_fails_delays_no_batch(pool, monkeypatch, caplog):
    released = threading.Event()

    def resolve(address):
        if "stalls" in address:
            released.wait(DEADLINE)
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    monkeypatch.setattr(addresses, "resolve", resolve)
    assert list(ZmqLoader([7], None, pools=["stalls:1", "fails:1", pool.address])) == [7]
    released.set()
    assert "looking up tcp://stalls:1 has not ended" in caplog.text
    assert "tcp://fails:1: no such name" in caplog.text


def test_each_form_of_pools_survives_a_rebuild(tmp_path):
    loader = ZmqLoader([], pools=("h:1", "tcp://[::1]:2", "./here", tmp_path))
    assert loader.pools == ("tcp://h:1", "tcp://[::1]:2", Path.cwd() / "here", tmp_path)
    assert ZmqLoader([], pools=loader.pools).pools == loader.pools
    for wrong in "cpu1", 5555, ["ipc:///tmp/x"]:
        with pytest.raises(ValueError, match="not a pool address"):
            ZmqLoader([], pools=wrong)


def gated(folder):
    def read(index):
        with open(folder / "reads", "a") as log:
            log.write(".")
        block_until(folder / "go")
        return DATASET[index]

    return Computed(8, read)


def test_sigterm_finishes_what_the_pool_was_asked_for(start_pool, patient, tmp_path, caplog):
    pool = start_pool()
    batches = iter(seeded(gated(tmp_path), 4, pools=pool.address, pool_timeout=0))
    wait_until((tmp_path / "reads").exists, "it is at work")
    pool.process.terminate()
    pool.wait_for_log("draining")
    assert pool.status()["draining"]
    (tmp_path / "go").touch()
    assert pool.process.wait(DEADLINE) == 0
    received = list(map(digest, batches))
    assert (tmp_path / "reads").stat().st_size == 8
    assert received == quiet_hashes(gated(tmp_path), 4)
    assert not caplog.text


def test_a_second_sigterm_does_not_wait(start_pool, tmp_path):
    pool = start_pool()
    batches = iter(seeded(gated(tmp_path), pools=pool.address, pool_timeout=0))
    wait_until((tmp_path / "reads").exists, "it is at work")
    pool.process.send_signal(signal.SIGTERM)
    pool.wait_for_log("draining")
    pool.process.send_signal(signal.SIGTERM)
    assert pool.process.wait(15) == 0
    with pytest.raises(PoolError, match="cannot reach"):
        next(batches)
