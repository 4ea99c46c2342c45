import sys

import pytest
from test_frameworks import PROGRAMS, TWO_RANKS, assert_sharded, run_offline


@pytest.mark.timeout(400)
@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_every_sample_comes_once_in_an_epoch(tmp_path, framework):
    command = [sys.executable, *TWO_RANKS, PROGRAMS / "with_our_samplers.py", framework]
    run_offline(command, tmp_path)
    assert_sharded(tmp_path)
