"""A distributed run that is killed resumes from its checkpoint, even on another world size."""

import json
import signal
import subprocess
import sys
from collections import Counter

import pytest
import torch
from packing import jpeg
from support import DEADLINE, PROGRAMS, assert_same, environment

from zmqloader import pack

pytestmark = pytest.mark.timeout(300)

LENGTH = 50  # 7 steps on two ranks


@pytest.fixture(autouse=True)
def store(tmp_path):
    samples = ({"image": jpeg(40, 30, n), "id": n} for n in range(LENGTH))
    pack(samples, tmp_path / "store", images=["image"])


def launch(folder, world_size, kill_at=None, **arguments):
    """Run the ranks until they finish or reach step `kill_at`, and return their checkpoint."""
    folder.mkdir(exist_ok=True)
    program, env = PROGRAMS / "resumable_rank.py", environment(GLOO_SOCKET_IFNAME="lo")
    ranks = [
        subprocess.Popen(
            [
                sys.executable,
                program,
                folder,
                *map(json.dumps, (r, world_size, kill_at, arguments)),
            ],
            env=env,
        )
        for r in range(world_size)
    ]
    try:
        codes = [rank.wait(2 * DEADLINE) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [0 if kill_at is None else -signal.SIGKILL] * world_size
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def test_a_killed_training_ends_with_the_same_weights(tmp_path, pool):
    whole = launch(tmp_path / "whole", 2, num_workers=2)
    killed = launch(tmp_path / "broken", 2, kill_at=10, num_workers=1)
    assert (killed["loader"]["epoch"], killed["loader"]["batches"]) == (1, 3)
    resumed = launch(tmp_path / "broken", 2, num_workers=3, pools=pool.address)
    assert_same(dict(resumed["model"]), dict(whole["model"]))
    assert not torch.equal(killed["model"]["module.1.bias"], whole["model"]["module.1.bias"])


def test_from_two_ranks_to_three(tmp_path):
    launch(tmp_path / "run", 2, kill_at=10, num_workers=1)
    launch(tmp_path / "run", 3)
    logs = [path.read_text().splitlines() for path in sorted((tmp_path / "run").glob("seen*"))]
    assert len(logs) == 3
    seen = Counter(line for log in logs for line in log)
    assert set(seen) == {f"{epoch} {id_}" for epoch in range(3) for id_ in range(LENGTH)}
    padding = Counter(line[0] for line, count in seen.items() for _ in range(count - 1))
    assert padding == {"1": -(LENGTH - 24) % 3, "2": -LENGTH % 3}
