"""Defines the manifest, which is a store's summary of itself.

The manifest is written last, so its presence also shows that the store is complete.
"""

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
    """Start the hash that becomes a store's content id. The caller adds every record, in order."""
    return hashlib.sha256(msgpack.packb(classes, unicode_errors="surrogatepass"))


@dataclass(frozen=True)
class Manifest:
    """A store's number of samples, fields, classes, content id and label counts.

    Stores and users' pickles hold these attribute names, so they must not change.
    """

    count: int
    fields: dict[str, Field]
    classes: list[str]
    content_id: str
    # Each label with its count. It is empty if there are too many labels for them to be classes.
    labels: list[tuple[int, int]]

    def encode(self) -> bytes:
        return records.encode_record(_MANIFEST_SEED, {"version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def decode(cls, record: bytes, path: str) -> "Manifest":
        """Undo `encode`, or raise StoreError. `path` names the store in error messages."""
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
