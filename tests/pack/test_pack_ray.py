"""These tests cover `pack --ray`, on a real cluster that is cut off from every other network."""

import sys
import tempfile

import pytest
from killing import fail, hidden
from packing import write_files
from support import PROGRAMS, ZMQLOADER, environment, in_container, ray_variables, run, unshare

SECONDS = 200


@pytest.mark.timeout(SECONDS + 30)
def test_a_pack_outlives_a_node_and_goes_on_after_its_command_is_killed(s3, tmp_path):
    with tempfile.TemporaryDirectory() as folder:  # short, as Ray keeps sockets in it
        program = [sys.executable, PROGRAMS / "pack_on_ray.py", folder, s3.url("grown")]
        # It shares the S3 server's network, and all that it starts ends with it.
        command = [*unshare("--pid", "--kill-child", "--mount-proc"), *program]
        done = s3.run(command, seconds=SECONDS, env=ray_variables(folder), cwd=tmp_path)
    assert {"lost a node", "lost the command", "appended"} <= set(done.stdout.splitlines())
    assert {name.partition("/")[0] for name in s3.sizes()} == {"grown"}


def test_without_a_cluster_none_is_started(tmp_path):
    write_files(tmp_path, ["in/0.png"])
    settings = environment(**ray_variables(tmp_path), RAY_ADDRESS="")
    command = in_container([*ZMQLOADER, "pack", "in", "store", "--ray"], alone=True)
    assert "found no Ray cluster" in run(command, check=False, env=settings, cwd=tmp_path).stderr
    assert hidden(tmp_path) == []


def test_without_ray_the_remedy_is_named(tmp_path):
    write_files(tmp_path, ["in/0.png"])
    arguments = "pack", tmp_path / "in", tmp_path / "store", "--ray"
    assert "'zmqloader[ray]'" in fail(*arguments, prepare=lambda: sys.modules.update(ray=None))
