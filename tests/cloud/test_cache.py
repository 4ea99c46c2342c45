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
    """Up to 63 blocks, each has a segment of its own."""
    return blocks.FOLDER_COST + count * (BLOCK_SIZE + 8704)


def put(cache, numbers, limit, unread=False):
    for number in numbers:
        block = Block(IDENTITY, number)
        cache.put({block: memoryview(content(number))}, limit, [block] if unread else [])
        if not unread:
            set_time(cache, number, time.time_ns())  # The files' own clock has coarse ticks.


def set_time(cache, number, stamp):
    os.utime(Block(IDENTITY, number).link(cache.folder), ns=(stamp, stamp), follow_symlinks=False)


def held(folder):
    """Return the place of each block that can be read, and check its bytes."""
    found = {}
    for link in folder.glob("links/*"):
        number, place = int(link.name.split("-")[1]), blocks.place_of(str(folder), str(link))
        if place and os.path.exists(place[0]) and (data := blocks.read_at(place, 0, BLOCK_SIZE)):
            assert data == content(number)
            found[number] = place
    return found


def disk_usage(folder):
    return sum(path.lstat().st_blocks * 512 for path in [folder, *folder.rglob("*")])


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
        folder = self.found.cache_folder
        link = Block(IDENTITY, number).link(folder)
        if data := blocks.read_at(blocks.place_of(folder, link), 8, 4):
            blocks.mark_read(link)
        data = data or self.downloads.read(self.found, number, 8, 4, number, "reader")
        assert data == content(number)[:4]

    def fetched(self):
        return sorted(number for numbers in self.requests for number in numbers)


def test_the_block_that_was_read_longest_ago_goes_first_and_unread_ones_go_last(tmp_path):
    cache, limit = Cache(str(tmp_path)), limit_for(12)
    put(cache, range(4), limit, unread=True)
    put(cache, range(4, 12), limit)
    set_time(cache, 9, 1)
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


def test_a_larger_cache_has_few_files_and_frees_them_although_they_are_open(tmp_path):
    cache, limit = Cache(str(tmp_path)), limit_for(128)
    put(cache, range(16), limit, unread=True)
    put(cache, range(16, 100), limit)
    cache.mark_unread(Block(IDENTITY, 17))  # One block does not keep its whole segment.
    with open(held(tmp_path)[17][0], "rb") as evicted:
        put(cache, range(100, 300), limit)
        assert evicted.read() == b""
    assert held(tmp_path).keys() >= {*range(16), *range(200, 300)}
    assert len(list(tmp_path.glob("links/*"))) == len(held(tmp_path))
    assert len(blocks.list_segments(str(tmp_path))) <= 33 and disk_usage(tmp_path) <= limit


@pytest.mark.parametrize("lost", ["", "links", "segments", "segments/*.list", "segments/*[0-9]"])
def test_files_may_be_deleted_at_any_time(tmp_path, lost):
    folder = tmp_path / "cache"
    cache, limit = Cache(str(folder)), limit_for(8)
    put(cache, range(8), limit)
    for path in list(tmp_path.glob(f"cache/{lost}".rstrip("/"))):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    put(cache, range(8, 16), limit)
    assert held(folder).keys() == {*range(8, 16)}


def test_reading_goes_on_while_the_cache_is_being_deleted(tmp_path):
    origin = Origin(tmp_path / "cache", limit_for(100))
    with ThreadPoolExecutor(1) as thread:
        for first in range(0, 200, 10):
            origin.want(range(first, first + 10))
            reading = thread.submit(list, map(origin.read, range(first, first + 10)))
            time.sleep(first / 50_000)
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            reading.result(DEADLINE)
    assert {*origin.fetched()} == {*range(200)}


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
                assert len(held(folder)) == len(list(folder.glob("links/*")))
        finally:
            for writer in writers:
                writer.kill()
                writer.communicate(timeout=DEADLINE)
    put(Cache(str(folder)), range(30), limit)
    assert len(held(folder)) == 10


def test_a_block_that_a_power_cut_has_left_short_is_fetched_again(tmp_path):
    origin = Origin(tmp_path, limit_for(8))
    origin.read(0)
    os.truncate(held(tmp_path)[0][0], 10)
    origin.read(0)
    assert held(tmp_path).keys() == {0} and origin.fetched() == [0, 0]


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
