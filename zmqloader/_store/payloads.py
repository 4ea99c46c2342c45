"""Splits a field's value into a kind and a payload, which is how format 2 stores it.

The kind says what many samples have in common, such as "rows of 512 int32", and is stored once for
all of them. The payload is the rest. docs/store-format.md lists every kind.
"""

import functools
import math
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import msgpack
import numpy as np

from zmqloader._base.slice_file import ReadSlice
from zmqloader._store import values
from zmqloader._store.media import BitMasks, Media, MediaKind

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Kind: TypeAlias = bytes  # a list, encoded as msgpack
Reader: TypeAlias = Callable[[memoryview], Any]

NUMBERS = {"bool": struct.Struct("?"), "int": struct.Struct("<q"), "float": struct.Struct("<d")}
HEADER_SIZE = struct.Struct("<I")


def pack(value: Any) -> bytes:
    """Encode a value as msgpack. Lone surrogates, which file names may have, are allowed."""
    packed: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return packed


def unpack(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass")


def compress(value: Any) -> bytes:
    compressed: bytes = zstd.compress(pack(value))
    return compressed


def decompress(data: memoryview) -> list[Any]:
    items: list[Any] = unpack(zstd.decompress(data))
    return items


def with_header(header: bytes, *pieces: bytes) -> bytes:
    """Join the header's size, the header and the pieces."""
    return b"".join((HEADER_SIZE.pack(len(header)), header, *pieces))


def split_header(data: memoryview) -> tuple[memoryview, memoryview]:
    """Undo `with_header`."""
    end = HEADER_SIZE.size + HEADER_SIZE.unpack_from(data)[0]
    return data[HEADER_SIZE.size : end], data[end:]


@functools.lru_cache(maxsize=1024)
def _kind(*items: Any) -> Kind:
    return pack(items)


def split(value: Any, encoder: values.Encoder) -> tuple[Kind, bytes]:
    """Return a value's kind and payload, or raise values.Unstorable. `encoder` must be unused."""
    if type(value) is Media:
        encoder.add_size(value.size)
        return _kind(value.kind), with_header(pack(value.facts), value.data)
    if type(value) is BitMasks:
        payload = compress([value.array.shape, np.packbits(value.array).tobytes()])
        encoder.add_size(len(payload))
        return _kind("bits"), payload
    match description := encoder.describe(value):
        case ["value", bool() | int() | float()] if not (type(value) is int and value >= 1 << 63):
            name = type(value).__name__
            return _kind(name), NUMBERS[name].pack(value)
        case ["value", bytes()]:
            return _kind("bytes"), value
        case ["value", str()]:
            return _kind("text"), value.encode(errors="surrogatepass")
        case ["value", _]:
            return _kind("msgpack"), pack(value)
        case ["image" | "mask" | "native", *_]:
            return _kind(value.kind, value.exif), value.data
        case [("array" | "scalar" | "tensor") as name, str() as dtype, shape, _, _] if (
            value.itemsize and all(shape[1:])
        ):
            return _kind(name, dtype, (-1, *shape[1:]) if shape else ()), encoder.blobs[0]
    return _kind("described"), with_header(pack(description), *encoder.blobs)


@functools.lru_cache(maxsize=1024)
def reader_of(kind: Kind) -> Reader:
    """Return the function that turns a payload of this kind into a value."""
    match unpack(kind):
        case [("bool" | "int" | "float") as name]:
            number = NUMBERS[name].unpack
            return lambda payload: number(payload)[0]
        case ["bytes"]:
            return bytes
        case ["text"]:
            return lambda payload: str(payload, errors="surrogatepass")
        case ["msgpack"]:
            return unpack
        case [("image" | "mask" | "native") as name, exif]:
            return lambda payload: values.EncodedImage(bytes(payload), name, exif)
        case [("audio" | "video" | "frames") as name]:
            return lambda payload: open_media(name, len(payload), payload.__getitem__)
        case ["bits"]:
            return _read_bits
        case ["array", name, shape]:
            dtype = np.dtype(name)
            return lambda payload: np.frombuffer(payload, dtype).reshape(shape).copy()
        case ["scalar", name, _]:
            dtype = np.dtype(name)
            return lambda payload: np.frombuffer(payload, dtype).copy()[0]
        case ["tensor", name, shape]:
            return functools.partial(_read_tensor, name, shape)
        case ["described"]:
            return _read_described
    raise ValueError(f"a field is of an unknown kind, {unpack(kind)[0]!r}. Upgrade zmqloader.")


@functools.lru_cache(maxsize=1024)
def dtype_of(kind: Kind | None) -> np.dtype[Any] | None:
    """Return the dtype of the numbers that a payload of this kind is a row of, if it is one."""
    match kind and unpack(kind):
        case [("bool" | "int" | "float") as name]:
            return np.dtype(NUMBERS[name].format)
        case ["image" | "mask" | "native", _]:
            return np.dtype(np.uint8)
        case ["array" | "scalar" | "tensor", str() as name, _]:
            with suppress(TypeError):  # numpy lacks some of torch's dtypes
                return np.dtype(name)
    return None


def open_media(kind: MediaKind, size: int, read: ReadSlice) -> Media:
    """Read the facts from a payload of `size` bytes, and leave the file for later."""
    start = HEADER_SIZE.size + HEADER_SIZE.unpack(read(slice(0, HEADER_SIZE.size)))[0]
    facts = unpack(read(slice(HEADER_SIZE.size, start)))
    return Media(kind, facts, size - start, lambda s: read(slice(start + s.start, start + s.stop)))


def _read_bits(payload: memoryview) -> Any:
    shape, bits = decompress(payload)
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=math.prod(shape)).reshape(shape)


def _read_tensor(dtype: str, shape: list[int], payload: memoryview) -> Any:
    import torch

    if shape:
        shape = [
            len(payload) // math.prod(shape[1:], start=getattr(torch, dtype).itemsize),
            *shape[1:],
        ]
    return values.decode(["tensor", dtype, shape, 0, len(payload)], payload)


def _read_described(payload: memoryview) -> Any:
    description, blobs = split_header(payload)
    return values.decode(unpack(description), blobs)
