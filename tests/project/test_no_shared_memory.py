"""The first promise, checked with strace, and with /dev/shm mounted read-only."""

import json
import re
import sys

import numpy as np
import pytest
from support import PROGRAMS, ROOT, environment, in_container, need, run, write_script

FORBIDDEN = re.compile(r".*(/dev/shm|SCM_RIGHTS|shmget|memfd_create).*")


def traced(command, log):
    need("strace")
    calls = (
        "?open,openat,?creat,linkat,?link,mknodat,connect,bind,sendmsg,sendmmsg,%ipc,memfd_create"
    )
    return ["strace", "--follow-forks", "--seccomp-bpf", f"--trace={calls}", "-o", log, *command]


@pytest.mark.parametrize("placement", ["local", "pool"])
def test_two_rank_ddp(tmp_path, placement):
    ids = np.arange(50)
    np.savez(tmp_path / "data.npz", id=ids, x=np.repeat(ids[:, None], 20_000, 1).astype("f4"))
    script = f"""
        import json, subprocess, sys
        from pathlib import Path
        from support import Pool, cli

        folder = Path("{tmp_path}")
        cli("pack", folder / "data.npz", folder / "store")
        pool = Pool(folder / "pool.log") if {placement == "pool"} else None
        arguments = json.dumps({{"pools": [pool.address]}} if pool else {{"num_workers": 2}})
        ranks = [
            subprocess.Popen([sys.executable, "{PROGRAMS}/ddp_rank.py", folder, rank, arguments])
            for rank in "01"
        ]
        try:
            assert [rank.wait(90) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
            if pool:
                pool.stop()
    """
    command = in_container(traced(write_script(tmp_path, script), tmp_path / "trace"))
    run(command, seconds=110, env=environment(GLOO_SOCKET_IFNAME="lo"))

    trace = (tmp_path / "trace").read_text()
    assert re.search(r'connect\(.*@"zmqloader-', trace), "the workers were not traced"
    assert not FORBIDDEN.search(trace)
    reports = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    for report in reports:
        assert report["seen"] == report["expected"]
    assert sorted(reports[0]["seen"] + reports[1]["seen"]) == sorted([*ids, *ids])
    assert not set(reports[0]["draws"]) & set(reports[1]["draws"])


def test_the_same_trace_catches_dataloader(tmp_path):
    script = """
        from torch.utils.data import DataLoader
        list(DataLoader(range(2), num_workers=1, multiprocessing_context="fork"))
    """
    run(in_container(traced(write_script(tmp_path, script), tmp_path / "trace"), shm="rw"))
    assert {"/dev/shm", "SCM_RIGHTS"} <= set(FORBIDDEN.findall((tmp_path / "trace").read_text()))


def test_the_demo_learns():
    output = run(in_container([sys.executable, ROOT / "examples/demo.py"]), seconds=110).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+) +[\d,]+ samples/s", output)]
    assert losses[-1] < losses[0] / 2
