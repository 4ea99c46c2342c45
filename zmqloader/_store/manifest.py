"""Defines the manifest, which is a store's summary of itself, and the list of its parts.

The manifest is written last, so its presence also shows that the file is complete.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from zmqloader._base.errors import StoreError
from zmqloader._store import records
from zmqloader._store.fields import Field

FORMAT_VERSION = 2
MANIFEST_KEY = b"\xffmanifest"
_MANIFEST_SEED = 2**64 - 1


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

    def encode(
        self, more: Mapping[str, Any] | None = None, blob: bytes = b"", least_size: int = 0
    ) -> bytes:
        """Return the manifest as a record, with `more` entries in its header."""
        header = {"version": FORMAT_VERSION, **asdict(self), **(more or {})}
        record = records.encode_record(_MANIFEST_SEED, header, [blob])
        if (lacking := least_size - len(record)) > 0:
            return records.encode_record(_MANIFEST_SEED, header, [blob, bytes(lacking)])
        return record

    @classmethod
    def decode(cls, record: bytes, path: str) -> "Manifest":
        """Undo `encode`, or raise StoreError. `path` names the store in error messages."""
        try:
            return cls.from_header(open_manifest(record, path)[0])
        except records.DamagedRecord:
            raise StoreError(
                f"the store {path} is damaged: its manifest fails its checksum"
            ) from None

    @classmethod
    def from_header(cls, header: records.Header) -> "Manifest":
        fields = {
            name: Field(f["kind"], f["dtype"], f["shape"], f["count"], f.get("bytes", 0))
            for name, f in header["fields"].items()
        }
        labels = [(label, count) for label, count in header.get("labels", ())]
        return cls(header["count"], fields, header["classes"], header["content_id"], labels)


def open_manifest(record: bytes, path: str) -> tuple[records.Header, memoryview]:
    """Return a manifest's header and blobs. Raise DamagedRecord, or StoreError if it is too new."""
    header, blobs = records.decode_record(_MANIFEST_SEED, memoryview(record))
    if header["version"] > FORMAT_VERSION:
        raise StoreError(
            f"the store {path} has format version {header['version']}, and this zmqloader "
            f"reads up to version {FORMAT_VERSION}. Upgrade zmqloader."
        )
    return header, blobs


class Slice(NamedTuple):
    """Says that a store holds slice `number`, counted from 0, of `total` slices of one input."""

    number: int
    total: int
    input_id: str


class PartEntry(NamedTuple):
    """What the list of a store's parts says about one of them."""

    name: str  # a hash of the part's manifest
    version: int
    size: int  # in bytes
    samples: int
    digest: str  # identifies its samples; see content_id.py
    manifest_offset: int
    manifest_size: int
    labels: tuple[int, ...] | None = (
        None  # the store's label for each of the part's, if they differ
    )

    @property
    def file_name(self) -> str:
        return f"parts/{self.name}.mdb"


class Append(NamedTuple):
    """One append in a store's past: the content id before it, and the id of what it added."""

    before: str | None  # None if it made the store
    added: str


class Contents(NamedTuple):
    """All that a store's root file says about the store."""

    location: str
    manifest: Manifest
    parts: Sequence[PartEntry]
    appends: Sequence[Append] = ()
    slice: Slice | None = None
    is_from_files: bool = False  # whether `zmqloader pack` is known to have made it; not stored

    def encode_list(self, least_size: int) -> bytes:
        """Return the manifest of a root file that lists these parts."""
        maps = {labels: n for n, labels in enumerate(dict.fromkeys(p.labels for p in self.parts))}
        parts = [(*part[:-1], maps[part.labels]) for part in self.parts]
        more = {"parts": parts, "label_maps": list(maps), "appends": self.appends}
        return self.manifest.encode({**more, "slice": self.slice}, least_size=least_size)

    @classmethod
    def from_header(
        cls, location: str, header: records.Header, parts: Sequence[PartEntry]
    ) -> "Contents":
        """Read a root's manifest. `parts` is used if the manifest lists none."""
        if "parts" in header:
            maps = [labels and tuple(labels) for labels in header["label_maps"]]
            parts = [PartEntry._make((*row[:-1], maps[row[-1]])) for row in header["parts"]]
        appends = list(map(Append._make, header.get("appends", ())))
        piece = Slice(*header["slice"]) if header.get("slice") else None
        return cls(location, Manifest.from_header(header), parts, appends, piece, bool(piece))
