"""Random and mutated messages give a named error: no crash, hang or huge allocation."""

import random
import tracemalloc
from contextlib import contextmanager, suppress

import msgpack
import numpy as np
import pytest
import torch
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEADLINE

from zmqloader import ZmqLoader
from zmqloader._client.connection import Connection, ConnectionLost, ConnectionState
from zmqloader._client.discovery import Target
from zmqloader._codec.buffers import BufferPool
from zmqloader._codec.encoder import encode_batch
from zmqloader._pool.handshake import Admitted, Handshake
from zmqloader._ship.pickled_job import PickledJob
from zmqloader._trainer.engine.decoder import decode_arrays
from zmqloader._trainer.engine.receiver import LARGEST_BATCH, Receiver
from zmqloader._wire import messages
from zmqloader._wire.keys import load_key
from zmqloader._wire.messages import KINDS_BY_CODE, ProtocolError
from zmqloader._wire.signing import BadSignature, Session, unwrap_unsigned, wrap_unsigned

KINDS = tuple(KINDS_BY_CODE.values())
many = settings(max_examples=400)
integers = st.integers(-3, 3) | st.integers(-(2**63), 2**64 - 1) | st.sampled_from([2**31, 2**40])
FIELDS = {
    int: integers, float: st.floats(), bool: st.booleans(), str: st.text(max_size=9),
    bytes: st.binary(max_size=33),
}  # fmt: skip
values = st.recursive(
    st.one_of(st.none(), *FIELDS.values()),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=8,
)
well_typed = st.one_of(
    st.builds(kind, *(FIELDS.get(t, st.lists(values)) for t in kind.__annotations__.values()))
    for kind in KINDS
)
# Headers that promise 4 GB of items, nesting without end, and a timestamp.
BOMBS = [bytes([code]) + b"\xff" * 4 for code in b"\xdd\xdf\xc6\xdb\xc9"]
BOMBS += [b"\x91" * 2000, b"\xd6\xff\0\0\0\0", b"\xc7\x0c\xff" + b"\xff" * 12]


@st.composite
def mutated(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 1, 1, 2, 4, len(data)]))
        data[start:end] = draw(st.binary(max_size=4) | st.sampled_from(BOMBS))
    return bytes(data)


bodies = st.binary() | values.map(msgpack.packb) | mutated(well_typed.map(messages.pack))


@contextmanager
def refused_or_harmless():
    tracemalloc.start()
    try:
        with suppress(ProtocolError):
            yield
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@many
@given(bodies)
def test_any_bytes_are_a_message_or_a_protocol_error(body):
    with refused_or_harmless():
        assert type(messages.unpack(body)) in KINDS
    with refused_or_harmless():
        assert isinstance(unwrap_unsigned(b"\0" + body), messages.Unsigned)


@many
@given(st.data(), well_typed)
def test_any_change_to_a_signed_message_is_refused(data, message):
    envelope = Session(b"key", b"nonces", "connect").sign(message)
    changed = data.draw(mutated(st.just(envelope)).filter(envelope.__ne__))
    with pytest.raises(BadSignature):
        Session(b"key", b"nonces", "bind").verify(changed)


HELLO = wrap_unsigned(messages.Hello(messages.PROTOCOL_VERSION, bytes(32)))


@given(st.lists(st.just(HELLO) | mutated(st.just(HELLO)) | bodies, max_size=20))
def test_the_handshake_admits_no_peer_without_the_key(envelopes):
    handshake = Handshake(b"key")
    for envelope in envelopes:
        assert not isinstance(handshake.handle(b"peer", envelope), Admitted)


def example_batch():
    batch = torch.zeros(2, 3), np.zeros((0, 2)), np.zeros(9000, "M8[s]"), torch.zeros(70, 100)
    description, payloads = encode_batch(batch, BufferPool())
    return description, [np.concatenate(list(payload.pieces)) for payload in payloads]


DESCRIPTION, BUFFERS = example_batch()
dtypes = st.sampled_from(
    ["float32", "qint8", "bits8", "|O", "|O8", "<f8", "<U0", "<f99", "|S99999"]
)
specs = st.tuples(
    st.sampled_from(["tensor", "ndarray"]), dtypes | values, st.lists(integers) | values, values
)


@many
@given(
    mutated(st.just(DESCRIPTION))
    | st.tuples(st.lists(specs, min_size=1), st.binary()).map(msgpack.packb)
    | bodies
)
def test_any_description_gives_plain_arrays_or_a_protocol_error(description):
    with refused_or_harmless():
        for array in decode_arrays(description, BUFFERS, pinned=None)[0]:
            assert array.nbytes <= max(len(description), *map(len, BUFFERS))
            assert isinstance(array, torch.Tensor) or not array.dtype.hasobject


class SmallMemory:
    def allocate(self, size):
        assert 0 < size <= LARGEST_BATCH
        return np.zeros(min(size, 100), np.uint8)


@pytest.fixture(scope="module")
def pipe():
    with zmq.Context() as context, context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        a.bind("inproc://fuzz")
        b.connect("inproc://fuzz")
        b.rcvtimeo = 1000 * DEADLINE
        yield a, b


small = st.integers(-1, 3) | integers


@many
@given(
    st.lists(small | values, max_size=2),
    st.lists(st.tuples(small, small, small, st.none() | st.integers(0, 3)), max_size=4),
)
def test_a_batch_is_complete_only_when_every_byte_has_come(pipe, sizes, chunks):
    receiver, (sender, socket) = Receiver(SmallMemory()), pipe
    with refused_or_harmless():
        arrival = receiver.begin(messages.Result(0, b"", sizes, []))
        for buffer, offset, size, length in chunks:
            while socket.poll(0):
                socket.recv()
            sender.send_multipart([b"envelope"] + [b"\1" * (length or 0)] * (length is not None))
            socket.recv()
            arrival = arrival or receiver.fill(
                messages.Chunk(0, buffer, offset, size, False), socket
            )
        assert arrival is None or all(buffer.all() for buffer in arrival.buffers)


def test_a_live_pool_survives_nonsense_from_a_holder_of_the_key(start_pool):
    pool, rng, job = start_pool(workers=1), random.Random(0), PickledJob(None, for_pools=False)
    outline, setup, parts = job.outline.pack(), job.setup_for_epoch(), job.read_parts()
    examples = {
        int: [0, -1, 2**64 - 1, -(2**63)], float: [0.0, -1.0, float("nan"), 1e308],
        bool: [False, True], str: ["", ".", "\0", "\udcff"], bytes: [b"", outline, setup, *parts],
    }  # fmt: skip
    kinds = [*KINDS, *[messages.Task, messages.Open, messages.Drop, messages.Ask] * 9]
    bystander = iter(ZmqLoader(range(50), None, pools=pool.address))
    with zmq.Context() as context:
        for _ in range(150):
            connection = Connection(context, Target(pool.address, "", load_key(None), True), False)
            with suppress(ConnectionLost):
                while connection.state is not ConnectionState.JOINED and connection.socket.poll(
                    1000 * DEADLINE
                ):
                    connection.receive()
                connection.send(messages.Open(1, outline, setup, rng.choice([0, 1]), 1, b"", ""))
                for key, data in parts.items():
                    connection.send(messages.JobPart(key, 0, data))
                for kind in rng.choices(kinds, k=4):
                    fields = (examples.get(t, [[], [None]]) for t in kind.__annotations__.values())
                    connection.send(kind(*map(rng.choice, fields)))
            connection.close()
    assert list(bystander) == list(range(50))
    assert pool.process.poll() is None
