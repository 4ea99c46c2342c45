"""docs/wire-protocol.md says what the code does."""

import re
from typing import get_args

import msgpack
import pytest
import torch
from support import ROOT

from zmqloader._codec.buffers import BufferPool
from zmqloader._codec.encoder import encode_batch
from zmqloader._wire import messages
from zmqloader._wire.messages import KINDS_BY_CODE, PROTOCOL_VERSION, ProtocolError
from zmqloader._wire.signing import Session, wrap_unsigned

PAGE = (ROOT / "docs/wire-protocol.md").read_text(encoding="utf-8")


def test_the_page_describes_this_version():
    assert PAGE.startswith(f"# Wire protocol, version {PROTOCOL_VERSION}\n")


def test_the_page_lists_every_message_with_its_code_and_fields():
    rows = re.findall(r"(?m)^\| (\d+) \| `(\w+)` \|(.*?)\|", PAGE)
    assert [(int(code), name, fields.strip()) for code, name, fields in rows] == [
        (code, kind.__name__, ", ".join(kind._fields)) for code, kind in KINDS_BY_CODE.items()
    ]


def test_the_page_lists_the_items_of_a_report():
    assert tuple(re.findall(r"(?m)^\| `(\w+)` \|", PAGE)) == messages.Report._fields


def test_every_message_has_one_code_and_a_docstring():
    defined = [kind for kind in vars(messages).values() if hasattr(kind, "_fields")]
    defined.remove(messages.Report)
    assert len(KINDS_BY_CODE) == len(defined)
    assert set(KINDS_BY_CODE.values()) == set(get_args(messages.Message)) == set(defined)
    for kind in defined:
        assert not kind.__doc__.startswith(f"{kind.__name__}("), "NamedTuple wrote this docstring"


@pytest.mark.parametrize("code", [-1, max(KINDS_BY_CODE) + 1, 6.0, True, "6", [6], None])
def test_any_other_code_is_a_protocol_error(code):
    with pytest.raises(ProtocolError, match="unknown kind"):
        messages.unpack(msgpack.packb([code]))


def test_the_example_of_an_envelope():
    shown = bytes.fromhex(re.search(r"(?m)^([0-9a-f ]+)…$", PAGE)[1])
    assert wrap_unsigned(messages.Hello(PROTOCOL_VERSION, bytes(32))) == shown + bytes(32)


def test_the_example_of_a_signature():
    example = {}
    exec(re.search(r"(?s)```python\n(.*?)```", PAGE)[1], example)
    pool = Session(b"secret", b"nonces", "bind")
    for count in range(2):
        assert repr(pool.verify(example["sign"](b"secret", b"nonces", count, 22, 7))) == (
            "Drop(ticket=7)"
        )


def test_the_example_of_a_batch():
    batch = torch.zeros(64, 224, 224, 3, dtype=torch.uint8), torch.zeros(64, dtype=torch.int64)
    description, (images,) = encode_batch(batch, BufferPool())
    assert msgpack.unpackb(description)[0] == [
        ["tensor", "uint8", [64, 224, 224, 3], 0],
        ["tensor", "int64", [64], bytes(512)],
    ]
    assert f"sizes = [{images.size}]" in PAGE
    assert len(list(images.pieces)) == 3
