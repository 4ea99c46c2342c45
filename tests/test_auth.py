import hashlib
import os
import pickle
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st
from support import DEADLINE, cli, cli_error

from zmqloader import PoolError, ZmqLoader, ZmqLoaderError
from zmqloader._wire import messages
from zmqloader._wire.keys import load_key
from zmqloader._wire.messages import ProtocolError
from zmqloader._wire.session import Session, unwrap_unsigned, wrap_unsigned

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
    assert key.path == tmp_path / "zmqloader/key"
    assert stat.S_IMODE(key.path.stat().st_mode) == 0o600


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
    first, second = trainer.sign(messages.Open(b"a")), trainer.sign(messages.Open(b"b"))
    for receiver, envelope in (
        (pool, second),  # out of order
        (pool, first[:-1] + b"b"),
        (trainer, first),  # reflected
        (Session(b"key", b"others", "bind"), first),
        (Session(b"wrong", b"nonces", "bind"), first),
    ):
        with pytest.raises(ProtocolError):
            receiver.verify(envelope)
    assert pool.verify(first) == messages.Open(b"a")
    with pytest.raises(ProtocolError):
        pool.verify(first)


def test_a_replayed_message_ends_the_session(pool, open_socket):
    socket, session = greet(open_socket, pool.address, load_key(None).secret)
    join, cancel = session.sign(messages.Join("test")), session.sign(messages.Cancel())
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
    job = pickle.dumps(Tripwire(tmp_path / "unpickled"))
    digest = hashlib.sha256(job).digest()
    script = [
        messages.Join("test"),
        messages.Open(digest),
        messages.JobPart(digest, job, True),
        messages.Task(0, 0, digest, 0, 0, 0, 0, pickle.dumps([0])),
    ]
    for message in script:
        socket.send(session.sign(message))
    if has_key:
        replies = (session.verify(socket.recv()) for _ in range(DEADLINE))
        assert any(isinstance(reply, messages.Failed) for reply in replies)
    else:
        for message in script:
            socket.send(wrap_unsigned(message))
        assert [next_refusal(socket) for _ in script * 2] == ["key"] + ["session"] * 7
    assert list(ZmqLoader([7], None, pools=pool.address)) == [7]
    assert (tmp_path / "unpickled").exists() == has_key


def test_a_trainer_sends_nothing_to_a_pool_that_lacks_the_key(open_socket):
    impostor = open_socket(zmq.ROUTER)
    port = impostor.bind_to_random_port("tcp://127.0.0.1")

    def pretend():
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


@given(st.binary(max_size=40))
def test_noise_is_a_protocol_error(noise):
    for body in noise, b"\x93\x11" + noise:
        with pytest.raises(ProtocolError):
            unwrap_unsigned(b"\0" + body)
