"""Runs `zmqloader check` on programs that have planted faults, and on ones that have none."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from packing import jpeg, write_files
from support import (
    ROOT,
    ZMQLOADER,
    cli,
    environment,
    in_container,
    is_alive,
    run,
    wait_until,
    write_script,
)

PROGRAMS = Path(__file__).with_name("programs")

# For each dataset of planted.py: its findings, and some words that the report must have.
PLANTED = {
    "CopiedGenerator": (
        [f"draws repeat between {what}, in sample['x']" for what in ("workers", "epochs")],
        "the generator dataset.rng",
    ),
    "SeededByWorkerId": (["draws repeat between epochs, in sample['x']"], "worker_init_fn gives"),
    "ConstantSeed": (["draws repeat in every batch"], "torch's global generator"),
    "Unseeded": (["samples differ between two runs with the same seed, in sample['x']"], "clock"),
    "ByWorkerCount": (["samples depend on the worker count, in sample['x']"], "get_worker_info"),
    "ByWorkerId": (["samples depend on the worker count, in sample['x']"], "get_worker_info"),
    "ByWorkerIdWhenSeeded": (["samples depend on the worker count, in sample['x']"], '"batch"'),
    "InPlace": (["samples depend on what was read before, in sample['x']"], "in place"),
    "Counting": (["samples depend on what was read before, in sample['x']"], "a counter"),
    "WrappedIndex": (["samples come twice, in sample['label'], sample['x']"], "18 of the 48"),
    "ReusedWithLabel": (["samples come twice, in sample['x']"], "overwrites it"),
    "OverlappingBatches": (["indices come twice in an epoch"], "45 indices only 41"),
    "Nan": (["NaN or infinite values, in sample['x']"], "at index 37"),
    "NanInCollate": (["NaN or infinite values, in batch['mean']"], "collate_fn divides"),
    "Black": (["constant samples, in sample['resized_pose']"], "a cast"),
    "Placeholders": (["blank samples, in sample['x']"], "12 of the 48"),
    "Raising": (["making a batch fails"], "the sample at index 47"),
    "Unsharded": (["samples come twice, in sample['id']"], "its own part"),
    "UnshardedWithoutIds": (["samples come twice, in sample[1]"], "same order"),
    "LosesTheRemainder": (["samples depend on the worker count"], "40 samples with 2 workers"),
    "ScaledByWorkers": (["samples depend on the worker count, in sample[1]"], "get_worker_info"),
    "StreamWithGenerator": (
        [f"draws repeat between {what}, in sample[1]" for what in ("workers", "epochs")],
        ".rng starts from the same state",
    ),
    "UsedUp": (["the second epoch is empty"], "one iterator"),
    "ReusedBuffer": (["samples come twice, in sample"], "overwrites it"),
}


def check(folder, *arguments):
    """Run the command with /dev/shm read-only."""
    command = in_container([*ZMQLOADER, "check", *arguments])
    env = environment(GLOO_SOCKET_IFNAME="lo")
    return run(command, check=False, cwd=folder, env=env, seconds=110)


def sections(report):
    """Return the report's text on each loader, by the name of its dataset's class."""
    return {
        found[1]: found[0] for found in re.finditer(r"(?m)^\w+ of (\w+), .*\n(  .*\n)+", report)
    }


def test_it_finds_each_planted_fault_and_no_other(tmp_path):
    done = check(tmp_path, script := PROGRAMS / "planted.py")
    assert done.returncode == 1, done.stderr
    loaders, lines = sections(done.stdout), script.read_text().splitlines()
    findings = {name: re.findall(r"FINDING: (.*)", text) for name, text in loaders.items()}
    assert findings == {name: expected for name, (expected, _) in PLANTED.items()}
    for name, (_, words) in PLANTED.items():
        assert words in " ".join(loaders[name].split())
        assert f"({name}()" in lines[int(re.search(r"planted.py:(\d+)", loaders[name])[1]) - 1]


def test_what_is_normal_passes_and_the_program_is_stopped_without_a_trace(tmp_path):
    done = check(tmp_path, PROGRAMS / "normal.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("Checked 17 loaders: no findings.\n")
    assert "Note: a pool cannot take this dataset" in sections(done.stdout)["Connected"]
    assert re.findall(r"normal.py:\d+ calls np.random.default_rng\((\d+)", done.stdout) == ["42"]
    assert "depend on" not in sections(done.stdout)["Piped"]
    assert not (tmp_path / "saved").exists()
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_the_options_of_run_apply(tmp_path, pool):
    source = """
        import itertools, sqlite3
        import numpy as np
        from torch.utils.data import DataLoader

        class OwnGenerator:
            rng = np.random.default_rng(0)
            def __len__(self):
                return 16
            def __getitem__(self, index):
                return self.rng.random()

        class Connected(OwnGenerator):
            def __init__(self):
                self.connection = sqlite3.connect(":memory:")

        unread = DataLoader(Connected(), 4, num_workers=2)
        for batch in DataLoader(OwnGenerator(), 4, sampler=itertools.count(), num_workers=2):
            pass
    """
    write_script(tmp_path, source)
    options = ["--seeding", "batch", "--pools", pool.address]
    before = pool.status()["batches"]
    done = cli("check", *options, "-m", "script", cwd=tmp_path, check=False)
    assert done.returncode == 1, done.stderr
    assert re.findall(r"FINDING: (.*)", done.stdout) == ["a pool cannot take this dataset"]
    assert ".connection cannot be pickled" in sections(done.stdout)["Connected"]
    assert "after it had read 200 batches without training" in done.stdout
    assert "NOT CHECKED: the program had not begun to train" in done.stdout
    assert pool.status()["batches"] > before + 200


def test_a_dataset_that_hangs_and_a_program_that_fails_are_no_pass(tmp_path):
    source = """
        import queue, threading, time
        from torch.utils.data import DataLoader
        from zmqloader._check import events

        class Hanging:
            def __len__(self):
                return 4
            def __getitem__(self, index):
                time.sleep(1000)

        class FedByThread(Hanging):
            items = queue.Queue(1)
            def __getitem__(self, index):
                return self.items.get()

        fill = lambda: [FedByThread.items.put(number) for number in range(4)]
        threading.Thread(target=fill, daemon=True).start()
        assert len(list(DataLoader(FedByThread()))) == 4
        events.LOADER_SECONDS = 1
        loader = DataLoader(Hanging())
        raise SystemExit(1)
    """
    done = check(tmp_path, *write_script(tmp_path, source))
    assert done.returncode == 3
    assert "NOT CHECKED: it took over 1 s" in sections(done.stdout)["Hanging"]
    assert "NOT CHECKED: it waits for another thread" in sections(done.stdout)["FedByThread"]
    assert "The program failed: it exited with status 1" in done.stdout


def test_no_loader_or_no_program_is_no_pass(tmp_path):
    done = cli("check", sys.executable, "-c", "pass", check=False)
    assert (done.returncode, "No loader was found" in done.stdout) == (3, True)
    done = cli("check", tmp_path / "missing.py", check=False)
    assert (done.returncode, "neither a script nor a command" in done.stderr) == (3, True)


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_the_program_ends_with_the_command(tmp_path, how):
    script = write_script(
        tmp_path, "import os, time; print(os.getpid(), flush=True); time.sleep(99)"
    )
    command = [*ZMQLOADER, "check", *script]
    env = environment(TMPDIR=str(tmp_path))
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as checker:
        program = psutil.Process(int(checker.stdout.readline()))
        getattr(checker, how)()
    wait_until(lambda: not is_alive(program), "the program has ended")


def test_the_ddp_example_passes_under_torchrun_and_saves_nothing(tmp_path):
    write_files(tmp_path, {f"photos/{n % 2}/{n}.jpg": jpeg(64, 48, n) for n in range(12)})
    cli("pack", "photos", "store", cwd=tmp_path)
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    options = ["store", "--val=store", "--size=32", "--workers=2", "--checkpoint=last.pt"]
    done = check(tmp_path, *torchrun, ROOT / "examples/train_ddp.py", *options, "--save-every=1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("Checked 2 loaders: no findings.\n")
    assert not list(tmp_path.glob("last.pt*"))
