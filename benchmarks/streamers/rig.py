"""The S3 server and the proxy of benchmarks/streaming.py, and the runs of loaders against them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from streamers.workload import RUN_BYTES

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path.append(str(ROOT / "tests/helpers"))
from s3_server import Server, client_environment, find_weed  # noqa: E402

BUCKET = "bucket"
LONGEST_RUN_SECONDS = 300
PYTHONS = {
    "zmqloader": Path(sys.executable),
    "litdata": ROOT / ".venv-litdata/bin/python",
    "mosaic": ROOT / ".venv-mosaic/bin/python",
}
# No process and no shared memory outlives a run. The shell stays, to collect orphans' CPU time.
OWN_NAMESPACES = [
    *("unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c"),
    *('mount -t tmpfs tmpfs /dev/shm && "$@"; exit $?', "sh"),
]


class Run(NamedTuple):
    rate: float  # samples per second, from making the dataset to the last batch
    first: float  # seconds to the first batch
    fetched: float  # as a multiple of the store's size
    requests: int
    cpu: float  # the loader's, in seconds
    server_cpu: float  # the server's and the proxy's
    spread: float  # how many of the store's runs of RUN_BYTES a batch draws on


class Rig:
    def __init__(self, server: Server, proxy: Any, scratch: Path) -> None:
        self._server, self._proxy, self._scratch = server, proxy, scratch
        self._counts: dict[str, int] = {}  # by store
        self.sizes: dict[tuple[str, str], int] = {}  # by library and store

    def upload(self, library: str, counts: dict[str, int], photos: Path) -> None:
        """Write a library's stores with its own writer, and copy them to the server."""
        folder = self._scratch / library
        self._call(library, write=str(folder), photos=str(photos), counts=counts)
        self._counts.update(counts)
        self._server.tool.upload(folder, BUCKET, library)
        shutil.rmtree(folder)
        for store in counts:
            sizes = self._server.tool.sizes(BUCKET, f"{library}/{store}/")
            self.sizes[library, store] = sum(sizes.values())

    def run(self, library: str, variant: str, kind: str, store: str, seed: int) -> Run:
        """Read one epoch in a new process, with an empty cache."""
        count, size = self._counts[store], self.sizes[library, store]
        os.sync()
        self._proxy.clear()
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            (cache := Path(folder, "cache")).mkdir()
            path, before = Path(folder, "result"), self._server_cpu()
            self._call(
                library,
                kind=kind,
                variant=variant,
                seed=seed,
                count=count,
                run_length=round(RUN_BYTES * count / size),
                url=f"s3://{BUCKET}/{library}/{store}",
                cache=str(cache),
                result=str(path),
            )
            server_cpu, result = self._server_cpu() - before, json.loads(path.read_text())
        requests = self._proxy.requests()
        return Run(
            rate=count / result["seconds"],
            first=result["first"],
            fetched=sum(request.size for request in requests) / size,
            requests=len(requests),
            cpu=result["cpu"],
            server_cpu=server_cpu,
            spread=result["spread"],
        )

    def _server_cpu(self) -> float:
        """Between runs, this process has no other descendants than the server's and the proxy's."""
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(True))

    def _call(self, library: str, **task: Any) -> None:
        endpoint = self._proxy.endpoint()
        script = [PYTHONS[library], HERE / f"run_{library}.py", json.dumps(task)]
        with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as log:
            variables = {
                **client_environment(endpoint),
                **dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), home),
                "S3_ENDPOINT_URL": endpoint,  # Mosaic Streaming's name for it
                "OMP_NUM_THREADS": "1",  # Workers that are threads would each start more.
                "LITDATA_DISABLE_VERSION_CHECK": "1",
                "HF_HUB_OFFLINE": "1",  # Mosaic Streaming imports transformers.
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
            done = subprocess.run(
                [*self._server.enter, *OWN_NAMESPACES, *script],
                env=variables,
                cwd=home,
                stdout=log,
                stderr=log,
                timeout=LONGEST_RUN_SECONDS,
            )
            if done.returncode:
                log.seek(0)
                sys.exit(f"{library} failed at {task}:\n{log.read()[-4000:]}")


def missing_programs(libraries: set[str]) -> list[str]:
    pythons = [str(PYTHONS[library]) for library in libraries if not PYTHONS[library].exists()]
    return pythons + ["SeaweedFS"] * (not find_weed())


def version_of(library: str, package: str) -> str:
    code = f"from importlib.metadata import version; print(version({package!r}), end='')"
    return subprocess.check_output([PYTHONS[library], "-I", "-c", code], text=True)


@contextmanager
def open_rig(latency: float) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "server")).mkdir()
        with closing(Server(data)) as server, closing(server.start_proxy()) as proxy:
            server.tool.make_bucket(BUCKET)
            proxy.set(latency=latency)
            yield Rig(server, proxy, Path(folder))
