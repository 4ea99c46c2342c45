"""Writes and inspects stores through the private writer, which has options that users lack."""

import os

from zmqloader._store.records import encode_sample
from zmqloader._store.store import open_store
from zmqloader._store.writing.merge import merge_stores
from zmqloader._store.writing.writer import Writer


def write(path, samples, classes=(), mode="new", first=0, **options):
    """Store dicts, whose sources count from `first`, and return the whole store's manifest."""
    writer = Writer(path, classes, mode, **options)
    for number, sample in enumerate(samples, first):
        writer.append(encode_sample(str(number), sample))
    return writer.finish()


def merge(stores, out, mode="new", once=False):
    return merge_stores(list(map(str, stores)), str(out), mode, once)


def verified(path):
    """Check every record and the content id, and return the manifest."""
    store = open_store(str(path))
    assert not any(store.check_records())
    return store.manifest


def files_in(folder):
    return sorted(
        os.path.relpath(os.path.join(parent, name), folder).replace(os.sep, "/")
        for parent, _, names in os.walk(folder)
        for name in names
        if not name.endswith(".removed")  # Windows may list it until its readers have closed it.
    )
