import re

import pytest
from support import ZMQLOADER, environment, in_container, run
from test_frameworks import PROGRAMS, TWO_RANKS, run_offline

pytestmark = pytest.mark.timeout(400)


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_validation_loader_that_is_made_late_is_checked(tmp_path, framework):
    command = in_container([*ZMQLOADER, "check", PROGRAMS / "late_loaders.py", framework])
    env = environment(HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "huggingface"))
    done = run(command, check=False, cwd=tmp_path, env=env, seconds=360)
    assert done.returncode == 1, done.stdout + done.stderr
    assert re.findall(r"DataLoader of (\w+), |FINDING: (.*)", done.stdout) == [
        ("Training", ""),
        ("Validation", ""),
        ("", "NaN or infinite values, in sample['x']"),
    ]
    assert not list(tmp_path.glob("output/**/*.*"))


def test_a_loader_that_accelerate_rebuilds_passes(tmp_path):
    command = [*ZMQLOADER, "check", *TWO_RANKS, PROGRAMS / "with_accelerate.py"]
    report = run_offline(command, tmp_path).stdout
    assert re.search(r"with_accelerate.py:\d+, rebuilt by accelerate", report)
    assert report.endswith("Checked 1 loader: no findings.\n")
