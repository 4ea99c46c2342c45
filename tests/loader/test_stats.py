"""Each delay is a sleep many times longer than all else, so noise cannot turn a verdict."""

import os
import re
import time
import urllib.request

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from samples import Computed, filled, first_time, noisy
from support import DEADLINE, cli_error, wait_until

from zmqloader import ZmqLoader
from zmqloader._trainer.engine import engine
from zmqloader._trainer.stats.advice import Measurements, advise


def stats_of(loader, step=0.0, warm_up=3):
    with loader:
        for number, _ in enumerate(loader):
            if number == warm_up:
                loader.stats(reset=True)
            time.sleep(step)
        return loader.stats()


def test_a_slow_dataset(anywhere):
    stats = stats_of(ZmqLoader(noisy(56, 10, seconds=0.05), 4, **anywhere), step=0.005)
    assert (stats.bottleneck, stats.batches, stats.samples) == ("dataset", 10, 40)
    assert stats.stages["dataset"] >= 0.2
    assert stats.waiting > 0.5
    assert re.search(r"About \d+ more workers", str(stats).splitlines()[-1])


def test_a_slow_link(start_pool, lay_cable):
    cable = lay_cable(start_pool())
    cable.bytes_per_second = 2e6
    stats = stats_of(ZmqLoader(noisy(28, 100_000, seconds=0.005), 2, pools=cable.address))
    assert stats.bottleneck == "transfer"
    assert stats.sources[cable.address].stages["transfer"] > 0.05
    assert "faster link" in str(stats).splitlines()[-1]


def test_a_slow_model(workers):
    stats = stats_of(ZmqLoader(noisy(20, 100_000, seconds=0.005), 2, **workers), step=0.3)
    assert stats.bottleneck == "model"
    assert stats.samples_per_second <= 2 / 0.3
    assert "more workers will not help" in str(stats).splitlines()[-1]


def test_a_slow_collate_fn():
    loader = ZmqLoader(range(10), 1, num_workers=2, collate_fn=lambda _: time.sleep(0.2))
    assert stats_of(loader).bottleneck == "collate"


def test_a_slow_device_copy(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda self, _: time.sleep(0.1) or self)
    assert stats_of(ZmqLoader(range(10), 1, num_workers=1, device="cpu")).bottleneck == "device"


def test_a_slow_sampler():
    indices = (time.sleep(0.1) or index for index in range(14))
    assert stats_of(ZmqLoader(range(14), sampler=indices, num_workers=1)).bottleneck == "sampler"


def test_slow_starts():
    loader = ZmqLoader(range(3), 1, num_workers=1, worker_init_fn=lambda _: time.sleep(0.5))
    assert "longer epochs" in stats_of(loader, step=0.2, warm_up=None).advice
    stats = stats_of(loader, step=0.2, warm_up=None)
    assert stats.bottleneck == "start"
    assert "persistent_workers=True" in stats.advice


def test_the_advice_counts_the_workers_that_are_missing():
    stages = {
        "sampler": 0,
        "queue": 0.4,
        "dataset": 0.3,
        "collate": 0.1,
        "transfer": 0,
        "device": 0,
    }
    seen = Measurements(0.5, 0, 0.1, 0.1, stages, 2, 6, False, False, 1000, 0.05)

    def advice(**changes):
        return advise(seen._replace(**changes))[1]

    assert advice().endswith("About 3 more workers for this loader would end the waiting.")
    assert advice(workers=0.5) == advice()  # it has had more of a pool than its share
    assert advice(spare_cpus=2).endswith("use pools.")
    assert "A further pool" in advice(spare_cpus=2, is_remote=True)
    assert "1 more worker for this loader would shorten" in advice(epoch_batches=3)
    assert advice(workers=4, slowest=8).endswith("in_order=False, or prefetch_factor=20.")
    assert "as an epoch starts" in advice(starting=0.4)
    assert advice(starting=0.4).endswith(advice().partition(". ")[2])


def test_sources_retries_and_the_slowest_samples(start_pool, patient, tmp_path):
    def read(index):
        if index == 9 and first_time(tmp_path / "died"):
            os._exit(1)
        time.sleep({5: 0.8, 22: 0.4}.get(index, 0.01))
        return index

    pool = start_pool()
    loader = ZmqLoader(Computed(40, read), 2, num_workers=1, pools=pool.address)
    assert str(loader.stats()) == "No batch has been taken yet."
    stats = stats_of(loader, warm_up=None)
    assert {name: source.workers for name, source in stats.sources.items()} == {
        "local": 1, pool.address: 2,
    }  # fmt: skip
    assert sum(source.batches for source in stats.sources.values()) == 20
    assert stats.retries >= 1
    assert [index for index, _ in stats.slowest[:2]] == [5, 22]
    assert pool.address in str(stats)


def test_time_between_epochs_is_not_counted():
    loader = ZmqLoader(range(3))
    started = time.perf_counter()
    list(loader)
    time.sleep(0.2)
    list(loader)
    assert loader.stats().seconds <= time.perf_counter() - started - 0.2


def test_an_unusual_wait_is_logged_before_a_minute_has_passed(monkeypatch, caplog):
    monkeypatch.setattr(engine, "LONG_WAIT_SECONDS", 0.5)
    list(ZmqLoader(Computed(3, lambda i: time.sleep(4 * (i == 2)) or i), 1, num_workers=1))
    assert re.search(r"has waited \d s for batch 2 .* loading the sample at index 2", caplog.text)


def test_prometheus_metrics(start_pool):
    pool = start_pool("--metrics", "0")
    url = pool.wait_for_log(r"Metrics are at (http://127.0.0.1:(\d+)/metrics)")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        with direct.open(url[1], timeout=DEADLINE) as answer:
            families = text_string_to_metric_families(answer.read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples}

    assert (scrape()["zmqloader_workers"], scrape()["zmqloader_batches_total"]) == (2, 0)
    with ZmqLoader(filled(12, 1000), 4, pools=pool.address) as loader:
        list(loader)
        with pytest.raises(ZeroDivisionError):
            list(ZmqLoader(Computed(1, lambda _: 1 / 0), pools=pool.address))
        wait_until(lambda: scrape()["zmqloader_failed_batches_total"], "the failure is counted")
        metrics = scrape()
    assert (metrics["zmqloader_batches_total"], metrics["zmqloader_samples_total"]) == (3, 12)
    assert metrics["zmqloader_bytes_total"] > 48_000
    assert metrics["zmqloader_trainers"] >= 1
    taken = cli_error("serve", "--bind=127.0.0.1:0", "--workers=1", "--metrics", url[2])
    assert "cannot serve metrics" in taken


@pytest.mark.parametrize("length", [0, 1, 3])
def test_stats_can_be_asked_for_at_any_moment(anywhere, length):
    loader = ZmqLoader(range(length), **anywhere)
    for reset in False, True:
        assert str(loader.stats(reset=reset))
        batches = iter(loader)
        assert str(loader.stats(reset=reset))
        for count, _ in enumerate(batches, 1):
            stats = loader.stats(reset=reset)
            assert (stats.batches, bool(str(stats))) == (1 if reset else count, True)
