import math
import re
import socket

import pytest
from support import ZMQLOADER, cli, in_container, run

from zmqloader._base import cpus
from zmqloader._cli.doctor import check_cpus
from zmqloader._cli.serve import serve


def test_in_a_tight_container_it_gives_remedies_and_the_transport_works():
    limited = ["sh", "-c", 'ulimit -n 256 && ulimit -l 64 && exec "$@"', "sh", *ZMQLOADER, "doctor"]
    output = run(in_container(limited, "size=64m")).stdout
    for pattern in (
        r"note +/dev/shm +only 64.0 MiB free.*\n.*--shm-size",
        r"note +open files +up to 256.*\n.*ulimit -n",
        r"note +locked memory +up to 64 KiB.*\n.*memlock=-1",
        r"ok +transport +two local workers delivered 32 batches intact",
        r"note +NCCL +uses /dev/shm.*\n.*--shm-size=1g",
        r"\w+ +CUDA ",
    ):
        assert re.search(pattern, output), output


def test_pools_that_answer_and_pools_that_do_not(pool):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        silent = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        done = cli("doctor", "--pool", pool.address, "--pool", silent, check=False)
    assert done.returncode == 1
    assert re.search(rf"ok +pool +{pool.address} accepts our key, and has 2 workers", done.stdout)
    assert re.search(rf"FAIL +pool .*{silent}.*\n.*zmqloader serve", done.stdout)


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 0.5),
        (
            "3:cpuset:/x\n2:cpu,cpuacct:/docker/abc",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_default_worker_counts_respect_the_cpu_quota(
    tmp_path, monkeypatch, membership, files, quota
):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpus, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cpus, "_OWN_CGROUPS", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert cpus.cpu_quota() == quota
    assert serve.make_context("serve", []).params["workers"] == math.ceil(min(64, quota))
    (finding,) = check_cpus()
    assert (f"quota is {quota:g}" in finding.text) == (quota < 64)
