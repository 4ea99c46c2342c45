"""Runs one scenario with DataLoader and then with ZmqLoader, each in a process of its own."""

import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial

from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

# With a timeout, as DataLoader waits for ever when a worker cannot send its batch.
LOADERS = {"DataLoader": partial(DataLoader, timeout=12), "ZmqLoader": ZmqLoader}


def side_by_side(scenario: Callable[[Callable[..., DataLoader]], str], **theirs: object) -> None:
    """`theirs` are further arguments for DataLoader."""
    if len(sys.argv) > 1:
        name = sys.argv[1]
        print(scenario(partial(LOADERS[name], **(theirs if name == "DataLoader" else {}))))
        return
    for name in LOADERS:
        done = subprocess.run([sys.executable, sys.argv[0], name], capture_output=True, text=True)
        errors = re.findall(r"^\w+Error: (?!Caught ).*", done.stderr, re.MULTILINE)
        failure = "FAILED " + (errors[0] if errors else done.stderr)
        print(f"{name:10}  {failure if done.returncode else done.stdout.strip()}", flush=True)
