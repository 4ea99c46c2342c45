"""How `make gpu-report` keeps to its time and finds faults. tests/integration rehearses it all."""

import importlib.metadata
import sys
import time
import types

import numpy as np
import psutil
import pytest
from support import DEADLINE, ROOT, run, wait_until, write_script
from torch.utils.data import DataLoader


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for name in "BENCHMARK_DEADLINE", "BENCHMARK_REPEATS_DEADLINE":
        monkeypatch.setenv(name, "inf")
    return importlib.import_module


@pytest.mark.parametrize(
    ("first", "repeats", "made"),
    [("inf", "inf", "ababab"), ("99", "35", "aba"), ("99", "0", "ab"), ("0", "0", "a")],
)
def test_a_deadline_leaves_out_whole_runs(benchmark_module, monkeypatch, first, repeats, made):
    budget, rows = benchmark_module("budget"), []
    monkeypatch.setattr(budget, "time", types.SimpleNamespace(time=lambda: 10 * len(rows)))
    monkeypatch.setenv(budget.DEADLINE, first)
    monkeypatch.setenv(budget.REPEATS_DEADLINE, repeats)
    for row in budget.turns("ab", 3):
        rows.append(row)
    assert "".join(rows) == made


def test_a_benchmark_that_overruns_is_stopped_with_its_children(benchmark_module, tmp_path):
    gpu_report, marker = benchmark_module("gpu_report"), str(tmp_path / "child")
    source = f"""
        import subprocess, sys
        code = "import time; time.sleep({2 * DEADLINE})"
        subprocess.run([sys.executable, "-c", code, {marker!r}])
    """
    line = write_script(tmp_path, source)
    assert gpu_report.run_until(time.time() + 1, {"scaling.py": line}) == ([], ["scaling.py"])
    wait_until(
        lambda: all(
            marker not in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])
        ),
        "its child has gone",
    )
    with pytest.raises(SystemExit, match=r"time ran out in gpu_training\.py.*nothing was written"):
        gpu_report.run_until(time.time(), {"gpu_training.py": line})


def test_the_check_of_bytes_finds_one_wrong_byte(benchmark_module):
    gpu_bytes = benchmark_module("gpu_bytes")
    dataset = gpu_bytes.Words(16, np.arange(100, dtype=np.int32))
    checker = gpu_bytes.Checker("cpu", matrix_size=4, delay=0)
    batches = list(DataLoader(dataset, gpu_bytes.BATCH_SIZE))
    assert checker.count(batches, dataset) == (16 * 408, 0)
    batches[1][0][7, 99] ^= 1 << 24
    assert checker.count(batches, dataset) == (16 * 408, 1)


def test_a_bare_python_is_told_all_that_it_lacks():
    command = [sys.executable, "-S", ROOT / "benchmarks/gpu_report.py"]
    done = run(command, check=False, env={"PATH": ""})
    assert done.returncode == 1 and "Traceback" not in done.stderr
    for words in "has no torch.", "has no torchvision.", "has no pytest.", "jpegtran":
        assert words in done.stderr


def test_a_dependency_that_is_absent_or_old_is_named(benchmark_module, monkeypatch):
    gpu_needs, version = benchmark_module("gpu_needs"), importlib.metadata.version
    changes = {"lmdb": lambda: "1.0", "pyzmq": lambda: version("not-installed")}
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: changes.get(name, lambda: version(name))()
    )
    assert [name.partition(">=")[0] for name in gpu_needs.unmet_dependencies()] == list(changes)
