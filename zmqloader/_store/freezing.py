"""Any value that a store can hold, as checksummed bytes. Reading them back runs no code."""

from typing import Any

from zmqloader._store import records, values


def freeze(value: Any) -> bytes:
    """Raise values.Unstorable."""
    encoder = values.Encoder()
    return records.seal(0, {"value": encoder.describe(value)}, encoder.blobs)


def thaw(data: bytes) -> Any:
    """Raise records.DamagedRecord."""
    header, blobs = records.unseal(0, memoryview(data))
    return values.decode(header["value"], blobs)
