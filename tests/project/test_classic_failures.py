"""examples/failures: DataLoader has each fault, and ZmqLoader does not."""

import re
import sys

import pytest
from support import ROOT, in_container, run

# An example imports torch many times over, which is slow on a busy machine.
pytestmark = pytest.mark.timeout(310)


def outcomes(example, shm="rw"):
    command = in_container([sys.executable, ROOT / "examples/failures" / example], shm)
    output = run(command, seconds=300).stdout
    return re.fullmatch(r"DataLoader +(.*)\nZmqLoader +(.*)\n", output, re.DOTALL).groups()


def test_too_many_open_files():
    theirs, ours = outcomes("too_many_open_files.py")
    assert re.match("FAILED.*(Too many open files|ancdata|Connection reset)", theirs)
    assert ours == "kept 3000 batches"


def test_small_shared_memory():
    theirs, ours = outcomes("small_shared_memory.py", shm="size=64m")
    assert re.match("FAILED.*(shared memory|Bus error|No space left)", theirs)
    assert ours == "every rank got its batches of 150 MB"


def test_nan_only_with_workers():
    theirs, ours = (
        line.split("workers: ")[1].split() for line in outcomes("nan_only_with_workers.py")
    )
    assert theirs[0] == theirs[1] != theirs[2]
    assert ours[0] == ours[1] == ours[2] != "nan"


def test_paging_file():
    theirs, ours = outcomes("paging_file.py")
    assert "imports torch" in theirs
    assert int(re.fullmatch(r".*without torch and takes (\d+) MB; .* torch.uint8", ours)[1]) < 80


def test_negative_strides():
    theirs, ours = outcomes("negative_strides.py")
    assert "negative" in theirs
    assert ours == "trained on flipped clips"
