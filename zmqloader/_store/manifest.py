"""The manifest: what a store holds. It is written last, so it also marks the store as finished."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from zmqloader._errors import StoreError
from zmqloader._store import records

FORMAT_VERSION = 1
MANIFEST_KEY = b"\xffmanifest"
_MANIFEST_SEED = 2**64 - 1


@dataclass
class Field:
    """What the samples that have a field agree on. None stands for "varies"."""

    kind: str | None
    dtype: str | None
    shape: list[int | None] | None
    count: int = 1

    @classmethod
    def of(cls, value: Any) -> "Field":
        if isinstance(value, records.EncodedImage):
            return cls("image", "uint8", [None, None, 3])
        if isinstance(value, np.ndarray | np.generic):
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return cls(kind, str(value.dtype), list(value.shape))
        return cls("value", type(value).__name__, [])

    def merge(self, other: "Field") -> None:
        self.count += other.count
        if self.kind != other.kind:
            self.kind = None
        if self.dtype != other.dtype:
            self.dtype = None
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            self.shape = None
        else:
            self.shape = [
                a if a == b else None for a, b in zip(self.shape, other.shape, strict=True)
            ]


@dataclass(frozen=True)
class Manifest:
    count: int
    fields: dict[str, Field]
    classes: list[str]
    content_id: str

    def encode(self) -> bytes:
        return records.seal(_MANIFEST_SEED, {"version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def decode(cls, record: bytes, path: str) -> "Manifest":
        try:
            header, _ = records.unseal(_MANIFEST_SEED, memoryview(record))
        except records.DamagedRecord:
            raise StoreError(
                f"the store {path} is damaged: its manifest fails its checksum"
            ) from None
        if header["version"] > FORMAT_VERSION:
            raise StoreError(
                f"the store {path} has format version {header['version']}, and this zmqloader "
                f"reads up to version {FORMAT_VERSION}. Upgrade zmqloader."
            )
        fields = {
            name: Field(field["kind"], field["dtype"], field["shape"], field["count"])
            for name, field in header["fields"].items()
        }
        return cls(header["count"], fields, header["classes"], header["content_id"])
