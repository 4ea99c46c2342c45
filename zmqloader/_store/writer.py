"""Writes a store in a hidden folder, and gives it its name only once it is complete."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import lmdb
import msgpack

from zmqloader._errors import StoreError
from zmqloader._store import records
from zmqloader._store.database import DATA_FILE
from zmqloader._store.manifest import MANIFEST_KEY, Field, Manifest

_FIRST_MAP_SIZE = 64 << 20
_TRANSACTION_BYTES = 16 << 20

Sample = tuple[str, Mapping[str, Any]]  # its source and its fields


def write_store(
    path: Path, samples: Iterable[Sample], *, classes: Sequence[str] = (), overwrite: bool = False
) -> Manifest:
    """Whatever goes wrong, `path` is left as it was."""
    path = path.resolve()
    _check_destination(path, overwrite)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.mkdir(parents=True)
        with lmdb.open(
            str(partial),
            map_size=_FIRST_MAP_SIZE,
            lock=False,
            sync=False,
            mode=0o666,
            lib_version=0,
        ) as env:
            manifest = _write_records(env, samples, list(classes))
            # The records must be on disk before the manifest vouches for them.
            env.sync(True)
            _append(env, [(MANIFEST_KEY, manifest.encode())])
            env.sync(True)
        _check_destination(path, overwrite)
        if path.exists():
            os.replace(partial / DATA_FILE, path / DATA_FILE)
        else:
            partial.rename(path)
    except (OSError, lmdb.Error) as error:
        raise StoreError(f"cannot write the store {path}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return manifest


def _check_destination(path: Path, overwrite: bool) -> None:
    if (path / DATA_FILE).exists():
        if not overwrite:
            raise StoreError(f"{path} already exists. Pass --overwrite to replace it.")
    elif path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise StoreError(f"{path} already exists and is not a store. Choose another path.")


def _write_records(
    env: lmdb.Environment, samples: Iterable[Sample], classes: list[str]
) -> Manifest:
    content = hashlib.sha256(msgpack.packb(classes, unicode_errors="surrogatepass"))
    fields: dict[str, Field] = {}
    pending: list[tuple[bytes, bytes]] = []
    count = pending_bytes = 0
    for source, sample in samples:
        record = records.encode_sample(count, source, sample)
        content.update(record)
        for name, value in sample.items():
            if name in fields:
                fields[name].merge(Field.of(value))
            else:
                fields[name] = Field.of(value)
        pending.append((records.record_key(count), record))
        pending_bytes += len(record)
        count += 1
        if pending_bytes >= _TRANSACTION_BYTES:
            _append(env, pending)
            pending, pending_bytes = [], 0
    if count == 0:
        raise StoreError("there are no samples to pack")
    _append(env, pending)
    return Manifest(count, fields, classes, content.hexdigest())


def _append(env: lmdb.Environment, items: list[tuple[bytes, bytes]]) -> None:
    while True:
        try:
            with env.begin(write=True) as transaction:
                for key, record in items:
                    if not transaction.put(key, record, append=True):
                        raise AssertionError(f"key {key!r} is out of order")
            return
        except lmdb.MapFullError:
            env.set_mapsize(2 * env.info()["map_size"])
