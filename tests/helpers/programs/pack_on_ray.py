"""`pack --ray` on a cluster of two nodes. Run it in an empty folder, with only loopback."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np
import psutil
import ray
from gate import Gated
from killing import DEADLINE, checked_id, hidden
from packing import png, tar, write_files
from ray.cluster_utils import Cluster

from zmqloader._cli import main
from zmqloader._pack.cluster import coordinator

GATE = Path("gate").absolute()
NODE = {"num_cpus": 1, "object_store_memory": 80 << 20, "plasma_directory": sys.argv[1]}


def pack(*arguments):
    """Run the command in this process, and return what it prints."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            main.main(["pack", *arguments], standalone_mode=False)
        except click.ClickException as error:
            error.show()
    return output.getvalue()


def start(cluster, store):
    command = [sys.executable, "-m", "zmqloader", "pack", "in", store, "--allow-pickle", "--ray"]
    env = {**os.environ, "RAY_ADDRESS": cluster.address}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def wait_at_the_gate(count):
    deadline = time.monotonic() + DEADLINE
    while len(pids := os.listdir(GATE)) < count:
        assert time.monotonic() < deadline, f"gave up waiting for {count} task(s)"
        time.sleep(0.01)
    return [psutil.Process(int(pid)) for pid in pids]


def lose_a_node(cluster):
    GATE.mkdir()
    command = start(cluster, "store")
    wait_at_the_gate(1)
    node = cluster.add_node(**NODE)  # only now, or Ray might attach the command to it
    raylet = node.all_processes["raylet"][0].process.pid
    (task,) = (task for task in wait_at_the_gate(2) if task.ppid() == raylet)
    task.kill()
    cluster.remove_node(node, allow_graceful=False)
    assert checked_id("store") is None
    shutil.rmtree(GATE)
    output = command.communicate(timeout=DEADLINE)[0]
    assert "Wrote 96 samples" in output, output
    assert (checked_id("store"), hidden(".")) == (checked_id("quiet"), [])


def lose_the_command(cluster):
    cluster.wait_for_nodes(DEADLINE)  # or Ray might attach the command to the node that has died
    GATE.mkdir()
    command = start(cluster, "again")
    wait_at_the_gate(1)
    command.kill()
    command.communicate(timeout=DEADLINE)
    shutil.rmtree(GATE)
    np.save("in/01.npy", np.arange(5))  # in a finished slice, and not part of the input's id
    ray.init(cluster.address)
    output = pack("in", "again", "--allow-pickle", "--ray")
    assert "slice(s) that had been finished earlier" in output, output
    pack("in", "quiet", "--allow-pickle", "--overwrite")
    assert (checked_id("again"), hidden(".")) == (checked_id("quiet"), [])


def append_shards(store):
    """Several slices share each shard, and the labels are those of the store."""
    files = {f"{n}.png": png(n) for n in range(9)} | {f"{n}.cls": b"dog" for n in range(9)}
    write_files(Path("shards"), {"0.tar": tar(files), "1.tar": bytes(range(256)) * 40})
    write_files(Path("pets"), ["cat/0.png", "dog/1.png"])
    coordinator._FEWEST_SLICES = 6
    pack("pets", "here", "--overwrite"), pack("pets", store)
    for options, expected in (
        ([], "1 of 10 samples are bad:\n  1.tar"),
        (["--skip-bad"], f"Added 9 samples to {store}, leaving out 1."),
        (["--skip-bad"], "Added nothing"),
    ):
        pack("shards", "here", "--append", *options)
        output = pack("shards", store, "--append", "--ray", *options)
        assert expected in output, output
        assert (checked_id(store), hidden(".")) == (checked_id("here"), [])


def refuse_mistakes():
    before = checked_id("here")
    output = pack("in", "here", "--allow-pickle", "--append", "--ray")
    assert "has the field 'image', and none of the input does" in output, output
    for name in hidden("."):  # Another slice may have finished before the first.
        shutil.rmtree(name)
    os.chdir("pets")  # so that this path leads elsewhere for Ray's workers
    output = pack("/proc/self/cwd/cat", "../here", "--overwrite", "--skip-bad", "--ray")
    os.chdir("..")
    assert "0.png cannot be read. Every node must see the same input" in output, output
    assert (checked_id("here"), hidden(".")) == (before, [])


if __name__ == "__main__":
    os.mkdir("in")
    for number in range(96):
        gated = np.array([Gated(GATE, number)], object)
        np.save(f"in/{number:02}.npy", gated if number in (40, 64) else np.full(9, number))
    pack("in", "quiet", "--allow-pickle")
    cluster = Cluster()
    try:
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        cluster.add_node(include_dashboard=False, _system_config=quick, **NODE)
        lose_a_node(cluster)
        print("lost a node")
        lose_the_command(cluster)
        print("lost the command")
        append_shards(sys.argv[2])
        print("appended")
        refuse_mistakes()
    finally:
        ray.shutdown()
        cluster.shutdown()
