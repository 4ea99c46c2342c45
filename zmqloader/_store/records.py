"""One sample as bytes: checksum, msgpack header, then the blobs that the header points into."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
import xxhash
from numpy.lib.format import descr_to_dtype, dtype_to_descr

_CHECKSUM = struct.Struct(">Q")
_HEADER_SIZE = struct.Struct(">I")
_HEADER_START = _CHECKSUM.size + _HEADER_SIZE.size


class DamagedRecord(Exception):
    """The bytes are not those that were written."""


@dataclass(frozen=True)
class EncodedImage:
    """An image file's bytes, stored as they are and decoded when read."""

    data: bytes


def record_key(index: int) -> bytes:
    return index.to_bytes(8, "big")


def seal(number: int, header: Mapping[str, Any], blobs: bytes = b"") -> bytes:
    """The checksum is seeded with `number`, so a record under the wrong key fails it too."""
    packed = msgpack.packb(header, unicode_errors="surrogatepass")
    content = b"".join((_HEADER_SIZE.pack(len(packed)), packed, blobs))
    return _CHECKSUM.pack(xxhash.xxh3_64_intdigest(content, number)) + content


def unseal(number: int, record: memoryview) -> tuple[dict[str, Any], memoryview]:
    """Return the header and a view of the blobs."""
    if record[: _CHECKSUM.size] != xxhash.xxh3_64_digest(record[_CHECKSUM.size :], number):
        raise DamagedRecord
    end = _HEADER_START + _HEADER_SIZE.unpack_from(record, _CHECKSUM.size)[0]
    header = msgpack.unpackb(record[_HEADER_START:end], unicode_errors="surrogatepass")
    return header, record[end:]


def encode_sample(index: int, source: str, sample: Mapping[str, Any]) -> bytes:
    blobs: list[bytes] = []
    offset = 0
    fields = {}
    for name, value in sample.items():
        description, blob = _encode_field(value)
        if blob is not None:
            description += [offset, len(blob)]
            blobs.append(blob)
            offset += len(blob)
        fields[name] = description
    return seal(index, {"source": source, "fields": fields}, b"".join(blobs))


def _encode_field(value: Any) -> tuple[list[Any], bytes | None]:
    if isinstance(value, EncodedImage):
        return ["image"], value.data
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise TypeError("an array of Python objects cannot be stored")
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, dtype_to_descr(array.dtype), array.shape], array.tobytes()
    if type(value) in (bool, int, float, str, bytes, type(None)):
        return ["value", value], None
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def decode_field(description: list[Any], blobs: memoryview) -> Any:
    """The value owns its memory: a view into LMDB's map would dangle once the store is closed."""
    kind = description[0]
    if kind == "value":
        return description[1]
    offset, size = description[-2:]
    blob = blobs[offset : offset + size]
    if kind == "image":
        return EncodedImage(bytes(blob))
    array = np.ndarray(description[2], descr_to_dtype(_restore_descr(description[1])), blob).copy()
    return array[()] if kind == "scalar" else array


def _restore_descr(descr: Any) -> Any:
    """Give a structured dtype's description back the tuples that msgpack made lists of."""
    if isinstance(descr, str):
        return descr
    return [
        (name if isinstance(name, str) else tuple(name), _restore_descr(kind), *map(tuple, shape))
        for name, kind, *shape in descr
    ]
