"""Training from a real S3 server: the batches, the bytes fetched, reading ahead and warnings."""

import json
import logging
import math
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import DEADLINE, PROGRAMS, wait_until
from torch.utils.data import ConcatDataset, DataLoader, Subset

from zmqloader import ShardSampler, StoreDataset, ZmqLoader, ZmqLoaderError, pack
from zmqloader._schedule import homes
from zmqloader._trainer.ahead import advice
from zmqloader._trainer.engine import engine

pytestmark = pytest.mark.timeout(300)

LENGTH, ROW = 12_288, 12_500
SIZE = LENGTH * ROW  # 154 MB
TENTH = SIZE // 10


def rows(numbers):
    noise = np.random.default_rng(0).integers(0, 256, ROW + LENGTH, np.uint8)
    return ({"row": noise[number : number + ROW], "number": number} for number in numbers)


@pytest.fixture(scope="module")
def store(tmp_path_factory, s3_server):
    """The path and the URL of a store of two parts."""
    path = tmp_path_factory.mktemp("training") / "store"
    pack(rows(range(8000)), path)
    pack(rows(range(8000, LENGTH)), path, append=True)
    s3_server.tool.upload(path, "bucket", "training/store")
    return str(path), "s3://bucket/training/store"


def start_pools(s3, folder, count, *options):
    """Each has a cache of its own."""
    caches = [{"ZMQLOADER_CACHE_DIR": str(folder / f"pool{n}")} for n in range(count)]
    return [s3.start_pool(*options, env=cache).address for cache in caches]


def train(s3, folder, store, **arguments):
    """Run two ranks for an epoch. Return how many batches each source made."""
    ranks = [
        s3.start(
            [sys.executable, PROGRAMS / "remote_rank.py", folder, json.dumps(settings)],
            env={"GLOO_SOCKET_IFNAME": "lo"},
        )
        for settings in ([rank, *store, TENTH, arguments] for rank in range(2))
    ]
    wait_until(lambda: any(rank.poll() is not None for rank in ranks), "a rank ends", 4 * DEADLINE)
    assert [rank.wait(DEADLINE) for rank in ranks] == [0, 0]
    results = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert sorted(results[0][0] + results[1][0]) == list(range(LENGTH))
    return Counter(results[0][1]) + Counter(results[1][1])


def test_two_ranks_and_a_pool_train_through_a_bad_network(s3, store, tmp_path):
    pools = start_pools(s3, tmp_path, 1)
    s3.proxy.set(latency=0.005, slow_down=0.02, too_many=0.01, cut=0.02, short=0.01)
    assert len(train(s3, tmp_path, store, num_workers=1, pools=pools)) == 2
    assert set(s3.faults()) == {"slow_down", "too_many", "cut", "short"}
    for cache in tmp_path / "pool0", Path(s3.environment()["XDG_CACHE_HOME"]):
        assert 0 < bytes_in(cache) <= TENTH


def read_from_pools(pools):
    engine.FIRST_ANSWER_SECONDS = DEADLINE
    homes._HELD_BACK_TICKS = math.inf  # On a slow machine, the idle pool would be asked to help.
    dataset = StoreDataset("store", pools=pools, cache_limit=2 * TENTH)
    sampler = ShardSampler(dataset, block_size=256, open_blocks=3)
    loader = ZmqLoader(dataset, 64, sampler=sampler, pools=pools)
    assert sorted(n for batch in loader for n in batch["number"].tolist()) == list(range(LENGTH))
    return [source.batches for source in loader.stats().sources.values()]


def test_two_pools_with_their_own_caches_fetch_each_byte_about_once(s3, store, tmp_path):
    pools = start_pools(s3, tmp_path, 2, "--store", store[1])
    assert len(train(s3, tmp_path, store, pools=pools)) == 2
    # Blocks of 1.2 MB cost up to a fifth more, because the cache fetches 256 KB at a time.
    assert s3.fetched() < 1.35 * SIZE
    # For one rank, the pools take turns. This one does not even have the URL.
    s3.proxy.clear()
    assert len(s3.call(read_from_pools, pools)) == 2
    assert s3.fetched() < 1.35 * SIZE


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def read_ahead_under_each_order(url, folder):
    def blocks(dataset, **options):
        return {"sampler": ShardSampler(dataset, block_size=128, open_blocks=2, **options)}

    def mixture(whole):
        dataset = ConcatDataset([Subset(whole, range(2000)), Subset(whole, range(9000, 11_000))])
        return ZmqLoader(dataset, 32, num_workers=1, **blocks(dataset, weights=(3, 1)))

    def part(whole):
        return Subset(whole, range(2000))

    loaders = [
        lambda whole: ZmqLoader(part(whole), 32, **blocks(part(whole))),
        lambda whole: DataLoader(part(whole), 32, num_workers=1, **blocks(part(whole))),
        lambda whole: ZmqLoader(part(whole), 32, num_workers=1),
        lambda whole: DataLoader(part(whole), 32, num_workers=1),
        mixture,
    ]
    for number, make in enumerate(loaders):
        cache = folder / str(number)
        batches = iter(make(StoreDataset(url, cache_dir=cache, cache_limit="1GB")))
        for _ in range(8):
            next(batches)
        # These batches and those in the window take 4 MB.
        wait_until(lambda: bytes_in(cache) > 20e6, f"loader {number} has read ahead", 20)  # noqa: B023
    # A full shuffle reads a block for each sample, which makes 50 MB here.
    whole = StoreDataset(url, cache_dir=folder / "full", cache_limit="1GB")
    for index in np.random.default_rng(0).permutation(LENGTH)[:200]:
        whole[index]
    wait_until(lambda: bytes_in(folder / "full") > 100e6, "the cache is being filled", 20)
    # Neither a look at the sampler nor one at a few samples fetches much.
    whole = StoreDataset(url, cache_dir=folder / "looks", cache_limit="1GB")
    assert len(list(ShardSampler(whole, block_size=128))) == LENGTH
    for index in range(0, LENGTH, 1000):
        whole[index]
    assert bytes_in(folder / "looks") < 7e6


def test_reads_run_ahead_of_the_loop(s3, store, tmp_path):
    s3.call(read_ahead_under_each_order, store[1], tmp_path)


def warnings_of_bad_orders(url):
    whole = StoreDataset(url, cache_limit=TENTH)
    mixed_up = Subset(whole, np.random.default_rng(0).permutation(LENGTH))

    def sampler(dataset=whole, **options):
        return {"sampler": ShardSampler(dataset, **options)}

    found = []
    for loader in (
        ZmqLoader(whole, 2, shuffle=True, num_workers=2),
        DataLoader(whole, 2, num_workers=1, **sampler()),
        ZmqLoader(whole, 2, **sampler(block_size=8)),
        ZmqLoader(whole, 2, **sampler(block_size=128)),
        ZmqLoader(mixed_up, 2, **sampler(mixed_up, block_size=128, open_blocks=2)),
        ZmqLoader(whole, 2, **sampler(rank=1, world_size=2)),
        ZmqLoader(Subset(whole, range(1000)), 2, shuffle=True),
        ZmqLoader(whole, 2),
    ):
        advice._warned.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            for _ in range(2):
                next(iter(loader))
        found.append([str(one.message) for one in caught if one.category is UserWarning])
    return found


def test_an_order_that_does_not_suit_the_cache_gets_one_warning(s3, store):
    *warned, other_rank, small_subset, in_order = s3.call(warnings_of_bad_orders, store[1])
    assert other_rank == small_subset == in_order == []
    causes = "a full shuffle", "a full shuffle", "too small", "open blocks take", "Sort the indices"
    for (text,), cause in zip(warned, causes, strict=True):
        assert cause in text
        assert "ShardSampler(dataset, block_size=128, open_blocks=8) with cache_limit=" in text


def wait_for_the_second_part(url):
    logged = []
    logging.getLogger("zmqloader").addFilter(lambda record: logged.append(record.getMessage()))
    options = {"num_workers": 1, "hang_timeout": 0.5, "timeout": 1, "on_error": "replace"}
    batches = iter(ZmqLoader(StoreDataset(url), sampler=[0, LENGTH - 1], **options))
    timeouts, deadline = [], time.monotonic() + DEADLINE
    while not any("hung" in text for text in logged):
        assert time.monotonic() < deadline
        try:
            assert next(batches)["number"] == 0
        except ZmqLoaderError as error:
            timeouts.append(str(error))
    return timeouts, logged


def test_a_wait_for_a_slow_server_is_named_as_one(s3, store):
    second = min(Path(store[0], "parts").iterdir(), key=lambda path: path.stat().st_size)
    s3.proxy.set(stall=1, match=second.name, in_a_row=None)
    timeouts, logged = s3.call(wait_for_the_second_part, store[1])
    cause = f"waiting for the server of {store[1]}"
    assert any(cause in text and "fork" not in text.partition(":\n")[0] for text in timeouts)
    assert any("hung for 0.5 s" in text and cause in text for text in logged)
