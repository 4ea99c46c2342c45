"""URLs, credentials and regions, and the errors about them."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from remote_stores import error_of, numbers_in, write_rows
from s3_server import KEY_ID, SECRET

from zmqloader import StoreDataset, StoreError
from zmqloader._store.remote import remove_remote_tree
from zmqloader._store.remote.urls import parse_url
from zmqloader._store.store import open_folder, open_store

NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


@pytest.fixture
def url(s3, tmp_path):
    write_rows(tmp_path / "a", range(3))
    return s3.upload(tmp_path / "a", "a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s3://id:hunter2@bucket/a", "must not hold credentials"),
        ("s3://id:hun/hunter2@bucket/a", "must not hold credentials"),
        ("s3://hunter2@bucket/a", "must not hold credentials"),
        ("s3://bucket/a?X-Amz-Signature=hunter2", "must not hold credentials"),
        ("az://container/a//b?sv=1&sig=hunter2", "must not hold credentials"),
        ("https://id:hunter2@host/a", "must start with s3://, gs:// or az://, and not with https"),
        ("s3:///a", "needs a bucket's name"),
        ("s3://bucket/a/../b", "cannot address"),
    ],
)
def test_bad_urls_are_refused_without_quoting_a_secret(text, message):
    with pytest.raises(StoreError, match=message) as caught:
        parse_url(text)
    assert "hunter2" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(StoreError, match=r"pip install 'zmqloader\[cloud\]'"):
        open_folder("s3://bucket/a")


def test_mistakes_are_reported_at_once_and_without_credentials(s3, url):
    def try_each():
        errors = [
            error_of(StoreDataset, "s3://no-such-bucket/a"),
            error_of(write_rows, "s3://no-such-bucket/a", [0]),
            error_of(StoreDataset, url.replace("//", f"//{KEY_ID}:{SECRET}@")),
            error_of(remove_remote_tree, "s3://bucket"),
            error_of(StoreDataset, f"{url}/data.mdb"),
        ]
        first = dict(os.environ)
        for changes in (
            {"AWS_SECRET_ACCESS_KEY": "wrong-secret"},
            {"AWS_ACCESS_KEY_ID": "wrong-key-id", "AWS_SESSION_TOKEN": "wrong-token"},
            {"AWS_ACCESS_KEY_ID": "wrong-key-id\n"},
            {"AWS_ENDPOINT_URL": "127.0.0.1:1"},
            NO_KEYS,
            {"AWS_PROFILE": "absent"},
            {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "ZMQLOADER_STORE_TIMEOUT": "0.2"},
        ):
            os.environ.clear()
            os.environ.update(first | changes)
            errors.append(error_of(StoreDataset, url))
        return errors

    errors = s3.call(try_each)
    expected = [
        "StoreUnavailable: the bucket no-such-bucket of s3://no-such-bucket/a/data.mdb does not",
        "StoreUnavailable: the bucket no-such-bucket of s3://no-such-bucket/a does not exist",
        "must not hold credentials",
        "is a whole bucket",
        f"Give its folder, {url}.",
        f"StoreUnavailable: access to {url}/data.mdb was refused (403 SignatureDoesNotMatch)",
        "was refused (403 Invalid",
        "$AWS_ACCESS_KEY_ID has a space, a line break",
        "the S3 endpoint must start with https:// or http://",
        "was refused (403 AccessDenied). No credentials were sent",
        "cannot get AWS credentials: The config profile (absent) could not be found",
        "(127.0.0.1:1: the connection was refused)",
    ]
    for wanted, error in zip(expected, errors, strict=True):
        assert wanted in error
        assert not any(secret in error for secret in (KEY_ID, SECRET, "wrong-"))
    assert len(s3.proxy.requests()) < 11


def test_a_profile_gives_the_endpoint_and_a_program_gives_the_keys(s3, url, tmp_path):
    def read():
        del os.environ["AWS_ENDPOINT_URL"], os.environ["AWS_ALLOW_HTTP"]
        return numbers_in(url)

    keys = {"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET}
    (tmp_path / "keys").write_text(json.dumps(keys))
    (tmp_path / "config").write_text(
        f"[profile lab]\nendpoint_url = {s3.endpoint}\ncredential_process = cat {tmp_path}/keys\n"
    )
    env = {**NO_KEYS, "AWS_PROFILE": "lab", "AWS_CONFIG_FILE": str(tmp_path / "config")}
    assert s3.call(read, env=env) == [0, 1, 2]


def test_keys_that_a_tool_has_renewed_in_their_file_are_picked_up(s3, tmp_path):
    def read(data):
        accepted = ["first"]
        os.environ["AWS_ENDPOINT_URL"] = start_server(data, [], accepted)
        keys.write_text("[default]\naws_access_key_id = first\naws_secret_access_key = x\n")
        store = open_store("s3://private/a")
        keys.write_text(keys.read_text().replace("first", "second"))
        accepted[0] = "second"
        return numbers_in(store, [100])

    write_rows(tmp_path / "a", range(200))
    keys = tmp_path / "keys"
    env = {**NO_KEYS, "AWS_SHARED_CREDENTIALS_FILE": str(keys), "AWS_REGION": "eu-north-1"}
    assert s3.call(read, (tmp_path / "a/data.mdb").read_bytes(), env=env) == [100]


def test_a_store_keeps_the_settings_that_it_was_opened_with(s3, tmp_path):
    def read_in_a_fork(url):
        store = open_store(url)
        os.environ["AWS_SECRET_ACCESS_KEY"] = "another"
        if not (pid := os.fork()):
            os._exit(numbers_in(store, [200])[0])
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    write_rows(tmp_path / "a", range(600))
    assert s3.call(read_in_a_fork, s3.upload(tmp_path / "a", "a")) == 200


def start_server(data, seen, key_ids=(KEY_ID,)):
    """Start a server that has these bytes at every path, and that is in the region eu-north-1."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            signature = self.headers.get("Authorization")
            seen.append(signature and signature.split("/")[2])
            status, body, headers = 301, b"", {"x-amz-bucket-region": "eu-north-1"}
            if signature and not any(f"={key_id}/" in signature for key_id in key_ids):
                status, body = 400, b"<Error><Code>ExpiredToken</Code></Error>"
            elif self.command == "GET" and seen[-1] in (None, "eu-north-1"):
                start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                status, body = 206, data[start : last + 1]
                headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(data)}"
                headers |= {"ETag": '"1"', "Last-Modified": self.date_time_string(0)}
            self.send_response(200 if self.command == "HEAD" else status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_GET

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def test_a_public_bucket_and_one_in_another_region(s3, tmp_path):
    def read(data):
        regions, last = [], []
        os.environ["AWS_ENDPOINT_URL"] = start_server(data, regions)
        for changes in {}, {"AWS_SKIP_SIGNATURE": "true"}, {"AWS_SKIP_SIGNATURE": "0", **NO_KEYS}:
            os.environ.update(changes)
            assert numbers_in("s3://public/a") == [0, 1, 2]
            last.append(regions[-1])
        return regions[0], last

    write_rows(tmp_path / "a", range(3))
    data = (tmp_path / "a/data.mdb").read_bytes()
    assert s3.call(read, data) == ("us-east-1", ["eu-north-1", None, None])
