"""Several hosts on this machine, cut off from every other network."""

import json
import sys
import tempfile

import pytest
from support import PROGRAMS, environment, in_container, need, ray_variables, run

SECONDS = 200
pytestmark = pytest.mark.timeout(SECONDS + 30)


def test_two_ranks_and_two_pools_on_four_hosts(tmp_path):
    need("tc")
    command = in_container([sys.executable, PROGRAMS / "four_hosts.py", tmp_path], alone=True)
    ranks = json.loads(run(command, seconds=SECONDS).stdout)
    for quiet, troubled in ranks:
        assert troubled == quiet
    assert len({*ranks[0][0], *ranks[1][0]}) == 120


def test_pools_on_ray_are_killed_restarted_and_scaled():
    with tempfile.TemporaryDirectory() as folder:  # short, as Ray keeps sockets in it
        program = [sys.executable, PROGRAMS / "on_ray.py", folder]
        settings = environment(**ray_variables(folder))
        done = run(in_container(program, "rw", alone=True), seconds=SECONDS, env=settings)
    assert {"restarted", "scaled", "lost a node"} <= set(done.stdout.splitlines())


def test_without_ray_the_remedy_is_named():
    code = "import sys; sys.modules['ray'] = None; import zmqloader.ray"
    assert "pip install 'zmqloader[ray]'" in run([sys.executable, "-c", code], check=False).stderr
