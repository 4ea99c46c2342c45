"""Each job has its own processes on a pool, and its data is held and sent once."""

import copy
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq
from faults import hashes, pool_processes, quiet_hashes, seeded
from samples import Computed, block_until, first_time, noisy
from support import DEADLINE, cli_error, environment, is_alive, run, wait_until, write_script
from torch.utils.data import get_worker_info

from zmqloader import PoolError, ZmqLoader
from zmqloader._client.discovery import Target
from zmqloader._client.job_connection import JobConnection, JobOffer
from zmqloader._ship.pickled_job import PickledJob
from zmqloader._ship.run_identity import run_identity
from zmqloader._trainer.settings import read_job
from zmqloader._wire.keys import load_key

MB = 1_000_000


class Rows:
    """Its samples are the first bytes of its rows, plus `offset`."""

    def __init__(self, rows, offset=0):
        self.rows, self.offset = rows, offset

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return int(self.rows[index][0]) + self.offset


# A pool gets the class by value, so it need not import this module.
Rows.__qualname__ = "<locals>.Rows"


def rows(megabytes, first=0):
    return np.arange(first, first + 4, dtype=np.uint8).repeat(megabytes * MB // 4).reshape(4, -1)


def read(dataset, pool, **arguments):
    return list(ZmqLoader(dataset, None, pools=pool.address, timeout=DEADLINE, **arguments))


def received(pool):
    """The size of each upload so far, in megabytes, rounded down to a multiple of 10."""
    found = re.findall(r"received ([\d.]+) (\w+)", pool.log())
    return [float(size) // 10 * 10 if unit == "MB" else 0 for size, unit in found]


def leave_traces(_):
    import json

    seen = getattr(json, "trace", 0), os.environ.get("TRACE"), "tabnanny" in sys.modules
    json.trace, os.environ["TRACE"] = seen[0] + 1, "left"
    __import__("tab" + "nanny")
    return seen


@pytest.mark.parametrize("persistent", [False, True])
def test_nothing_crosses_to_another_job_or_a_later_epoch(start_pool, persistent):
    pool, dataset = start_pool(workers=1), Computed(1, leave_traces)
    arguments = {"collate_fn": tuple, "pools": pool.address, "persistent_workers": persistent}
    first, second = (ZmqLoader(dataset, None, **arguments) for _ in range(2))
    fresh, used = [(0, None, False)], [(1, "left", True)]
    assert [list(first), list(second), list(first)] == [fresh, fresh, used if persistent else fresh]


def test_no_more_workers_work_at_once_than_the_pool_has_slots(start_pool):
    def span(_):
        started = time.monotonic()
        time.sleep(0.02)
        return started, time.monotonic(), os.getpid()

    pool, dataset = start_pool(workers=2), Computed(20, span)
    kinds = {}, {}, {"num_workers": 5, "seeding": "worker"}
    loaders = [ZmqLoader(dataset, None, pools=pool.address, **kind) for kind in kinds]
    spans = [span for step in zip(*loaders, strict=True) for span in step]
    assert max(sum(start <= at < end for start, end, _ in spans) for at, _, _ in spans) == 2
    assert len({pid for _, _, pid in spans}) >= 7


@pytest.mark.parametrize(
    "form", [np.array, lambda data: list(map(np.array, data.reshape(2500, -1)))]
)
def test_an_array_is_sent_once_whatever_else_changes(start_pool, form):
    pool, dataset = start_pool(), Rows(form(rows(20)))
    loader = ZmqLoader(dataset, None, sampler=[0, -1], pools=pool.address)
    for dataset.offset in 0, 0, 10, 20:
        assert list(loader) == [dataset.offset, dataset.offset + 3]
    assert received(pool) == [20, 0, 0]
    dataset.rows[0][0] = 7
    assert list(loader) == [27, 23]
    pool_processes(pool, "template", 1)
    assert 20 * MB < pool.status()["job_bytes"] < 21 * MB


def test_a_large_pickle_is_held_once_until_the_dataset_proves_to_change(start_pool):
    pool, dataset = start_pool(), Rows([bytes([n % 4]) * 10_000 for n in range(2000)])
    loader = ZmqLoader(dataset, None, sampler=[0, -1], pools=pool.address)
    for dataset.offset, copies in (0, 1), (0, 1), (10, 2), (20, 2):
        assert list(loader) == [dataset.offset, dataset.offset + 3]
        pool_processes(pool, "template", 1)
        assert pool.status()["job_bytes"] // (20 * MB) == copies
    assert received(pool) == [20, 20, 0]


def test_equal_arrays_stay_apart_and_a_workers_write_stays_in_it(pool):
    left, right = np.zeros(2 * MB, np.uint8), np.zeros(2 * MB, np.uint8)

    def write(_):
        left[0] += 1
        return int(left[0]), int(right[0])

    loader = ZmqLoader(Computed(1, write), None, collate_fn=tuple, pools=pool.address)
    assert [*loader, *loader] == [(1, 0), (1, 0)]


def test_ranks_share_one_template_and_have_workers_of_their_own(start_pool, tmp_path):
    pool = start_pool(workers=1)
    script = f"""
        import os, sys, numpy as np, zmqloader

        class Rows:
            data = np.ones((2, 10_000_000), np.uint8)
            def __len__(self):
                return 1
            def __getitem__(self, index):
                return os.getppid(), os.getpid(), os.environ["RANK"]

        loader = zmqloader.ZmqLoader(Rows(), None, pools="{pool.address}")
        print(*next(iter(loader)), flush=True)
        sys.stdin.read()
    """
    command, pipes = write_script(tmp_path, script), dict.fromkeys(["stdin", "stdout"], -1)
    with (
        subprocess.Popen(command, env=environment(RANK="0"), text=True, **pipes) as first,
        subprocess.Popen(command, env=environment(RANK="1"), text=True, **pipes) as second,
    ):
        lines = [rank.stdout.readline().split() for rank in (first, second)]
    templates, workers, ranks = zip(*lines, strict=True)
    assert (len(set(templates)), len(set(workers)), ranks) == (1, 2, ("0", "1"))
    assert received(pool) == [20]


def test_a_new_loader_for_each_epoch_finds_its_job_still_there(start_pool):
    pool, dataset = start_pool(), Rows(rows(20))
    assert read(dataset, pool) == read(dataset, pool) == [0, 1, 2, 3]
    assert received(pool) == [20]


def test_the_epoch_has_the_arrays_as_they_were_at_iter(start_pool):
    pool, dataset = start_pool(), Rows(rows(40))
    batches = iter(ZmqLoader(dataset, None, pools=pool.address))
    dataset.rows[:] = 9
    assert list(batches) == [0, 1, 2, 3]


def test_an_array_that_has_changed_before_a_pool_fetches_it_is_refused(start_pool):
    pool, dataset = start_pool(), Rows(rows(20))
    batches = iter(ZmqLoader(dataset, None, sampler=[0] * 1000, pools=pool.address))
    dataset.rows[:] = 9
    pool.process.kill()
    start_pool(bind=pool.address)
    with pytest.raises(PoolError, match=r"changed in place since iter\(\)"):
        for sample in batches:
            assert sample == 0


def test_a_job_past_the_limit_is_declined_and_the_others_go_on(start_pool, caplog):
    pool = start_pool("--job-memory", "30MB")
    other = iter(ZmqLoader(Rows(rows(20)), None, sampler=[3] * 50, pools=pool.address))
    large = Rows(rows(20, first=10))
    with pytest.raises(PoolError, match=f"{pool.address} has no room .* is 30 MB.*--job-memory"):
        read(large, pool)
    assert read(large, pool, num_workers=1) == [10, 11, 12, 13]
    assert "has no room for this dataset of 20" in caplog.text
    assert list(other) == [3] * 50
    del other
    wait_until(lambda: not pool.status()["clients"], "the other trainer has left")
    assert read(large, pool) == [10, 11, 12, 13]
    assert "not a size" in cli_error("serve", "--job-memory", "plenty")


def test_a_dataset_that_crashes_as_it_is_loaded_harms_no_other_job(start_pool):
    class Fatal:
        def __reduce__(self):
            return signal.raise_signal, (signal.SIGKILL,)

    pool = start_pool(workers=1)
    other = iter(ZmqLoader(range(50), None, pools=pool.address))
    with pytest.raises(PoolError, match=r"could not load the dataset.*killed by SIGKILL"):
        read([Fatal()], pool)
    assert list(other) == list(range(50))


def test_a_job_that_failed_to_load_is_loaded_again(pool, tmp_path):
    class Late:
        def __reduce__(self):
            return os.path.getsize, (str(tmp_path / "x"),)

    loader = ZmqLoader([Late()], None, pools=pool.address)
    with pytest.raises(FileNotFoundError) as caught:
        list(loader)
    assert "while unpickling the dataset" in str(caught.value.__cause__)
    (tmp_path / "x").write_text("abc")
    assert list(loader) == [3]


@pytest.mark.parametrize("kind", ["template", "program"])
def test_a_job_whose_process_is_killed_is_loaded_again(start_pool, kind):
    pool, dataset = start_pool(), noisy(60)
    events = {5: lambda: pool_processes(pool, kind, 1)[0].kill()}
    assert hashes(seeded(dataset, pools=pool.address), events) == quiet_hashes(dataset)


def test_a_pool_whose_blank_process_dies_says_so_and_exits(start_pool):
    pool = start_pool()
    pool_processes(pool, "blank", 1)[0].kill()
    assert pool.process.wait(DEADLINE) == 1
    assert "that this pool's jobs are forked from has died" in pool.log()


def test_a_pool_that_dies_before_a_job_has_started_leaves_no_traceback(start_pool):
    pool = start_pool()
    (blank,) = pool_processes(pool, "blank", 1)
    blank.suspend()  # as if it were still importing torch
    with ZmqLoader(noisy(4), pools=pool.address) as loader:
        _epoch = iter(loader)
        wait_until(lambda: pool.status()["job_bytes"], "the job has been opened")
        pool.process.kill()
        pool.process.wait(DEADLINE)
    blank.resume()
    wait_until(lambda: not is_alive(blank), "the blank process has ended")
    assert "Traceback" not in pool.log()


def test_no_part_of_a_start_is_taken_for_a_hang(pool, caplog):
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (2,)

    state = [SlowToLoad()]

    def read_slowly_at_first(index):
        time.sleep(2 * len(state))
        state.clear()
        return index

    loader = ZmqLoader(
        Computed(2, read_slowly_at_first), 2, pools=pool.address, hang_timeout=0.1,
        worker_init_fn=lambda _: time.sleep(2),
    )  # fmt: skip
    assert [batch.tolist() for batch in loader] == [[0, 1]]
    assert not caplog.text


def test_a_worker_that_is_slow_to_start_is_not_killed_for_being_overtaken(start_pool, tmp_path):
    started = []

    def read_pid(_):
        if not started and first_time(tmp_path / "slow"):
            time.sleep(7)
        started.append(time.sleep(0.02))
        return os.getpid()

    pool, makers = start_pool(), set()
    loader = ZmqLoader(Computed(16, read_pid), None, pools=pool.address, persistent_workers=True)
    wait_until(lambda: makers.update(loader) or len(makers) == 2, "both workers make batches")
    assert pool.status()["restarts"] == 0


def without_fork(folder):
    """The environment for a pool that acts as it would on Windows."""
    source = "import zmqloader._workers.processes as p; p.FORKS_BY_DEFAULT = False"
    write_script(folder, source, "sitecustomize.py")
    return environment(PYTHONPATH=str(folder))


def test_a_pool_that_cannot_fork_spawns_workers_for_each_job(start_pool, tmp_path):
    pool = start_pool(workers=1, env=without_fork(tmp_path))
    dataset = Rows(rows(4))
    assert (
        read(dataset, pool) == read(dataset, pool, num_workers=2, seeding="worker") == [0, 1, 2, 3]
    )
    (parent,) = read(Computed(1, lambda _: os.getppid()), pool)
    assert parent == pool.process.pid
    wait_until(lambda: not psutil.Process(parent).children(), "the workers have ended")


def test_a_trainer_with_no_temporary_folder_can_send_a_large_pickle(pool, tmp_path):
    script = f"""
        import tempfile, zmqloader

        dataset = [b"x" * 20_000_000]
        loader = zmqloader.ZmqLoader(dataset, None, collate_fn=len, pools="{pool.address}")
        tempfile.tempdir, tempfile._candidate_tempdir_list = None, list
        print(*loader)
    """
    assert run(write_script(tmp_path, script)).stdout == "20000000\n"


def test_a_set_keeps_the_trainers_order_and_can_still_be_changed(any_copy):
    names, frozen = {f"class {n}" for n in range(30)}, frozenset(map(Path, "abcdefgh"))
    numbers = set(range(0, 4096, 64))
    numbers -= set(range(640, 4096))

    def look(_):
        seen = [list(names), list(frozen), list(numbers), repr(names)]
        changed = copy.copy(names) if get_worker_info() is None else names
        changed.add("new")
        changed.remove("class 3")
        return seen, sorted(changed), {*frozen} == frozen, changed

    ((*values, changed),) = ZmqLoader(Computed(1, look), None, collate_fn=tuple, **any_copy)
    assert (*values, changed) == look(0)
    assert type(changed) is set


@pytest.mark.parametrize("forks", [True, False])
def test_workers_hash_strings_as_a_trainer_with_a_fixed_seed_does(start_pool, tmp_path, forks):
    pool = start_pool(workers=1, env=None if forks else without_fork(tmp_path))
    script = f"""
        import zmqloader
        print(hash("a"), *zmqloader.ZmqLoader(["a"], None, collate_fn=hash, pools="{pool.address}"))
    """
    here, there = run(
        write_script(tmp_path, script), env=environment(PYTHONHASHSEED="42")
    ).stdout.split()
    assert here == there


def test_a_handle_that_an_import_opens_is_each_ranks_and_each_runs_own(pool, tmp_path):
    module = """
        import os, sqlite3
        DATABASE = sqlite3.connect(":memory:")
        DATABASE.execute(f"create table t as select {os.environ['RANK']}")
        def read(_):
            return DATABASE.execute("select * from t").fetchone()[0]
    """
    script = f"""
        import sys, mine, zmqloader
        loader = zmqloader.ZmqLoader([0], None, collate_fn=mine.read, pools="{pool.address}")
        print(*loader, flush=True)
        sys.stdin.read()
    """
    write_script(tmp_path, module, "mine.py")
    command = write_script(tmp_path, script)
    with subprocess.Popen(command, env=environment(RANK="0"), stdin=-1, stdout=-1) as first:
        assert first.stdout.readline() == b"0\n"
        second = run(command, env=environment(RANK="1"), input="")
    assert second.stdout == "1\n"
    assert "mine.DATABASE cannot be sent" in second.stderr


def test_ranks_are_one_run_and_other_arguments_are_another(monkeypatch):
    def identity(*arguments, **variables):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["train.py", *arguments])
            patch.setattr(os, "environ", variables)
            return run_identity()

    assert identity("a", "--local-rank=0") == identity("a", "--local-rank", "1") != identity("b")
    assert identity("a", MASTER_PORT="1") == identity("b", MASTER_PORT="1") != identity("a")
    assert identity(MASTER_PORT="1") != identity(MASTER_PORT="2")


def test_a_dataset_that_reads_something_as_it_is_unpickled_is_loaded_anew(
    pool, tmp_path, monkeypatch
):
    class Reloading:
        def __getstate__(self):
            return str(tmp_path / "label")

        def __setstate__(self, path):
            self.sample = Path(path).read_text() + os.environ["RANK"]

        def __getitem__(self, _):
            return self.sample

    loaders = [ZmqLoader(Reloading(), None, sampler=[0], pools=pool.address) for _ in range(2)]
    for label, rank in "a0", "a1", "b0":
        (tmp_path / "label").write_text(label)
        monkeypatch.setenv("RANK", rank)
        assert list(loaders[int(rank)]) == [label + rank]


def test_a_job_that_fitted_still_fits_when_an_attribute_changes(start_pool):
    pool = start_pool("--job-memory", "10MB")
    dataset = Rows([bytes([n % 4]) * 10_000 for n in range(600)])
    ranks = [ZmqLoader(dataset, None, sampler=[1], pools=pool.address) for _ in range(2)]
    for dataset.offset in range(3):
        assert [*ranks[0], *ranks[1]] == [dataset.offset + 1] * 2


def test_an_import_that_crashes_on_the_pool_harms_no_other_loader(start_pool, tmp_path):
    pool = start_pool(env=environment(FATAL="1"))
    module = """
        import os
        if "fatal".upper() in os.environ:
            os._exit(9)
        def same(x):
            return x
    """
    script = f"""
        import fatal, pytest
        from zmqloader import PoolError, ZmqLoader

        where = {{"pools": "{pool.address}", "num_workers": 1, "seeding": "worker"}}
        batches = iter(ZmqLoader(range(9), None, **where))
        next(batches)
        with pytest.raises(PoolError, match="could not load the dataset.*exited with code 9"):
            list(ZmqLoader([0], collate_fn=fatal.same, **where))
        print(*batches)
    """
    write_script(tmp_path, module, "fatal.py")
    assert run(write_script(tmp_path, script)).stdout == "1 2 3 4 5 6 7 8\n"


def test_ranks_that_do_not_send_their_job_hold_up_no_other(start_pool):
    pool, dataset = start_pool(), Rows(rows(4))
    loader = ZmqLoader(dataset, None, pools=pool.address, timeout=DEADLINE)
    job = PickledJob(read_job(loader, loader._zmqloader_options), for_pools=True)
    target = Target(pool.address, "", load_key(None), True)
    with zmq.Context() as context, ExitStack() as stack:
        for _ in range(2):
            silent = stack.enter_context(closing(JobConnection(context, target, False)))
            while not silent.has_joined:
                assert silent.socket.poll(1000 * DEADLINE)
                silent.receive()
            silent.open(JobOffer(job, job.setup_for_epoch(), 0, 1))
        wait_until(lambda: len(pool.status()["clients"]) == 2, "both have opened the job")
        assert list(loader) == [0, 1, 2, 3]
        assert len({client["dataset"] for client in pool.status()["clients"]}) == 1


def test_a_new_loader_for_each_epoch_also_sends_only_what_has_changed(start_pool):
    pool, dataset = start_pool(), Rows([bytes([n % 4]) * 10_000 for n in range(2000)])
    for dataset.offset in 1, 2, 3:
        assert read(dataset, pool, sampler=[0]) == [dataset.offset]
    assert received(pool) == [20, 20, 0]


def test_a_blocked_worker_gives_its_slot_to_the_loader_that_it_waits_for(start_pool, tmp_path):
    pool, dataset = start_pool(workers=1), Computed(3, lambda i: block_until(tmp_path / "go") or i)
    waiting = iter(ZmqLoader(dataset, None, pools=pool.address, num_workers=1, seeding="worker"))
    wait_until(lambda: pool.status()["busy_workers"], "it has the only slot")
    assert list(ZmqLoader([7], None, pools=pool.address, timeout=DEADLINE / 2)) == [7]
    (tmp_path / "go").touch()
    assert list(waiting) == [0, 1, 2]


def test_a_pools_workers_have_exited_when_the_loop_ends(pool, monkeypatch):
    monkeypatch.setattr("zmqloader._trainer.engine.engine._EXIT_SECONDS", DEADLINE)
    loader = ZmqLoader(Computed(8, lambda _: os.getpid()), None, pools=pool.address)
    for _ in range(5):
        assert not any(map(psutil.pid_exists, list(loader)))
