"""Several trainers on one pool, one trainer on several pools, and `zmqloader status`."""

import itertools
import json
import os
import signal
import subprocess
import time

import psutil
import pytest
from faults import hashes, pool_processes, quiet_hashes, seeded
from samples import Computed, noisy
from support import DEADLINE, cli, cli_error, environment, wait_until, write_script

from zmqloader import ZmqLoader


def test_a_stalled_rank_holds_one_window_and_delays_no_other(start_pool):
    pool, dataset = start_pool(), noisy(100)
    stalled = iter(ZmqLoader(noisy(10**6), pools=pool.address))
    next(stalled)
    assert hashes(seeded(dataset, pools=pool.address)) == quiet_hashes(dataset)
    assert pool.status()["clients"][0]["batches"] <= 1 + 2 * 2
    assert int(next(stalled)[0]) == 1


def test_ranks_divide_the_window(start_pool):
    pool = start_pool(workers=4)
    ranks = [iter(ZmqLoader(range(10**6), pools=pool.address)) for _ in range(4)]

    def windows():
        for rank in ranks:
            next(rank)
        return [rank._epoch._engine._scheduler.window for rank in ranks]

    wait_until(lambda: windows() == [2] * 4, "each has a quarter")
    del ranks[1:]
    wait_until(lambda: windows() == [8], "the last has it all")


def test_a_faster_pool_gets_more_work(start_pool):
    pools = [start_pool(env=environment(SECONDS=str(seconds))) for seconds in (0.02, 0.06)]
    dataset = Computed(240, lambda _: time.sleep(s := float(os.environ["SECONDS"])) or s)
    loader = ZmqLoader(dataset, None, pools=[p.address for p in pools], prefetch_factor=4)
    wait_until(lambda: len(set(itertools.islice(loader, 20))) == 2, "both have loaded the job")
    made = list(loader)
    assert 0.1 < made.count(0.06) / 240 < 0.4  # a quarter, in proportion


def test_a_suspended_run_is_no_fault(start_pool, tmp_path):
    pool = start_pool()
    script = f"""
        import sys
        from faults import hashes, seeded
        from samples import noisy
        from zmqloader._client import connection

        connection.SILENT_TICKS = 3
        loader = seeded(
            noisy(60, seconds=0.02), num_workers=2, pools="{pool.address}",
            hang_timeout=3, timeout=3, pool_timeout=3,
        )
        print(*hashes(loader, {{5: lambda: print(flush=True)}}))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = write_script(tmp_path, script)
    with subprocess.Popen(command, env=environment(), start_new_session=True, **pipes) as trainer:
        try:
            assert trainer.stdout.readline()
            os.killpg(trainer.pid, signal.SIGSTOP)
            resume_at = time.monotonic() + 6
            expected = quiet_hashes(noisy(60))
            time.sleep(max(0, resume_at - time.monotonic()))
            os.killpg(trainer.pid, signal.SIGCONT)
            output, errors = trainer.communicate(timeout=DEADLINE)
        finally:
            trainer.kill()
    assert (output.split(), errors) == (expected, "")


def test_no_process_of_a_departed_trainers_job_is_left(start_pool):
    pool = start_pool(workers=1)
    assert list(ZmqLoader([7], None, pools=pool.address, persistent_workers=True)) == [7]
    pool_processes(pool, "program", 0)
    assert pool.status()["job_bytes"] == 0


def test_after_a_break_the_pool_frees_its_workers_and_keeps_the_dataset(start_pool):
    pool = start_pool()
    loader = ZmqLoader(Computed(9, lambda i: i and time.sleep(600)), None, pools=pool.address)
    for _ in range(2):
        assert next(iter(loader)) == 0
        wait_until(lambda: not pool.status()["busy_workers"], "the workers are free")
    assert (pool.log().count("received"), pool.log().count("released")) == (1, 0)


def test_a_fork_of_the_trainer_does_not_hold_its_connection(start_pool, tmp_path):
    pool = start_pool(workers=1)
    script = f"""
        import os, sys, zmqloader

        loader = zmqloader.ZmqLoader([0], pools="{pool.address}")
        list(loader)
        if os.fork() == 0:
            sys.stdin.read()
        os._exit(0)
    """
    with subprocess.Popen(write_script(tmp_path, script), stdin=subprocess.PIPE):
        pool.wait_for_log("released job")


def test_status_shows_workers_clients_throughput_and_restarts(start_pool):
    pool = start_pool()
    with ZmqLoader(noisy(10), pools=pool.address, persistent_workers=True) as loader:
        assert len(list(loader)) == 10
        pool_processes(pool, "worker", 2)[0].kill()
        pool.wait_for_log("starting another")
        report = json.loads(cli("status", pool.address, "--json").stdout)
        text = cli("status", pool.address).stdout
    (client,) = report["clients"]
    assert (report["address"], report["workers"], report["restarts"]) == (pool.address, 2, 1)
    assert (report["batches"], client["batches"], client["tasks"]) == (10, 10, 0)
    assert report["bytes"] == pytest.approx(10 * 50_000, rel=0.05)
    assert report["batches_per_second"] > 0
    for line in "workers     2, 0 busy", "restarts    1", "10 in all", f"trainer {os.getpid()} on":
        assert line in text
    assert "trainers    1" in text
    assert 0 < report["job_bytes"] < report["job_bytes_limit"] < psutil.virtual_memory().total


def test_status_of_a_folder_shows_each_pool_and_names_those_that_fail(start_pool, tmp_path):
    pools = [start_pool("--announce", tmp_path / "pools", workers=1) for _ in range(3)]
    psutil.Process(pools[2].process.pid).kill()
    done = cli("status", tmp_path / "pools", "--json", check=False)
    shown = {json.loads(line)["address"] for line in done.stdout.splitlines()}
    assert (shown, done.returncode) == ({pools[0].address, pools[1].address}, 1)
    assert f"cannot reach the pool at {pools[2].address}" in done.stderr


def test_mistakes_in_status_are_named(pool, tmp_path):
    cli("keygen", tmp_path / "other")
    assert "refused the key" in cli_error("status", pool.address, "--key-file", tmp_path / "other")
    assert "not a pool address" in cli_error("status", "5555")
