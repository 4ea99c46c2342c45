"""Reading a store from a real S3 server."""

import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from format1 import pack_format1
from remote_stores import error_of, numbers_in, row, write_rows
from s3_server import KEY_ID, SECRET
from support import DEADLINE, is_alive, wait_until, write_script

from zmqloader._store.folders import CacheSettings
from zmqloader._store.remote import BLOCK_SIZE
from zmqloader._store.store import open_folder, open_store
from zmqloader._store.writing.merge import merge_stores

COUNT = 4500  # This is large enough for boto3 to upload it in pieces.
EVERY = [*range(COUNT)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    write_rows(path := tmp_path_factory.mktemp("store") / "a.lmdb", EVERY)
    return path


def size_of(store):
    return sum(path.stat().st_size for path in store.rglob("*.mdb"))


def test_forked_and_spawned_workers_after_the_parent_has_read(s3, store):
    def train(url):
        from torch.utils.data import DataLoader

        from zmqloader import StoreDataset, ZmqLoader

        dataset = StoreDataset(url, fields=["number"])
        assert dataset[0] == (0,)
        assert threading.active_count() == 1
        assert not {"obstore", "botocore"} & sys.modules.keys()
        for loader in (
            DataLoader(dataset, 100, num_workers=2),
            ZmqLoader(dataset, 100, num_workers=2),
            ZmqLoader(
                dataset, 100, num_workers=1, multiprocessing_context="spawn", collate_fn=list
            ),
        ):
            numbers = [number for batch in loader for part in batch for number in part]
            assert list(map(int, numbers)) == EVERY
        (transfer,) = [p for p in psutil.Process().children() if "transfer" in str(p.cmdline())]
        assert "numpy" not in str(transfer.memory_maps()), "that delays the first batch"
        return transfer.pid, pickle.dumps(dataset)

    pid, pickled = s3.call(train, s3.upload(store, "a.lmdb"))
    assert s3.fetched() < 1.02 * size_of(store)
    assert SECRET.encode() not in pickled and KEY_ID.encode() not in pickled
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        wait_until(lambda: not is_alive(process), "the transfer process ends")


def test_whole_batches_of_rows_from_a_cold_a_warm_and_a_tiny_cache(s3):
    def read(url):
        data = np.random.default_rng(0).bytes(COUNT * 1000)
        for limit in 10**6, 10**8, 10**8:
            source = open_folder(url, CacheSettings(limit=limit)).open("file")
            offsets = [0, 5000, 32_000, 4_400_000, BLOCK_SIZE - 1, 3 * BLOCK_SIZE - 3000, 7]
            assert source.read_each(offsets, rows := np.zeros((len(offsets), 3000), np.uint8))
            assert [row.tobytes() for row in rows] == [data[at : at + 3000] for at in offsets]
            assert not source.read_each([0, len(data) - 1], rows[:2])
            assert source.read(len(data) - 1, 10) == data[-1:] and not source.read(len(data), 1)

    s3.write("a/file", np.random.default_rng(0).bytes(COUNT * 1000))
    s3.call(read, s3.url("a"))


def test_the_first_sample_takes_three_requests_and_a_later_job_one(s3, store):
    url = s3.upload(store, "a.lmdb")
    for most in 3, 1:
        s3.proxy.clear()
        assert s3.call(numbers_in, url, [2000]) == [2000]
        assert len(s3.proxy.requests()) == most
        assert s3.fetched() < 600_000


def test_a_store_of_format_1_that_another_tool_uploaded_under_an_odd_name(s3, tmp_path):
    pack_format1([{"number": n, "row": row(n)} for n in range(2200)], tmp_path / "old")
    name = "a b+c%20é#?[1]~/*&.lmdb"
    for marker in f"{name}/", f"{name}/parts/":
        s3.write(marker, b"")
    url = s3.upload(tmp_path / "old", name)
    assert "-" in s3.tool.head_object(Bucket=s3.bucket, Key=s3.key(f"{name}/data.mdb"))["ETag"]
    assert s3.call(numbers_in, url + "/") == [*range(2200)]


def test_the_cache_tells_apart_stores_and_the_versions_of_one(s3, tmp_path):
    def replace_while_open(first, second):
        opened = open_store(first)
        assert numbers_in(opened, range(10)) == [*range(10)]
        assert numbers_in(second, range(10)) == [*range(1000, 1010)]
        write_rows(first, range(2000, 2600), "overwrite")
        assert numbers_in(first, range(10)) == [*range(2000, 2010)]
        return error_of(numbers_in, opened, [300])

    urls = []
    for name, numbers in ("a", range(600)), ("b", range(1000, 1600)):
        write_rows(tmp_path / name, numbers)
        urls.append(s3.upload(tmp_path / name, name))
    assert "has been overwritten with other data" in s3.call(replace_while_open, *urls)


def test_a_reader_keeps_its_samples_while_the_store_grows(s3, store):
    def append_while_open(url):
        opened = open_store(url)
        write_rows(url, range(COUNT, COUNT + 5), "append")
        return numbers_in(opened), open_store(url).manifest.count

    assert s3.call(append_while_open, s3.upload(store, "a.lmdb")) == (EVERY, COUNT + 5)


def test_damaged_blocks_are_fetched_again(s3, store, tmp_path):
    def damage_and_read(url, folder):
        cache = CacheSettings(str(folder), 15_000_000)
        numbers_in(open_store(url, cache))
        files = sorted(folder.glob("*/segments/*[0-9]"))
        for number, file in enumerate(files[::3]):
            data = file.read_bytes()
            file.write_bytes([bytes(len(data)), data[:1000], files[1].read_bytes()][number % 3])
        return len(files), numbers_in(open_store(url, cache))

    s3.proxy.set(damage=0.5, limit=2)
    count, numbers = s3.call(damage_and_read, s3.upload(store, "a.lmdb"), tmp_path)
    assert count > 30 and numbers == EVERY
    assert s3.faults()["damage"]


def test_every_kind_of_fault_is_retried(s3, store):
    def read(url):
        opened = open_store(url, CacheSettings(limit=3_000_000))
        opened.prefetch_range(0, COUNT)
        return numbers_in(opened)

    faults = "slow_down", "too_many", "reset", "lose_reply", "cut", "short"
    s3.proxy.set(**dict.fromkeys(faults, 0.08))
    url, env = s3.upload(store, "a.lmdb"), {"ZMQLOADER_STORE_TIMEOUT": "2"}
    assert s3.call(read, url) == EVERY
    assert s3.faults().keys() == {*faults}
    for fault in "stall", "stall_body":
        s3.proxy.set(**{fault: 1}, limit=1)
        assert s3.call(numbers_in, url, [0], env=env) == [0]
        assert s3.faults()[fault] == 1


def test_a_server_that_keeps_failing_is_given_up(s3, store):
    url, env = s3.upload(store, "a.lmdb"), {"ZMQLOADER_STORE_TIMEOUT": "0.4"}
    for fault, reason in ("slow_down", "503 SlowDown"), ("short", r"a reply had [\d,]+ of its"):
        s3.proxy.set(**{fault: 1}, in_a_row=None)
        error = s3.call(error_of, numbers_in, url, env=env)
        assert re.match(
            rf"StoreUnavailable: cannot reach {url}/data.mdb, .*({reason}|in time)", error
        )
        assert s3.faults()[fault] >= 2


def test_jobs_with_other_settings_share_the_cache_and_fetch_nothing_twice(s3, store, tmp_path):
    source = """
        import sys
        from remote_stores import numbers_in, open_store
        store = open_store(sys.argv[1])
        print(flush=True), input()
        store.prefetch_range(0, store.manifest.count)
        assert numbers_in(store) == [*range(store.manifest.count)]
    """
    command = [*write_script(tmp_path, source), s3.upload(store, "a.lmdb")]
    s3.proxy.set(latency=0.05)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    jobs = [s3.start(command, env={"AWS_SDK_UA_APP_ID": name}, **pipes) for name in "aab"]
    assert all(job.stdout.readline() for job in jobs)
    assert sum(len(psutil.Process(job.pid).children()) for job in jobs) == 2
    for job in jobs:
        job.stdin.write(b"\n")
    for job in jobs:
        job.communicate(timeout=DEADLINE)
        assert job.returncode == 0
    assert s3.fetched() < 1.02 * size_of(store)


def test_threads_read_on_while_the_transfer_process_is_killed_again_and_again(s3, store, tmp_path):
    def read(url, folder):
        opened, kills = open_store(url, CacheSettings(str(folder), 3_000_000)), 0
        with ThreadPoolExecutor(3) as threads:
            reads = [threads.submit(numbers_in, opened, EVERY[n : n + 100]) for n in EVERY[::100]]
            for number in 5, 15, 25:
                reads[number].result(DEADLINE)
                for child in psutil.Process().children():
                    child.send_signal(signal.SIGKILL)
                    kills += 1
        return kills, [number for read in reads for number in read.result()]

    s3.proxy.set(latency=0.03)
    kills, numbers = s3.call(read, s3.upload(store, "a.lmdb"), tmp_path)
    assert kills >= 3 and numbers == EVERY
    assert sum(path.lstat().st_size for path in tmp_path.rglob("*")) <= 3_000_000


def test_many_parts_with_few_descriptors_and_samples_larger_than_the_cache(s3, tmp_path):
    def read(url):
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        opened = open_store(url, CacheSettings(limit=10**6))
        opened.prefetch_range(0, 41)
        numbers = numbers_in(opened)
        assert len(os.listdir("/proc/self/fd")) < 32
        return numbers

    paths = [str(tmp_path / str(number)) for number in range(41)]
    for number, path in enumerate(paths):
        write_rows(path, [number], size=3_000_000 if number == 7 else 100)
    merge_stores(paths, str(tmp_path / "all"))
    assert s3.call(read, s3.upload(tmp_path / "all", "all")) == [*range(41)]


def test_a_part_that_is_missing_or_cut_short(s3, tmp_path):
    write_rows(tmp_path / "a", [0])
    write_rows(tmp_path / "a", [1, 2], "append")
    url = s3.upload(tmp_path / "a", "a")
    first, second = (f"a/{part.file_name}" for part in open_store(f"{tmp_path}/a").contents.parts)
    s3.delete(first)
    s3.write(second, s3.read(second)[:5000])
    s3.write("empty/data.mdb", b"")
    s3.write("other/file", b"x")
    empty, other, nothing = map(s3.url, ["empty", "other", "nothing"])
    errors = s3.call(
        lambda: (
            [error_of(numbers_in, url, [index]) for index in (0, 1)]
            + [error_of(open_store, location) for location in (empty, other, nothing)]
        )
    )
    assert all(error.startswith("StoreError: ") for error in errors)
    endings = (
        "does not exist",
        "has 5,000 bytes",
        "is truncated",
        "is not a store",
        "does not exist",
    )
    assert all(ending in error for ending, error in zip(endings, errors, strict=True)), errors


def test_without_abstract_sockets_the_socket_is_a_file_that_is_removed(s3, store, tmp_path_factory):
    def read(url, folder):
        import platformdirs  # noqa: F401

        sys.platform = "darwin"
        return numbers_in(url, [5]), [path.is_socket() for path in Path(folder).glob("*/*")]

    folder = tmp_path_factory.mktemp("r")
    env = {"XDG_RUNTIME_DIR": str(folder)}
    assert s3.call(read, s3.upload(store, "a.lmdb"), folder, env=env) == ([5], [True])
    wait_until(lambda: not list(folder.glob("*/*")), "the socket is removed")
