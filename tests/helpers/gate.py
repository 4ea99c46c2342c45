"""An input file whose reading waits at a gate, so that a test can act in the middle of a pack."""

import os
import time
from pathlib import Path

DEADLINE = 100


class Gated:
    """Unpickles as `value`, once the folder `gate` is gone. Each reader leaves its pid there."""

    def __init__(self, gate, value):
        self._arguments = str(gate), value

    def __reduce__(self):
        return _wait, self._arguments


def _wait(gate, value):
    deadline = time.monotonic() + DEADLINE
    if os.path.exists(gate):
        Path(gate, str(os.getpid())).touch()
    while os.path.exists(gate):
        assert time.monotonic() < deadline, "the gate was never opened"
        time.sleep(0.01)
    return value
