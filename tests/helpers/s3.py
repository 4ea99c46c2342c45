"""The `s3` fixture: a real S3 server, which only processes in its network namespace can reach.

Each test process starts one server. Each test gets its own prefix, proxy and home for caches.
The test's own process is outside the namespace, so it must never open a URL itself.

Objects, through boto3 and not through the proxy:

    s3.url("a.lmdb")                "s3://bucket/this-test/a.lmdb"; also s3.bucket, s3.key(name)
    s3.upload(path, "a.lmdb")       copies a file or a folder, and returns its URL
    s3.read(name), s3.write(name, data), s3.delete(name)
    s3.sizes("a.lmdb")              {"data.mdb": 8192, ...}
    s3.tool.head_object(...)        any other method of boto3's client

Clients, inside the namespace, with dummy keys that the server checks, and through the proxy.
`env={"AWS_SECRET_ACCESS_KEY": "wrong"}` changes variables. Other keywords are `support.run`'s.

    s3.cli("info", url), s3.cli_error("info", url), s3.run(command)
    s3.script(source, *arguments)   runs Python source, and returns the finished process
    s3.call(function, *arguments)   runs a function in a new interpreter and returns its result.
                                    It may be a closure, and may assert. Its module goes by value.
    s3.start(command, **options)    a Popen, killed after the test
    s3.start_pool(*options)         a `support.Pool`, stopped after the test
    s3.enter, s3.environment()      the start of a command line and the variables, for the rest

The proxy:

    s3.proxy.set(latency=0.03, slow_down=0.1, cut=0.1, seed=1)   replaces all earlier settings
    s3.proxy.requests()             a list of `s3_proxy.Request`; s3.proxy.clear() empties it
    s3.fetched()                    the bytes in the bodies of successful GET replies
    s3.faults()                     a Counter of the faults that have happened

Each fault is given as the share of requests that meet it:

    slow_down, too_many   503 SlowDown or 429, without asking the server
    stall, reset          no reply until the client hangs up, or a TCP reset
    lose_reply            the server does the work, and the client gets a TCP reset
    cut, stall_body       half of a GET's body, and then the connection closes or stays silent
    short                 half of a GET's body, with a Content-Length that agrees
    damage                one wrong byte in the middle of a GET's body

`match` is a regular expression that "METHOD /bucket/key" must contain to meet a fault. One request
fails at most `in_a_row` times running (2, or None for no end). `limit` bounds all faults together.
"""

import inspect
import itertools
import pickle
import subprocess
import zlib
from collections import Counter
from contextlib import ExitStack, closing

import cloudpickle
import pytest
from s3_server import Server, client_environment, find_weed
from support import DEADLINE, HELPERS, ZMQLOADER, Pool, lacking, need, run, unshare, write_script

BUCKET = "bucket"
CALL = """
import pickle, sys, cloudpickle
with open(sys.argv[1], "rb") as file:
    function, arguments = pickle.load(file)
result = function(*arguments)
with open(sys.argv[1], "wb") as file:
    cloudpickle.dump(result, file)
"""
_numbers = itertools.count()


class S3:
    """One test's view of the server."""

    bucket = BUCKET

    def __init__(self, server, test, folder, cleanup):
        self.enter, self.tool = server.enter, server.tool
        self.proxy = cleanup.enter_context(closing(server.start_proxy()))
        self.endpoint = self.proxy.endpoint()
        self._folder, self._cleanup = folder, cleanup
        # The proxy's faults depend on the key, so the key must not depend on the tests' order.
        self._prefix = f"test{zlib.crc32(test.encode())}"

    def key(self, name):
        return f"{self._prefix}/{name}"

    def url(self, name):
        return f"s3://{BUCKET}/{self.key(name)}"

    def upload(self, path, name):
        self.tool.upload(path, BUCKET, self.key(name))
        return self.url(name)

    def read(self, name):
        return self.tool.read(BUCKET, self.key(name))

    def write(self, name, data):
        self.tool.put_object(Bucket=BUCKET, Key=self.key(name), Body=data)

    def delete(self, name):
        self.tool.delete_object(Bucket=BUCKET, Key=self.key(name))

    def sizes(self, name=""):
        prefix = self.key(name).rstrip("/") + "/"
        return {key[len(prefix) :]: size for key, size in self.tool.sizes(BUCKET, prefix).items()}

    def fetched(self):
        requests = self.proxy.requests()
        return sum(r.size for r in requests if r.method == "GET" and r.status in (200, 206))

    def faults(self):
        return Counter(request.fault for request in self.proxy.requests() if request.fault)

    def environment(self, **changes):
        ours = {"PYTHONPATH": str(HELPERS), "XDG_CACHE_HOME": str(self._folder / "cache")}
        return {**client_environment(self.endpoint), **ours, **changes}

    def run(self, command, *, env=None, **options):
        return run([*self.enter, *command], env=self.environment(**env or {}), **options)

    def cli(self, *arguments, **options):
        return self.run([*ZMQLOADER, *arguments], **options)

    def cli_error(self, *arguments, **options):
        done = self.cli(*arguments, check=False, **options)
        assert done.returncode != 0
        assert "Traceback" not in done.stderr
        return done.stderr

    def script(self, source, *arguments, **options):
        command = write_script(self._folder, source, f"script{next(_numbers)}.py")
        return self.run([*command, *arguments], **options)

    def call(self, function, *arguments, **options):
        path, module = self._folder / f"call{next(_numbers)}", inspect.getmodule(function)
        with ExitStack() as stack:
            if module.__name__.startswith("test_"):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            path.write_bytes(cloudpickle.dumps((function, arguments)))
        self.script(CALL, path, **options)
        return pickle.loads(path.read_bytes())

    def start(self, command, *, env=None, **options):
        command = [*self.enter, *map(str, command)]
        process = subprocess.Popen(command, env=self.environment(**env or {}), **options)
        self._cleanup.callback(process.wait, DEADLINE)
        self._cleanup.callback(process.kill)
        return process

    def start_pool(self, *options, env=None, **keywords):
        log, env = self._folder / f"pool{next(_numbers)}.log", self.environment(**env or {})
        pool = Pool(log, *options, env=env, prefix=self.enter, **keywords)
        self._cleanup.callback(pool.stop)
        return pool


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not find_weed():
        lacking("needs SeaweedFS, which `make test` installs with micromamba")
    for tool in "ip", "mount", "nsenter":
        need(tool)
    unshare("--net", "--mount", "--pid", "--kill-child")
    with closing(Server(tmp_path_factory.mktemp("seaweedfs"))) as server:
        server.tool.make_bucket(BUCKET)
        yield server


@pytest.fixture
def s3(s3_server, tmp_path_factory, request):
    with ExitStack() as cleanup:
        yield S3(s3_server, request.node.nodeid, tmp_path_factory.mktemp("s3"), cleanup)
