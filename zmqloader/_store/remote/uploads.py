"""Writes a store's files to a bucket. Each function may be called again with the same effect."""

import errno
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from zmqloader._base.errors import StoreUnavailable
from zmqloader._store.byte_sources import FileChanged
from zmqloader._store.folders import ROOT_FILE
from zmqloader._store.remote.bucket import Bucket, Version, version_of
from zmqloader._store.remote.failures import Kind, TryAgain, failure_of
from zmqloader._store.remote.urls import Url

_PIECE_SIZE = 16 << 20
_MOST_PIECES = 9000  # S3 allows 10,000.
_PIECES_AT_ONCE = 4
_SLOWEST_RATE = 256 << 10  # bytes a second
_LARGEST_COPY = 4 << 30  # S3 copies up to 5 GB in one request.
_SECONDS_TO_COPY = 900
_WRITES = "zmqloader"  # The root's metadata lists the ids of its latest writes under this name.
_MOST_WRITES = 100

# It returns False once the process that asked has gone, and another may be rewriting its files.
IsWanted = Callable[[], bool]


def upload(bucket: Bucket, url: Url, path: bytes, is_wanted: IsWanted) -> None:
    size = os.path.getsize(path)
    piece_size = max(_PIECE_SIZE, size // _MOST_PIECES)

    def attempt() -> None:
        pieces = _pieces_of(path, piece_size, is_wanted)
        if size <= piece_size:
            bucket.client(_seconds_for(size)).put(url.key, b"".join(pieces), use_multipart=False)
        else:
            client = bucket.client(_seconds_for(piece_size * _PIECES_AT_ONCE))
            client.put(url.key, pieces, chunk_size=piece_size, max_concurrency=_PIECES_AT_ONCE)

    bucket.request(url, attempt)


def replace_root(
    bucket: Bucket, url: Url, path: bytes, expected: Any, write_id: str, is_wanted: IsWanted
) -> None:
    """Replace the root if it has the size and version `expected`, or else raise FileChanged.

    A put may have worked although it seemed to fail, and another writer may have built on it since.
    So each root lists the latest writes that led to it, and any doubt is settled by that list.
    """
    data = b"".join(_pieces_of(path, os.path.getsize(path) + 1, is_wanted))
    before: list[str] | None = None  # the list in the root that a put was sent to replace

    def attempt() -> None:
        nonlocal before
        found, writes = _look_at(bucket, url)
        if write_id in writes:
            return
        if found != expected:
            if before is not None and len(writes) >= _MOST_WRITES and not {*before} & {*writes}:
                raise StoreUnavailable(
                    f"cannot tell whether {url} was written, as a reply was lost and it has "
                    "changed many times since. Check the store before you try again."
                )
            raise FileChanged(f"{url} has been replaced")
        _check_wanted(is_wanted)
        before = writes
        attributes = {_WRITES: "-".join([write_id, *writes][:_MOST_WRITES])}
        mode: Any = "create"
        if found is not None:
            e_tag, version_id = found[1]
            mode = {"e_tag": e_tag, **({"version": version_id} if version_id else {})}
        try:
            client = bucket.client(_seconds_for(len(data)))
            client.put(url.key, data, mode=mode, attributes=attributes, use_multipart=False)
        except Exception as error:
            if failure_of(error).kind is Kind.CHANGED:
                raise TryAgain("the server keeps refusing a conditional write") from None
            raise

    bucket.request(url, attempt)


def copy_root(bucket: Bucket, folder: Url, name: str, expected: tuple[int, Version]) -> None:
    """Copy the root within the server, or raise FileChanged if it is not the one `expected`."""
    root, part = folder.child(ROOT_FILE), folder.child(name)
    if folder.scheme == "s3" and expected[0] > _LARGEST_COPY:
        _copy_in_pieces(bucket, root, part, expected[1])
        return
    # The client's copy takes no condition, so it gets the part's name only after a check.
    arriving = folder.child(f".{secrets.token_hex(4)}.arriving")
    try:
        bucket.request(root, lambda: bucket.client(_SECONDS_TO_COPY).copy(root.key, arriving.key))
        if bucket.request(root, lambda: _look_at(bucket, root))[0] != expected:
            raise FileChanged(f"{root} has been replaced")
        bucket.request(part, lambda: bucket.client(_SECONDS_TO_COPY).copy(arriving.key, part.key))
    except FileNotFoundError:
        raise FileChanged(f"{root} has been deleted") from None
    finally:
        with suppress(StoreUnavailable):
            bucket.remove(arriving)


def _copy_in_pieces(bucket: Bucket, root: Url, part: Url, version: Version) -> None:
    from boto3.s3.transfer import TransferConfig
    from botocore.exceptions import ClientError

    source, condition = {"Bucket": root.bucket, "Key": root.key}, {"CopySourceIfMatch": version[0]}
    config = TransferConfig(multipart_chunksize=_LARGEST_COPY // 16)
    try:
        bucket.aws.boto_client().copy(source, part.bucket, part.key, condition, Config=config)
    except ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status in (404, 412):
            raise FileChanged(f"{root} has been replaced") from None
        code = error.response["Error"]["Code"]
        raise StoreUnavailable(f"a request for {part} failed ({status} {code})") from None


def _look_at(bucket: Bucket, root: Url) -> tuple[tuple[int, Version] | None, list[str]]:
    """Return the root's size and version, or None if there is no root, and its latest writes."""
    try:
        reply = bucket.client().get(root.key, options={"head": True})
    except FileNotFoundError:
        return None, []
    writes = reply.attributes.get(_WRITES)
    return (reply.meta["size"], version_of(reply.meta)), writes.split("-") if writes else []


def _pieces_of(path: bytes, size: int, is_wanted: IsWanted) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while piece := file.read(size):
            _check_wanted(is_wanted)
            yield piece
    _check_wanted(is_wanted)


def _check_wanted(is_wanted: IsWanted) -> None:
    if not is_wanted():
        raise OSError(errno.ECANCELED, "the writer has gone")


def _seconds_for(size: int) -> int:
    """Return the time to allow for sending. It is a power of 2, so that few clients are made."""
    return 1 << (size // _SLOWEST_RATE).bit_length() >> 1
