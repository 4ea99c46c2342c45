"""Calls `zmqloader.install()` in a new Python interpreter, before its program starts.

`zmqloader run` and `zmqloader.install()` put this folder on PYTHONPATH, and Python imports a module
called `sitecustomize` at start-up. That is how child processes come to use zmqloader too.
Under `zmqloader check`, it also starts to watch the process.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Literal

_SEEDINGS: dict[str, Literal["batch", "sample"]] = {"batch": "batch", "sample": "sample"}


def _install() -> None:
    seeding = os.environ.get("ZMQLOADER_INSTALL")
    is_checked = "ZMQLOADER_CHECK" in os.environ
    if seeding and importlib.util.find_spec("zmqloader"):
        import zmqloader

        try:
            zmqloader.install(seeding=_SEEDINGS.get(seeding, "worker"))
        except ValueError as error:  # Python would only print it, and run without zmqloader.
            print(f"zmqloader: ZMQLOADER_POOLS is wrong: {error}", file=sys.stderr, flush=True)
            os._exit(2)
        if is_checked:
            from zmqloader._check.watcher import watch

            watch()
    elif seeding and importlib.util.find_spec("torch"):
        print(f"{sys.executable} lacks zmqloader, so it uses torch's DataLoader", file=sys.stderr)
        if is_checked:  # Nothing could stop this process before it trains.
            os._exit(3)


def _run_the_sitecustomize_that_this_one_hides() -> None:
    """Run the next `sitecustomize` on `sys.path`, because Python imports only the first."""
    here = os.path.dirname(__file__)
    later = sys.path[sys.path.index(here) + 1 :] if here in sys.path else []
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_install()
_run_the_sitecustomize_that_this_one_hides()
