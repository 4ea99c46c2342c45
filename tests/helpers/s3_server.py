"""SeaweedFS in a network namespace that has only loopback, for the tests and the benchmarks."""

import json
import os
import pickle
import select
import shutil
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from s3_proxy import Proxy

DEADLINE = 60
PORT = 8333
KEY_ID, SECRET = "dummy-key-id", "dummy-secret-key"
INSTALLED = Path(__file__).parents[2] / ".venv-seaweedfs" / "bin"
IDENTITY = {
    "name": "tester",
    "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}],
    "actions": ["Admin", "Read", "Write", "List", "Tagging"],
}
# SeaweedFS puts socket files with fixed names in /tmp, so it gets its own. The shell is the
# first process of a PID namespace: when its input closes, it ends and takes the server along.
START = f"""
set -e
ip link set lo up
mount --bind "$0" /tmp
export WEED_MASTER_VOLUME_GROWTH_COPY_1=1
./weed server -dir=/tmp -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
    -master.electionTimeout=100ms -volume.max=1000 \
    -volume.minFreeSpace=0 -s3 -s3.port={PORT} -s3.port.iceberg=0 -s3.config=/tmp/s3.json >&2 &
echo ready
read -r _
"""


def find_weed():
    return shutil.which("weed", path=INSTALLED) or shutil.which("weed")


def client_environment(endpoint):
    """This process's variables, without any that could lead a client to a real account."""
    foreign = "AWS_", "S3_", "GOOGLE_", "AZURE_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"
    return {
        **{name: text for name, text in os.environ.items() if not name.upper().startswith(foreign)},
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class Server:
    """`enter` is the start of a command line that runs in the server's namespace."""

    endpoint = f"http://127.0.0.1:{PORT}"

    def __init__(self, folder):
        (folder / "s3.json").write_text(json.dumps({"identities": [IDENTITY]}))
        as_root = ["--map-root-user"] if os.geteuid() else []
        unshare = ["unshare", *as_root, "--net", "--mount", "--pid", "--kill-child"]
        self.log = folder / "log"
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [*unshare, "sh", "-c", START, folder],
                cwd=Path(find_weed()).parent,
                env=client_environment(self.endpoint),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        # To enter it any sooner would be to stay outside.
        assert self._process.stdout.readline() == b"ready\n", self.log.read_text()
        as_user = ["--user", "--preserve-credentials"] if as_root else []
        self.enter = ["nsenter", f"--target={self._process.pid}", *as_user, "--net"]
        self.tool = Inside(self, "Tool")

    def start_proxy(self):
        return Inside(self, "Proxy")

    def close(self):
        self.tool.close()
        self._process.communicate(timeout=DEADLINE)


class Inside:
    """Calls the methods of an object that lives in a process inside the namespace."""

    def __init__(self, server, kind):
        self._process = subprocess.Popen(
            [*server.enter, sys.executable, __file__, kind],
            env=client_environment(server.endpoint),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._call, name)

    def _call(self, name, *arguments, **keywords):
        pickle.dump((name, arguments, keywords), self._process.stdin)
        self._process.stdin.flush()
        assert select.select([self._process.stdout], [], [], 2 * DEADLINE)[0], f"{name} hangs"
        error, result = pickle.load(self._process.stdout)
        if error:
            raise RuntimeError(error)
        return result

    def close(self):
        self._process.kill()
        self._process.communicate(timeout=DEADLINE)


class Tool:
    """boto3, straight to the server. Its client's methods can be called too."""

    def __init__(self):
        import boto3

        self._client = boto3.client("s3")
        deadline = time.monotonic() + DEADLINE
        while True:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", PORT)):
                    break
            assert time.monotonic() < deadline, "SeaweedFS did not start"
            time.sleep(0.02)

    def __getattr__(self, name):
        return getattr(self._client, name)

    def make_bucket(self, bucket):
        """SeaweedFS 4.18 holds up all writes but the first until it is 15 s old, so wait here."""
        self._client.create_bucket(Bucket=bucket)
        for _ in range(2):
            self._client.put_object(Bucket=bucket, Key="first", Body=b"x")
        self._client.delete_object(Bucket=bucket, Key="first")

    def upload(self, path, bucket, key):
        path = Path(path)
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            self._client.upload_file(file, bucket, str(key / file.relative_to(path)))

    def read(self, bucket, key):
        return self._client.get_object(Bucket=bucket, Key=key)["Body"].read()

    def sizes(self, bucket, prefix):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return {item["Key"]: item["Size"] for page in pages for item in page.get("Contents", [])}


def serve(target):
    while sys.stdin.buffer.peek(1):
        name, arguments, keywords = pickle.load(sys.stdin.buffer)
        try:
            answer = None, getattr(target, name)(*arguments, **keywords)
        except Exception as error:
            answer = repr(error), None
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve(Proxy(PORT) if sys.argv[1] == "Proxy" else Tool())
