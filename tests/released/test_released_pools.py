"""The key files, announcements, reports and message codes of release 0.1.0 still hold."""

import http.client
import json
import re
import shutil
from contextlib import closing
from types import SimpleNamespace

import msgpack
import pytest
import zmq
from released_interface import key_paths
from released_pickles import output_of, unpickle
from released_scenarios import FIXTURES, KEY_FILE, SEEDED, STORE, recorded, run, seed_all
from support import DEADLINE, Pool, cli, environment, wait_until

from zmqloader._wire import messages
from zmqloader._wire.keys import load_key
from zmqloader._wire.signing import Session, unwrap_unsigned, wrap_unsigned
from zmqloader._wire.zmq_auth import secure_client

WIRE = recorded("wire.json")
REPORTS = recorded("reports.json")
ANNOUNCEMENT = next(FIXTURES.glob("*.pool"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("released")


@pytest.fixture(scope="module")
def keyed_pool(folder):
    options = "--key-file", KEY_FILE, "--store", STORE, "--metrics", "127.0.0.1:0"
    running = Pool(folder / "log", *options, "--announce", folder / "pools", workers=1)
    yield running
    running.stop()


def status_of(address, *options, **variables):
    return json.loads(
        cli("status", address, "--json", *options, env=environment(**variables)).stdout
    )


def test_a_pickled_loader_uses_its_pool(keyed_pool):
    loader = unpickle("loader-pools", address=keyed_pool.address)
    assert output_of("loader-pools", loader) == recorded("pickles.json")["loader-pools"]
    assert list(loader.stats().sources) == [keyed_pool.address]


@pytest.mark.parametrize("name", ["global-generators", "owned-generators", "store-own-generators"])
def test_a_pool_seeds_the_same_batches(keyed_pool, name):
    seed_all(0)
    loader = SEEDED[name](pools=keyed_pool.address, key_file=KEY_FILE)
    assert run(loader) == recorded("batches.json")["seeded"][name]


def test_status_keeps_its_json_keys(keyed_pool):
    with SEEDED["shard"](pools=keyed_pool.address, key_file=KEY_FILE) as loader:
        next(iterator := iter(loader))
        status = status_of(keyed_pool.address, "--key-file", KEY_FILE)
        del iterator
    assert sorted(set(REPORTS["status"]) - key_paths(status)) == []


def test_metrics_keep_their_names_and_types(keyed_pool):
    host = keyed_pool.wait_for_log(r"http://(\S+)/metrics")[1]
    with closing(http.client.HTTPConnection(host, timeout=DEADLINE)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    assert (
        dict(re.findall(r"^# TYPE (\S+) (\S+)", text, re.M)).items() >= REPORTS["metrics"].items()
    )


def test_the_environment_names_the_key_file(keyed_pool, tmp_path):
    assert status_of(keyed_pool.address, ZMQLOADER_KEY_FILE=str(KEY_FILE))["workers"] == 1
    (tmp_path / "zmqloader").mkdir()
    shutil.copy(KEY_FILE, tmp_path / "zmqloader/key")
    assert status_of(keyed_pool.address, XDG_CONFIG_HOME=str(tmp_path))["workers"] == 1


def announcement_of(pool):
    """Return the released file's name and bytes, with this pool's port in place of its own."""
    old, new = ANNOUNCEMENT.stem.rpartition("_")[2], pool.address.rpartition(":")[2]
    data = ANNOUNCEMENT.read_bytes().replace(old.encode(), new.encode())
    return ANNOUNCEMENT.name.replace(old, new), data


def test_a_released_announcement_leads_to_the_pool(keyed_pool, tmp_path):
    name, data = announcement_of(keyed_pool)
    (tmp_path / name).write_bytes(data)
    assert status_of(tmp_path, "--key-file", KEY_FILE)["address"] == keyed_pool.address


def test_a_pool_announces_itself_as_before(keyed_pool, folder):
    (path,) = wait_until(lambda: list(folder.glob("pools/*.pool")), "the pool is announced")
    assert (path.name, path.read_bytes()) == announcement_of(keyed_pool)


@pytest.mark.parametrize("mechanism", ["plain", "curve"])
def test_a_trainer_derives_the_same_credentials(mechanism):
    socket, released = SimpleNamespace(), WIRE["credentials"][mechanism]
    secure_client(socket, load_key(KEY_FILE).secret, mechanism == "curve")
    assert {name: getattr(socket, name).decode() for name in released} == released


@pytest.mark.parametrize("mechanism", ["plain", "curve"])
def test_a_pool_tells_a_trainer_of_another_version_why_it_refuses(start_pool, mechanism):
    """The trainer here is only the released credentials and bytes. Its version is 0."""
    pool = start_pool("--key-file", KEY_FILE, *["--encrypt"] * (mechanism == "curve"), workers=1)
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.sndtimeo, dealer.rcvtimeo = 0, 1000 * DEADLINE, 1000 * DEADLINE
        for name, value in WIRE["credentials"][mechanism].items():
            setattr(dealer, name, value.encode())
        dealer.connect(pool.address)
        dealer.send(bytes.fromhex(WIRE["unsigned"]["Hello"]))
        answer = dealer.recv()
    # The last byte is the pool's own version, which may rise.
    assert answer[:-1] == bytes.fromhex(WIRE["unsigned"]["Refused"])[:-1]


@pytest.mark.parametrize(("side", "peer"), [("connect", "bind"), ("bind", "connect")])
def test_signatures_are_the_same(side, peer):
    session = Session(load_key(KEY_FILE).secret, bytes(range(64)), side)
    assert [session.sign(messages.Bye()).hex() for _ in range(2)] == WIRE["signatures"][side]
    for envelope in WIRE["signatures"][peer]:
        assert type(session.verify(bytes.fromhex(envelope))) is messages.Bye


def test_message_codes_are_the_same():
    for name, code in WIRE["codes"].items():
        if kind := getattr(messages, name, None):
            assert msgpack.unpackb(messages.pack(kind._make([0] * len(kind._fields))))[0] == code
        else:
            assert code not in messages.KINDS_BY_CODE, "the code of a removed message is reused"


def test_the_unsigned_messages_keep_their_bytes():
    nonce = bytes(range(32))
    for message in (
        messages.Hello(version=0, nonce=nonce),
        messages.Challenge(nonce=nonce),
        messages.Refused(reason="version", version=1),
    ):
        released = bytes.fromhex(WIRE["unsigned"][type(message).__name__])
        assert wrap_unsigned(message) == released
        assert repr(unwrap_unsigned(released)) == repr(message)
