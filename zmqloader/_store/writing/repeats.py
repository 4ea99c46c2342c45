"""Lets samples of format 1 be compared with those of format 2, to notice a repeated append.

The two formats hash a sample differently, so a part of format 1 has to be read for that.
"""

from typing import cast

from zmqloader._store import content_id
from zmqloader._store.manifest import PartEntry
from zmqloader._store.records import Form, encode_sample
from zmqloader._store.store import Store


def parts_as_format2(store: Store, samples: int) -> list[PartEntry]:
    """Describe each part of format 1 that has so many samples, as if it had format 2."""
    found, start = [], 0
    for part in store.contents.parts:
        if (part.version, part.samples, part.labels) == (1, samples, None):
            digest = 0
            for index in range(start, start + samples):
                form, fields = store.read(index, None)
                own = encode_sample(store.source(index), fields, cast(Form, form)).digest
                digest = content_id.with_sample(digest, own)
            found.append(part._replace(version=2, digest=f"{digest:x}"))
        start += part.samples
    return found


def starts_a_part(store: Store, source: str) -> bool:
    """Return True if the first sample of any part of format 2 came from this source."""
    start = 0
    for part in store.contents.parts:
        if part.version > 1 and part.samples and store.source(start) == source:
            return True
        start += part.samples
    return False
