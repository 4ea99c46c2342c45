"""The cache and the order of downloads, without a server."""

import os
import random
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import DEADLINE, environment, run, unshare, wait_until, write_script

from zmqloader._base.errors import StoreUnavailable
from zmqloader._store.folders import CacheSettings
from zmqloader._store.remote import BLOCK_SIZE, blocks, cache_limit_of
from zmqloader._store.remote.blocks import Block
from zmqloader._store.remote.cache import Cache
from zmqloader._store.remote.downloads import Downloads
from zmqloader._store.remote.link import RemoteObject
from zmqloader._store.remote.settings import cache_in_effect, patience
from zmqloader._store.remote.urls import Url

IDENTITY = blocks.identity_of("an object")


def content(number):
    return number.to_bytes(4, "little") * (BLOCK_SIZE // 4)


def limit_for(count):
    return blocks.FOLDER_COST + count * (BLOCK_SIZE + 256)


def put(cache, numbers, limit, unread=False):
    for number in numbers:
        block = Block(IDENTITY, number)
        cache.put({block: memoryview(content(number))}, limit, [block] if unread else [])
        stamp = os.stat(path_of(cache, number)).st_mtime_ns + number  # The clock has coarse ticks.
        os.utime(path_of(cache, number), ns=(stamp, stamp))


def path_of(cache, number):
    return Block(IDENTITY, number).path(cache.folder)


def held(folder):
    return {int(path.name.split("-")[1]): path for path in folder.glob("*/*-*")}


def disk_usage(folder):
    return sum(path.stat().st_blocks * 512 for path in [folder, *folder.rglob("*")])


class Origin:
    """An object of 1,000 blocks, whose requests are noted and wait until the gate is open."""

    def __init__(self, folder, limit, most_requests=32):
        self.requests, self.gate, self.failure = [], threading.Event(), None
        self.gate.set()
        url = Url("s3", "bucket", "key")
        self.found = RemoteObject(url, 1000 * BLOCK_SIZE, None, IDENTITY, str(folder), limit)
        self.downloads = Downloads(Cache(str(folder)), self.fetch, most_requests)

    def fetch(self, _, start, end):
        self.requests.append(numbers := blocks.numbers_of(start, end))
        assert self.gate.wait(DEADLINE)
        if self.failure:
            raise self.failure
        return memoryview(b"".join(map(content, numbers)))

    def want(self, numbers, urgent=False, reader="reader"):
        self.downloads.want(self.found, numbers, urgent, reader)

    def read(self, number):
        """Read as a client does, who asks only for what is missing."""
        path = Block(IDENTITY, number).path(self.found.cache_folder)
        blocks.mark_read(path)
        data = blocks.read_block(path, 8, 4)
        data = data or self.downloads.read(self.found, number, 8, 4, number, "reader")
        assert data == content(number)[:4]

    def fetched(self):
        return sorted(number for numbers in self.requests for number in numbers)


def test_the_block_that_was_read_longest_ago_goes_first_and_unread_ones_go_last(tmp_path):
    cache, limit = Cache(str(tmp_path)), limit_for(12)
    put(cache, range(4), limit, unread=True)
    put(cache, range(4, 12), limit)
    os.utime(path_of(cache, 9), (1, 1))
    put(cache, [12], limit)
    assert held(tmp_path).keys() == {*range(13)} - {9}
    put(cache, range(13, 40), limit)
    assert held(tmp_path).keys() == {*range(4), *range(32, 40)}
    assert disk_usage(tmp_path) <= limit


def test_unread_blocks_that_a_dead_job_has_left_do_not_push_out_those_in_use(tmp_path):
    cache, limit = Cache(str(tmp_path)), limit_for(16)
    put(cache, range(16), limit, unread=True)
    put(cache, range(100, 104), limit)
    assert held(tmp_path).keys() >= {*range(100, 104)}


def test_a_large_cache_is_listed_a_shard_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("zmqloader._store.remote.cache._ENOUGH_TO_CHOOSE_FROM", 8)
    cache, limit = Cache(str(tmp_path)), limit_for(64)
    put(cache, range(16), limit, unread=True)
    put(cache, range(16, 300), limit)
    assert len(held(tmp_path)) == 64
    assert held(tmp_path).keys() >= {*range(16), *range(284, 300)}


@pytest.mark.parametrize("loss", ["blocks", "usage", "everything"])
def test_files_may_be_deleted_at_any_time(tmp_path, loss):
    folder = tmp_path / "cache"
    cache, limit = Cache(str(folder)), limit_for(8)
    put(cache, range(8), limit)
    if loss == "everything":
        shutil.rmtree(folder)
    for path in {"blocks": held(folder).values(), "usage": [folder / "usage"]}.get(loss, []):
        path.unlink()
    put(cache, range(8, 16), limit)
    assert held(folder).keys() == {*range(8, 16)}


def test_a_lower_limit_shrinks_the_cache_and_the_default_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr("zmqloader._store.remote.settings._LARGEST_DEFAULT", limit_for(4))
    settings = CacheSettings(str(tmp_path))
    folder, limit = cache_in_effect(settings)
    assert limit == limit_for(4)
    (tmp_path / "mine").write_text("This is not the cache's.")
    put(Cache(folder), range(20), limit_for(20))
    assert cache_limit_of(settings) == limit_for(20)
    put(Cache(folder), [20], limit_for(5))
    assert len(held(tmp_path / blocks.FOLDER_NAME)) == 5
    assert (tmp_path / "mine").exists()


WRITER = """
    import itertools, sys
    from zmqloader._store.remote.blocks import BLOCK_SIZE, Block
    from zmqloader._store.remote.cache import Cache

    cache, start = Cache(sys.argv[1]), int(sys.argv[4])
    for first in itertools.count(start, 3):
        new = {
            Block(sys.argv[2], n): memoryview(n.to_bytes(4, "little") * (BLOCK_SIZE // 4))
            for n in range(first, first + 3)
        }
        cache.put(new, int(sys.argv[3]))
        if first == start:
            print(flush=True)
"""


def test_writers_that_are_stopped_and_killed_at_random_keep_the_limit(tmp_path):
    folder, limit, luck = tmp_path / "cache", limit_for(10), random.Random(0)
    command = [*write_script(tmp_path, WRITER), folder, IDENTITY, str(limit)]
    for turn in range(3):
        writers = [
            subprocess.Popen([*command, f"{3 * turn + n}000000"], stdout=subprocess.PIPE)
            for n in range(3)
        ]
        try:
            assert all(writer.stdout.readline() for writer in writers)
            for _ in range(15):  # A stopped writer has left what a killed one would.
                for writer in writers:
                    writer.send_signal(signal.SIGCONT)
                time.sleep(luck.random() / 200)
                for writer in writers:
                    writer.send_signal(signal.SIGSTOP)
                    os.waitpid(writer.pid, os.WUNTRACED)
                assert disk_usage(folder) <= limit
                for number, path in held(folder).items():
                    assert content(number).startswith(path.read_bytes())
        finally:
            for writer in writers:
                writer.kill()
                writer.communicate(timeout=DEADLINE)
    put(Cache(str(folder)), range(30), limit)
    assert len(held(folder)) == 10


def test_a_block_that_a_killed_writer_began_is_fetched_again(tmp_path):
    origin = Origin(tmp_path, limit_for(8))
    origin.read(0)
    os.truncate(held(tmp_path)[0], 10)
    origin.read(0)
    assert held(tmp_path)[0].read_bytes() == content(0)


def test_neighbours_are_fetched_together_and_urgent_blocks_first(tmp_path):
    origin = Origin(tmp_path, limit_for(500), most_requests=1)
    origin.gate.clear()
    origin.want(range(32))
    wait_until(lambda: origin.requests, "the first request")
    origin.want(range(50, 60), reader="one that goes")
    origin.downloads.drop_wishes_of("one that goes")
    for number in 101, 100, 102, 31:
        origin.want(range(number, number + 1), urgent=True)
    origin.gate.set()
    wait_until(lambda: len(held(tmp_path)) == 35, "the blocks")
    assert origin.requests == [range(16), range(100, 103), range(31, 32), range(16, 31)]


def test_a_read_does_not_wait_for_its_turn_and_many_readers_share_one_request(tmp_path):
    origin = Origin(tmp_path, limit_for(500), most_requests=1)
    origin.gate.clear()
    origin.want(range(40))
    wait_until(lambda: origin.requests, "the first request")
    with ThreadPoolExecutor(8) as threads:
        reads = [threads.submit(origin.read, number) for number in [39] * 6 + [3, 4]]
        wait_until(lambda: len(origin.requests) == 2, "the reader's own request")
        origin.gate.set()
        assert not any(read.exception(DEADLINE) for read in reads)
    wait_until(lambda: len(held(tmp_path)) == 40, "the blocks")
    assert origin.fetched() == [*range(40)]


@pytest.mark.parametrize("urgent", [False, True])
def test_asking_for_more_than_the_cache_holds_fetches_nothing_twice(tmp_path, urgent):
    origin = Origin(tmp_path, limit_for(20))
    origin.want(range(200), urgent)
    wait_until(lambda: len(held(tmp_path)) >= 9, "reading ahead")
    for number in range(200):
        origin.read(number)
    assert origin.fetched() == [*range(200)]


def test_reading_ahead_goes_on_after_its_blocks_were_abandoned(tmp_path):
    origin = Origin(tmp_path, limit_for(8))
    origin.want(range(900, 904))
    wait_until(lambda: len(held(tmp_path)) == 4, "reading ahead")
    origin.want(range(950, 951))
    for number in range(0, 60, 3):
        origin.read(number)
    wait_until(lambda: 950 in origin.fetched(), "reading ahead")


def test_a_failure_reaches_the_reader_and_is_not_remembered(tmp_path):
    origin = Origin(tmp_path, limit_for(50))
    origin.failure = StoreUnavailable("the server is down")
    origin.want(range(8))
    wait_until(lambda: len(origin.fetched()) == 8, "the requests")
    with pytest.raises(StoreUnavailable, match="is down"):
        origin.read(3)
    origin.failure = None
    origin.read(3)


def test_a_full_or_unwritable_disk_is_named(tmp_path):
    source = """
        import subprocess, sys
        from remote_stores import error_of
        from zmqloader._store.remote.blocks import Block
        from zmqloader._store.remote.cache import Cache

        for option in "size=64k", "ro":
            subprocess.run(["mount", "-t", "tmpfs", "-o", option, "tmpfs", sys.argv[1]], check=True)
            new = {Block("0" * 32, 0): memoryview(bytes(100_000))}
            print(error_of(Cache(sys.argv[1]).put, new, 10**7))
    """
    (folder := tmp_path / "disk").mkdir()
    command = [*unshare("--mount"), *write_script(tmp_path, source), folder]
    full, unwritable = run(command, env=environment()).stdout.splitlines()
    assert full.startswith(f"StoreUnavailable: the disk of the cache {folder} is full. Choose")
    assert unwritable.startswith(f"StoreUnavailable: cannot write to the cache {folder}: Read-only")


def test_arguments_come_before_variables_and_those_before_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder, limit = cache_in_effect(CacheSettings())
    assert folder.startswith(f"{tmp_path}/zmqloader/")
    assert 10**6 <= limit <= min(10**11, shutil.disk_usage(tmp_path).total / 2)
    monkeypatch.setenv("ZMQLOADER_CACHE_DIR", "/a")
    monkeypatch.setenv("ZMQLOADER_CACHE_LIMIT", "3GB")
    assert cache_in_effect(CacheSettings()) == ("/a/blocks-1", 3 * 10**9)
    assert cache_in_effect(CacheSettings("/b", 10**7)) == ("/b/blocks-1", 10**7)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("CACHE_LIMIT", "plenty", "must be a size such as 200GB"),
        ("CACHE_LIMIT", "200", "at least 1MB, and is 200 bytes"),
        ("STORE_TIMEOUT", "soon", "must be a number of seconds"),
        ("STORE_TIMEOUT", "nan", "must be a number of seconds"),
    ],
)
def test_bad_variables(monkeypatch, name, value, message):
    monkeypatch.setenv(f"ZMQLOADER_{name}", value)
    with pytest.raises(StoreUnavailable, match=message):
        cache_limit_of(CacheSettings()), patience()
