"""The manifest: what a store holds. It is written last, so it also marks the store as finished."""

import hashlib
from dataclasses import asdict, dataclass

import msgpack

from zmqloader._base.errors import StoreError
from zmqloader._store import records
from zmqloader._store.fields import Field

FORMAT_VERSION = 1
MANIFEST_KEY = b"\xffmanifest"
_MANIFEST_SEED = 2**64 - 1


def start_content_id(classes: list[str]) -> "hashlib._Hash":
    """Every record goes in next, in order."""
    return hashlib.sha256(msgpack.packb(classes, unicode_errors="surrogatepass"))


@dataclass(frozen=True)
class Manifest:
    count: int
    fields: dict[str, Field]
    classes: list[str]
    content_id: str
    labels: list[tuple[int, int]]  # each with its count; empty if they are too many to be classes

    def encode(self) -> bytes:
        return records.encode_record(_MANIFEST_SEED, {"version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def decode(cls, record: bytes, path: str) -> "Manifest":
        try:
            header, _ = records.decode_record(_MANIFEST_SEED, memoryview(record))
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
            name: Field(f["kind"], f["dtype"], f["shape"], f["count"], f.get("bytes", 0))
            for name, f in header["fields"].items()
        }
        labels = [(label, count) for label, count in header.get("labels", ())]
        return cls(header["count"], fields, header["classes"], header["content_id"], labels)
