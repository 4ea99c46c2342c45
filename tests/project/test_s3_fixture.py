"""The tests of remote stores prove little unless the server and its proxy do what they say."""

import random
import socket

import pytest

DATA = random.Random(0).randbytes(3_000_000)


def try_each(bucket, key, count):
    import boto3
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1})
    client = boto3.client("s3", config=config)
    stranger = boto3.client("s3", aws_access_key_id="dummy-key-id", aws_secret_access_key="wrong")
    outcomes = []
    for asker in [client] * count + [stranger]:
        try:
            reply = asker.get_object(Bucket=bucket, Key=key, Range="bytes=1-2000000")
            outcomes.append(reply["Body"].read())
        except Exception as error:
            outcomes.append(str(error))
    client.put_object(Bucket=bucket, Key=f"{key}.copy", Body=outcomes[-2])
    return outcomes, [name for _, name in socket.if_nameindex()]


def test_the_proxy_spoils_and_counts_and_the_server_checks_keys(s3):
    s3.write("file", DATA)
    faults = dict.fromkeys(["slow_down", "too_many", "reset", "cut", "short", "damage"], 1 / 6)
    s3.proxy.set(**faults, in_a_row=None, limit=120, seed=1)
    (*spoilt, whole, refused), interfaces = s3.call(try_each, s3.bucket, s3.key("file"), 121)

    assert whole == DATA[1:2_000_001] == s3.read("file.copy")
    assert whole not in spoilt
    assert "SignatureDoesNotMatch" in refused
    assert not {name for name in interfaces if name.startswith(("eth", "en", "wl"))}
    seen = s3.faults()
    assert seen.keys() == faults.keys()
    assert s3.fetched() == 1_000_000 * (seen["cut"] + seen["short"] + 2 * seen["damage"] + 2)
    assert s3.sizes() == {"file": len(DATA), "file.copy": len(whole)}


def test_the_server_honours_conditional_puts(s3):
    def put(body, **condition):
        return s3.tool.put_object(Bucket=s3.bucket, Key=s3.key("file"), Body=body, **condition)

    first = put(b"first", IfNoneMatch="*")["ETag"]
    put(b"second", IfMatch=first)
    for condition in {"IfNoneMatch": "*"}, {"IfMatch": first}:
        with pytest.raises(RuntimeError, match="PreconditionFailed"):
            put(b"third", **condition)
    assert s3.read("file") == b"second"
