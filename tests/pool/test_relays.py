"""What a relay between a trainer and a pool can read, and what a writer of the folder can do."""

import os
import threading
from contextlib import closing

import pytest
from faults import Cable
from support import DEADLINE, Pool, cli_error, wait_until

from zmqloader import PoolError, ZmqLoader
from zmqloader._client import connection, discovery
from zmqloader._wire import addresses
from zmqloader._wire.announcements import Announcement, read_announcements

SECRET = "confidential"


@pytest.fixture(scope="module")
def encrypted_pool(tmp_path_factory):
    running = Pool(tmp_path_factory.mktemp("encrypted") / "log", "--encrypt", workers=1)
    yield running
    running.stop()


@pytest.fixture
def tap(lay_cable):
    """A function that puts a relay in front of a pool. The relay records all that passes."""

    def lay(pool):
        cable = lay_cable(pool)
        cable.tap = bytearray()
        return cable

    return lay


def load(pools):
    return list(ZmqLoader([SECRET], None, pools=pools, timeout=DEADLINE))


def has_read(cable):
    assert cable.tap, "the trainer has not connected to the relay"
    return SECRET.encode() in cable.tap


def test_a_relay_in_the_folder_reads_nothing(pool, tap, tmp_path):
    cable = tap(pool)
    (tmp_path / "relay.pool").write_text(cable.address)
    with pytest.raises(PoolError, match=f"{cable.address} says that its address is {pool.address}"):
        load(tmp_path)
    assert "says that its address is" in cli_error("status", tmp_path)
    assert not has_read(cable)


def test_the_run_goes_on_with_the_real_pool(pool, tap, patient, tmp_path, caplog):
    cable = tap(pool)
    (tmp_path / "real.pool").write_text(pool.address)
    (tmp_path / "relay.pool").write_text(cable.address)
    assert load(tmp_path) == [SECRET]
    assert f"{cable.address} says that its address is" in caplog.text
    assert not has_read(cable)


def test_a_relay_on_the_pools_port_of_another_host_reads_nothing(pool, tap, tmp_path, monkeypatch):
    cable = tap(pool)
    monkeypatch.setattr(addresses, "resolve", lambda _name: [cable.address])
    (tmp_path / "relay.pool").write_text(pool.address.replace("127.0.0.1", "other.test"))
    with pytest.raises(PoolError, match="says that its address is"):
        load(tmp_path)
    assert not has_read(cable)


def test_a_relay_cannot_change_the_address_that_the_pool_gives(pool, tmp_path):
    class Forger(Cable):
        def _carry(self, source, sink):
            super()._carry(Rewriting(source), sink)

    class Rewriting:
        def __init__(self, source):
            self._source = source

        def recv(self, size):
            return self._source.recv(size).replace(pool.address.encode(), cable.address.encode())

    with closing(Forger(pool.address)) as cable:
        assert len(cable.address) == len(pool.address)
        cable.tap = bytearray()
        (tmp_path / "relay.pool").write_text(cable.address)
        with pytest.raises(PoolError, match="failed to prove that it holds the key"):
            load(tmp_path)
    assert not has_read(cable)


def test_a_cluster_engines_list_is_checked_too(pool, tap):
    class Group(discovery.PoolGroup):
        _key, _remedy = discovery.load_key(None), ""

        def addresses(self):
            return [cable.address]

    cable = tap(pool)
    with pytest.raises(PoolError, match="says that its address is"):
        load(Group())
    assert not has_read(cable)


@pytest.mark.parametrize("folder_first", [False, True])
def test_an_address_that_the_user_gives_may_be_a_tunnel(pool, tap, tmp_path, folder_first):
    """So a relay there reads the data. A file in the folder cannot spoil such an address."""
    cable = tap(pool)
    (tmp_path / "relay.pool").write_text(cable.address)
    assert load([tmp_path, cable.address][:: 1 if folder_first else -1]) == [SECRET]
    assert has_read(cable)


def test_an_advertised_name_may_lead_through_a_port_mapping(start_pool, tap, tmp_path, monkeypatch):
    options = "--announce", tmp_path / "pools", "--advertise", "gateway.test"
    cable = tap(start_pool(*options, workers=1))
    monkeypatch.setattr(addresses, "resolve", lambda _name: [cable.address])
    assert load(tmp_path / "pools") == [SECRET]
    assert has_read(cable)


def test_any_name_for_the_pools_own_address_will_do(pool, tmp_path):
    (tmp_path / "by hand.pool").write_text(pool.address.replace("127.0.0.1", "localhost"))
    assert load(tmp_path) == [SECRET]


def test_an_old_name_for_the_same_host_does_not_hide_a_pool(
    pool, tap, patient, tmp_path, monkeypatch, caplog
):
    """A killed pool leaves its file, and a pool of another name can get its IP address."""
    monkeypatch.setattr(discovery, "_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(discovery, "_SECONDS_PER_SPEC", 0)
    monkeypatch.setattr(connection, "_REFUSED_TICKS", 1)
    mapped = tap(pool)
    monkeypatch.setattr(addresses, "resolve", lambda _name: [mapped.address])
    (tmp_path / "old.pool").write_text("zz-old.test:1")
    pools = [tmp_path, pool.address]
    with ZmqLoader([SECRET] * 50, None, pools=pools, timeout=DEADLINE) as loader:
        batches = iter(loader)
        wait_until(lambda: "says that its address is" in caplog.text, "the old name is refused")
        joined = pool.log().count("joined")
        (tmp_path / "new.pool").write_text(pool.address)
        wait_until(lambda: pool.log().count("joined") > joined, "the new name is accepted")
        assert list(batches) == [SECRET] * 50


def test_an_encrypted_pool_may_be_announced_behind_a_relay(encrypted_pool, tap, tmp_path):
    cable = tap(encrypted_pool)
    (tmp_path / "relay.pool").write_text(cable.address)
    assert load(tmp_path) == [SECRET]
    assert not has_read(cable)


@pytest.mark.parametrize("demanded", [False, True])
def test_a_relay_that_switches_to_a_plain_pool(encrypted_pool, pool, tap, demanded, caplog):
    """It reads the data unless the loader demands encryption."""
    cable = tap(encrypted_pool)
    arguments = {"pools": cable.address, "encrypt": demanded, "timeout": DEADLINE}
    with ZmqLoader([SECRET] * 100, None, prefetch_factor=1, **arguments) as loader:
        batches = iter(loader)
        assert next(batches) == SECRET
        assert not has_read(cable)
        cable._target = addresses.host_and_port(pool.address)
        cable.cut()
        if demanded:
            wait_until(lambda: "does not encrypt" in caplog.text, "the plain pool is refused")
        else:
            assert list(batches) == [SECRET] * 99
    assert has_read(cable) != demanded


def test_a_pool_does_not_write_through_a_link_in_the_folder(tmp_path):
    (key := tmp_path / "key").write_text("k" * 32)
    (folder := tmp_path / "pools").mkdir()
    for name in "node_1.draft", "node_1.pool":
        (folder / name).symlink_to(key)
    announcement = Announcement(folder, "tcp://node:1")
    assert read_announcements(folder) == ["tcp://node:1"]
    announcement.withdraw()
    assert key.read_text() == "k" * 32


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_or_a_huge_file_in_the_folder_is_skipped(tmp_path):
    os.mkfifo(tmp_path / "a pipe.pool")
    with open(tmp_path / "huge.pool", "w") as huge:
        huge.write("node:2" + " " * 2000)
    (tmp_path / "real.pool").write_text("node:1")
    found = []
    reader = threading.Thread(
        target=lambda: found.extend(read_announcements(tmp_path)), daemon=True
    )
    reader.start()
    reader.join(DEADLINE)
    assert found == ["tcp://node:1"]
