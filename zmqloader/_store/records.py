"""Encodes samples for the writer, and defines the self-contained record.

Such a record is a checksum, a msgpack header, and then the blobs that the header points into. It is
the form of every manifest, and of format 1's samples. `serialize` and `deserialize` use it for any
single value that a store can hold. Saved states use them in place of pickle, because reading a
record runs no code.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import xxhash

from zmqloader._store import payloads, values
from zmqloader._store.fields import Field, labels_in, length_of

Header: TypeAlias = dict[str, Any]
Form: TypeAlias = Literal["dict", "tuple", "value"]

_CHECKSUM = struct.Struct(">Q")
_HEADER_SIZE = struct.Struct(">I")
_HEADER_START = _CHECKSUM.size + _HEADER_SIZE.size


class DamagedRecord(Exception):
    """A record fails its checksum, so its bytes are not the ones that were written."""


class Encoded(NamedTuple):
    """A sample that is ready to be written, with what the manifest needs to know about it."""

    source: str
    form: Form
    kinds: dict[str, payloads.Kind]  # by field name
    payloads: list[bytes]  # in the same order
    digest: int
    size: int  # in bytes, with its names and kinds
    fields: dict[str, Field]
    labels: list[int]
    lengths: list[float | None]  # in the order of the payloads


def encode_sample(source: str, sample: Mapping[str, Any], form: Form = "dict") -> Encoded:
    """Encode a sample's fields, or raise values.Unstorable with the name of the field at fault.

    `source` says where the sample came from. `form` says whether it is to be read back as a dict,
    as a tuple, or as the value of its only field.
    """
    kinds, pieces, fields, used = {}, [], {}, 0
    for name, value in sample.items():
        encoder = values.Encoder(used)
        try:
            kinds[name], payload = payloads.split(value, encoder)
        except values.Unstorable as error:
            raise values.Unstorable(f"the field {name!r} {error}") from None
        pieces.append(payload)
        fields[name], used = Field.of(value, encoder.size - used), encoder.size
    digest, size = sample_digest(source, form, kinds, pieces)
    lengths = list(map(length_of, sample.values()))
    return Encoded(source, form, kinds, pieces, digest, size, fields, labels_in(sample), lengths)


def sample_digest(
    source: str, form: str, kinds: dict[str, payloads.Kind], pieces: Sequence[bytes | memoryview]
) -> tuple[int, int]:
    """Return a hash of all that is stored of a sample, and the number of bytes that it covers."""
    sizes = list(map(len, pieces))
    header = payloads.pack([source, form, kinds, sizes])
    digest = xxhash.xxh3_128(header)
    for piece in pieces:
        digest.update(piece)
    return digest.intdigest(), len(header) + sum(sizes)


def encode_record(seed: int, header: Mapping[str, Any], blobs: Sequence[bytes] = ()) -> bytes:
    """Join a checksum, the header and the blobs into a record.

    In format 1 a sample's `seed` is its index, so a record under the wrong key fails too.
    """
    packed = payloads.pack(header)
    pieces, checksum = (_HEADER_SIZE.pack(len(packed)), packed, *blobs), xxhash.xxh3_64(seed=seed)
    for piece in pieces:
        checksum.update(piece)
    return b"".join((checksum.digest(), *pieces))


def decode_record(seed: int, record: memoryview) -> tuple[Header, memoryview]:
    """Return a record's header and a view of its blobs, or raise DamagedRecord."""
    if record[: _CHECKSUM.size] != xxhash.xxh3_64_digest(record[_CHECKSUM.size :], seed):
        raise DamagedRecord
    end = _HEADER_START + _HEADER_SIZE.unpack_from(record, _CHECKSUM.size)[0]
    header = payloads.unpack(record[_HEADER_START:end])
    return header, record[end:]


def serialize(value: Any) -> bytes:
    """Return the value as checksummed bytes, or raise values.Unstorable."""
    encoder = values.Encoder()
    return encode_record(0, {"value": encoder.describe(value)}, encoder.blobs)


def deserialize(data: bytes) -> Any:
    """Undo `serialize`, or raise DamagedRecord."""
    header, blobs = decode_record(0, memoryview(data))
    return values.decode(header["value"], blobs)
