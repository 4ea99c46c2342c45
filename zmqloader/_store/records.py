"""Converts samples to and from records.

A record is a checksum, a msgpack header, and then the blobs that the header points into.
`serialize` and `deserialize` use the same form for any single value that a store can hold. Saved
states use them in place of pickle, because reading a record runs no code.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import msgpack
import xxhash

from zmqloader._store import values
from zmqloader._store.fields import Field, labels_in

Header: TypeAlias = dict[str, Any]
Form: TypeAlias = Literal["dict", "tuple", "value"]

_CHECKSUM = struct.Struct(">Q")
_HEADER_SIZE = struct.Struct(">I")
_HEADER_START = _CHECKSUM.size + _HEADER_SIZE.size


class DamagedRecord(Exception):
    """A record fails its checksum, so its bytes are not the ones that were written."""


class Encoded(NamedTuple):
    """A sample that is ready to be written, with what the manifest needs to know about it.

    It is not a record yet, because the checksum depends on the index that the writer gives it.
    """

    header: Header
    blobs: list[bytes]
    fields: dict[str, Field]
    labels: list[int]


def record_key(index: int) -> bytes:
    """Return the LMDB key of the record at `index`."""
    return index.to_bytes(8, "big")


def encode_sample(source: str, sample: Mapping[str, Any], form: Form = "dict") -> Encoded:
    """Encode a sample's fields, or raise values.Unstorable with the name of the field at fault.

    `source` says where the sample came from. `form` says whether it is to be read back as a dict,
    as a tuple, or as the value of its only field.
    """
    encoder, descriptions, fields = values.Encoder(), {}, {}
    for name, value in sample.items():
        before = encoder.size
        try:
            descriptions[name] = encoder.describe(value)
        except values.Unstorable as error:
            raise values.Unstorable(f"the field {name!r} {error}") from None
        fields[name] = Field.of(value, encoder.size - before)
    header = {"source": source, "fields": descriptions}
    if form != "dict":
        header["form"] = form
    return Encoded(header, encoder.blobs, fields, labels_in(sample))


def encode_record(seed: int, header: Mapping[str, Any], blobs: Sequence[bytes] = ()) -> bytes:
    """Join a checksum, the header and the blobs into a record.

    A sample's `seed` is its index, so a record under the wrong key fails its checksum too.
    """
    packed = msgpack.packb(header, unicode_errors="surrogatepass")
    pieces, checksum = (_HEADER_SIZE.pack(len(packed)), packed, *blobs), xxhash.xxh3_64(seed=seed)
    for piece in pieces:
        checksum.update(piece)
    return b"".join((checksum.digest(), *pieces))


def decode_record(seed: int, record: memoryview) -> tuple[Header, memoryview]:
    """Return a record's header and a view of its blobs, or raise DamagedRecord."""
    if record[: _CHECKSUM.size] != xxhash.xxh3_64_digest(record[_CHECKSUM.size :], seed):
        raise DamagedRecord
    end = _HEADER_START + _HEADER_SIZE.unpack_from(record, _CHECKSUM.size)[0]
    header = msgpack.unpackb(record[_HEADER_START:end], unicode_errors="surrogatepass")
    return header, record[end:]


def serialize(value: Any) -> bytes:
    """Return the value as checksummed bytes, or raise values.Unstorable."""
    encoder = values.Encoder()
    return encode_record(0, {"value": encoder.describe(value)}, encoder.blobs)


def deserialize(data: bytes) -> Any:
    """Undo `serialize`, or raise DamagedRecord."""
    header, blobs = decode_record(0, memoryview(data))
    return values.decode(header["value"], blobs)
