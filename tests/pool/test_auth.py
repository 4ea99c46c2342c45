"""Keys, signatures and encryption, and what a peer without the key can do."""

import os
import pickle
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import zmq
from samples import Computed
from support import DEADLINE, cli, cli_error

from zmqloader import PoolError, ZmqLoader, ZmqLoaderError
from zmqloader._pool.server import PoolSetup, Server
from zmqloader._ship.pickled_job import PickledJob
from zmqloader._wire import messages, sockets
from zmqloader._wire.keys import load_key
from zmqloader._wire.messages import ProtocolError
from zmqloader._wire.signing import Session, unwrap_unsigned, wrap_unsigned
from zmqloader._wire.zmq_auth import ZmqAuthenticator, secure_client

NONCE = bytes(32)


@pytest.fixture
def open_socket():
    with zmq.Context() as context:

        def make(kind):
            socket = context.socket(kind)
            socket.linger, socket.rcvtimeo = 0, 1000 * DEADLINE
            opened.append(socket)
            return socket

        opened = []
        yield make
        for socket in opened:
            socket.close()


def greet(open_socket, address, secret):
    socket = open_socket(zmq.DEALER)
    secure_client(socket, load_key(None).secret, encrypt=False)  # as if it had been overheard
    socket.connect(address)
    socket.send(wrap_unsigned(messages.Hello(messages.PROTOCOL_VERSION, NONCE)))
    return socket, Session(secret, NONCE + unwrap_unsigned(socket.recv()).nonce, "connect")


def next_refusal(socket):
    for _ in range(DEADLINE):  # pings may come first
        if (envelope := socket.recv())[0] == 0:
            return unwrap_unsigned(envelope).reason


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,), "a state that cannot be set, so unpickling then fails"


def test_keygen_writes_a_private_key_and_never_replaces_one(tmp_path):
    paths = tmp_path / "new/a", tmp_path / "new/b"
    for path in paths:
        cli("keygen", path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    key = paths[0].read_text()
    assert len(bytes.fromhex(key)) == 32
    assert key != paths[1].read_text()
    assert "already exists" in cli_error("keygen", paths[0])
    assert paths[0].read_text() == key
    assert sorted(os.listdir(tmp_path / "new")) == ["a", "b"]


def test_ranks_that_start_together_agree_on_the_default_key(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as threads:
        (key,) = set(threads.map(load_key, [None] * 8, timeout=DEADLINE))
    path = tmp_path / "zmqloader/key"
    assert key.secret == path.read_bytes().strip()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_argument_wins_over_the_environment(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text(name * 32 + "\r\n")
    monkeypatch.setenv("ZMQLOADER_KEY_FILE", str(tmp_path / "a"))
    assert (load_key(None).secret, load_key(tmp_path / "b").secret) == (b"a" * 32, b"b" * 32)


def test_there_is_no_keyless_mode(tmp_path):
    (tmp_path / "empty").touch()
    with pytest.raises(ZmqLoaderError, match="shorter than 32"):
        load_key(tmp_path / "empty")
    with pytest.raises(ZmqLoaderError, match="missing does not exist"):
        load_key(tmp_path / "missing")


def test_a_wrong_key_is_refused_and_the_pool_serves_on(pool, tmp_path):
    cli("keygen", tmp_path / "other")
    for num_workers in 0, 1:
        loader = ZmqLoader(
            [0], num_workers=num_workers, pools=pool.address, key_file=tmp_path / "other"
        )
        with pytest.raises(PoolError, match=f"{pool.address} refused the key in {tmp_path}/other"):
            list(loader)
    assert list(ZmqLoader([7], None, pools=pool.address)) == [7]


def test_a_signature_is_good_once_in_one_place():
    trainer, pool = Session(b"key", b"nonces", "connect"), Session(b"key", b"nonces", "bind")
    first, second = trainer.sign(messages.Ask("a")), trainer.sign(messages.Ask("b"))
    for receiver, envelope in (
        (pool, second),  # out of order
        (pool, first[:-1] + b"b"),
        (trainer, first),  # reflected
        (Session(b"key", b"others", "bind"), first),
        (Session(b"wrong", b"nonces", "bind"), first),
    ):
        with pytest.raises(ProtocolError):
            receiver.verify(envelope)
    assert pool.verify(first) == messages.Ask("a")
    with pytest.raises(ProtocolError):
        pool.verify(first)


def test_a_replayed_message_ends_the_session(pool, open_socket):
    socket, session = greet(open_socket, pool.address, load_key(None).secret)
    join, cancel = session.sign(messages.Join("test")), session.sign(messages.Cancel(False))
    socket.send(join)
    assert isinstance(session.verify(socket.recv()), messages.Welcome)
    socket.send(cancel)
    socket.send(cancel)
    assert next_refusal(socket) == "session"

    other, _ = greet(open_socket, pool.address, b"")
    other.send(join)
    assert next_refusal(other) == "key"


@pytest.mark.parametrize("has_key", [False, True])
def test_a_pool_unpickles_only_for_a_holder_of_the_key(pool, open_socket, tmp_path, has_key):
    socket, session = greet(open_socket, pool.address, load_key(None).secret if has_key else b"no")
    job = PickledJob(Tripwire(tmp_path / "unpickled"), for_pools=True)
    script = [
        messages.Join("test"),
        messages.Open(1, job.outline.pack(), job.setup_for_epoch(), 0, 1, b"", ""),
        messages.Task(0, 0, 0, 0, 0, 0, pickle.dumps([0]), 60.0),
    ]
    for message in script:
        socket.send(session.sign(message))
    if has_key:
        for _ in range(DEADLINE):
            if isinstance(reply := session.verify(socket.recv()), messages.Failed):
                break
            if isinstance(reply, messages.Need):
                socket.send(session.sign(messages.JobPart(*reply[:2], job.read(*reply))))
        assert isinstance(reply, messages.Failed)
    else:
        for message in script:
            socket.send(wrap_unsigned(message))
        assert [next_refusal(socket) for _ in script * 2] == ["key"] + ["session"] * 5
    assert list(ZmqLoader([7], None, pools=pool.address)) == [7]
    assert (tmp_path / "unpickled").exists() == has_key


def test_a_trainer_sends_nothing_to_a_pool_that_lacks_the_key(open_socket):
    impostor = open_socket(zmq.ROUTER)
    authenticator = ZmqAuthenticator(impostor, load_key(None).secret, encrypt=False)
    port = impostor.bind_to_random_port("tcp://127.0.0.1")

    def pretend():
        with authenticator.requests:
            authenticator.requests.rcvtimeo = 1000 * DEADLINE
            authenticator.answer()
        peer, hello = impostor.recv_multipart()
        impostor.send_multipart([peer, wrap_unsigned(messages.Challenge(NONCE))])
        impostor.recv_multipart()
        session = Session(b"a guess", unwrap_unsigned(hello).nonce + NONCE, "bind")
        impostor.send_multipart([peer, session.sign(messages.Welcome(1, messages.PYTHON_VERSION))])

    thread = threading.Thread(target=pretend)
    thread.start()
    with pytest.raises(PoolError, match="failed to prove that it holds the key"):
        list(ZmqLoader(range(3), pools=f"tcp://127.0.0.1:{port}"))
    thread.join(DEADLINE)
    assert not impostor.poll(100)


def is_cut_off(socket, send):
    with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        send()
        disconnected = monitor.poll(1000 * DEADLINE)
        socket.disable_monitor()
    return disconnected


@pytest.mark.parametrize("password", [None, b"a guess" * 5])
def test_a_peer_without_the_password_is_cut_off_before_it_can_send_a_frame(
    pool, open_socket, password
):
    socket = open_socket(zmq.DEALER)
    if password:
        secure_client(socket, password, encrypt=False)
    assert is_cut_off(socket, lambda: socket.connect(pool.address))
    assert list(ZmqLoader([7], None, pools=pool.address)) == [7]


def test_an_oversized_frame_ends_only_its_own_connection(pool, open_socket):
    bystander = iter(ZmqLoader(range(50), None, pools=pool.address))
    socket, _ = greet(open_socket, pool.address, b"")
    assert is_cut_off(socket, lambda: socket.send(bytes(sockets.LARGEST_REQUEST + 1)))
    assert list(bystander) == list(range(50))


@pytest.mark.parametrize("encrypt", [False, True])
def test_encryption_hides_the_dataset_and_the_batches(start_pool, lay_cable, encrypt):
    cable = lay_cable(start_pool(*["--encrypt"] * encrypt, workers=1))
    cable.tap = bytearray()
    dataset = Computed(3, lambda _: np.frombuffer(b"confidential".upper() * 300_000, np.uint8))
    for demanded in {False, encrypt}:
        loader = ZmqLoader(dataset, pools=cable.address, encrypt=demanded)
        assert [bytes(batch[0, :12]) for batch in loader] == [b"CONFIDENTIAL"] * 3
    assert (b"confidential" in cable.tap, b"CONFIDENTIAL" in cable.tap) == (not encrypt,) * 2


def test_a_trainer_that_demands_encryption_tells_a_plain_pool_nothing(pool, lay_cable):
    cable = lay_cable(pool)
    cable.tap = bytearray()
    with pytest.raises(PoolError, match=r"does not encrypt\. Start it with --encrypt"):
        list(ZmqLoader(["confidential"], num_workers=1, pools=cable.address, encrypt=True))
    assert b"confidential" not in cable.tap


def test_an_encrypted_pool_admits_neither_plain_text_nor_another_key(
    start_pool, open_socket, tmp_path
):
    pool, secret = start_pool("--encrypt", workers=1), load_key(None).secret
    plain, unknown = open_socket(zmq.DEALER), open_socket(zmq.DEALER)
    secure_client(plain, secret, encrypt=False)
    secure_client(unknown, secret, encrypt=True)
    unknown.curve_publickey, unknown.curve_secretkey = zmq.curve_keypair()
    for socket in plain, unknown:
        assert is_cut_off(socket, partial(socket.connect, pool.address))
    cli("keygen", tmp_path / "other")
    for encrypt in False, True:
        with pytest.raises(PoolError, match="refused the key"):
            list(ZmqLoader([0], pools=pool.address, key_file=tmp_path / "other", encrypt=encrypt))
    assert list(ZmqLoader([7], None, pools=pool.address)) == [7]
    assert pool.status()["encrypted"]


def test_encryption_that_is_not_to_be_had_is_an_error(monkeypatch, pool):
    monkeypatch.setattr(zmq, "has", lambda feature: feature != "curve")
    with pytest.raises(PoolError, match="cannot encrypt"):
        Server(PoolSetup("tcp://127.0.0.1:0", 1, load_key(None), encrypt=True))
    with pytest.raises(PoolError, match="cannot encrypt"):
        list(ZmqLoader([0], pools=pool.address, encrypt=True))
