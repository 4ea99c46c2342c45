"""Writes a store of format 1, as docs/store-format.md specifies it."""

import dataclasses
import hashlib
import os
import sys

import lmdb

from zmqloader._store import payloads, records, values
from zmqloader._store.manifest import MANIFEST_KEY
from zmqloader._store.writing.summary import Summary


def pack_format1(samples, path, classes=()):
    """Store dicts, and return their records."""
    summary, written = Summary(classes), []
    for index, sample in enumerate(samples):
        encoder = values.Encoder()
        fields = {name: encoder.describe(value) for name, value in sample.items()}
        header = {"source": str(index), "fields": fields}
        written.append(records.encode_record(index, header, encoder.blobs))
        summary.add_samples([records.encode_sample("", sample)])
    content_id = hashlib.sha256(payloads.pack(classes) + b"".join(written)).hexdigest()
    header = {"version": 1, **dataclasses.asdict(summary.manifest(content_id))}
    with (
        lmdb.open(str(path), 1 << 30, lock=False, lib_version=0) as env,
        env.begin(write=True) as file,
    ):
        for index, record in enumerate(written):
            file.put(index.to_bytes(8, "big"), record, append=True)
        file.put(MANIFEST_KEY, records.encode_record(2**64 - 1, header))
    if sys.platform == "win32":  # There the file has the size of the map.
        with lmdb.open(str(path), lock=False, readonly=True) as env:
            size = (env.info()["last_pgno"] + 1) * env.stat()["psize"]
        os.truncate(os.path.join(path, "data.mdb"), size)
    return written
