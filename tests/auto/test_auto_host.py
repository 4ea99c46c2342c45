"""A rank's share of the CPUs and the memory, in made-up containers."""

import os
from types import SimpleNamespace

import pytest

from zmqloader._base import cpus
from zmqloader._trainer.auto import host

MB = 1 << 20


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A function that puts this process on a machine with 64 CPUs, in a cgroup with these files."""

    def enter(membership="0::/", files=None, **variables):
        for name, text in {"membership": membership, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(cpus, "_CGROUPS", tmp_path)
        monkeypatch.setattr(cpus, "_OWN_CGROUPS", tmp_path / "membership")
        monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1 << 40))
        monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
        monkeypatch.setattr(os, "environ", variables)

    return enter


@pytest.mark.parametrize(
    ("variables", "share"),
    [
        ({}, 16),
        ({"WORLD_SIZE": "32", "LOCAL_WORLD_SIZE": "4"}, 4),
        ({"WORLD_SIZE": "32", "LOCAL_WORLD_SIZE": "1"}, 16),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x12),3"}, 4),
        ({"WORLD_SIZE": "32", "MASTER_ADDR": "127.0.0.1"}, 0.5),
        ({"WORLD_SIZE": "32", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 2),
    ],
)
def test_the_ranks_of_a_host_divide_its_cpu_quota(container, variables, share):
    container(files={"cpu.max": "1600000 100000"}, **variables)
    assert host.cpu_share() == share


def test_cpus_that_a_launcher_has_divided_are_not_divided_again(container, monkeypatch):
    container(LOCAL_WORLD_SIZE="8")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(64 if pid else 8)))
    assert host.cpu_share() == 8
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    assert host.cpu_share() == 1


@pytest.mark.parametrize(("used", "share"), [(600, 200), (1020, 0), (1090, -20)])
@pytest.mark.parametrize("version", [1, 2])
def test_the_ranks_of_a_host_divide_its_free_memory(container, version, used, share):
    """100 MB of what is used are cached files, and 100 MB are to stay free."""
    membership, limit, usage, stat, prefix = {
        1: ("4:memory:/a/b", "limit_in_bytes", "usage_in_bytes", "memory/a/memory.", "total_"),
        2: ("0::/a/b", "max", "current", "a/memory.", ""),
    }[version]
    cached = f"{prefix}active_file {30 * MB}\n{prefix}inactive_file {70 * MB}\nshmem 5"
    files = {stat + limit: 1000 * MB, stat + usage: used * MB, stat + "stat": cached}
    container(membership, files, LOCAL_WORLD_SIZE="2")
    assert host.memory_share() == pytest.approx(share * MB)
