"""Tells the user's own modules from libraries, and keeps a pool from running old copies of them."""

import hashlib
import importlib
import sys
from contextlib import suppress
from pathlib import Path

from zmqloader._errors import PoolError

# Each module's source as it was when first seen, since the file may be edited during a run.
_digests: dict[str, bytes] = {}


def is_library(module: str | None, filename: str | None = None) -> bool:
    package = str(module).partition(".")[0]
    if package == "__main__":
        return False
    if package in sys.stdlib_module_names or package == "zmqloader":
        return True
    return "-packages" in (filename or _filename(str(module)))


def code_versions() -> dict[str, bytes]:
    """A digest of each of the user's modules that this process has imported, the script aside."""
    for name in sys.modules.copy().keys() - _digests.keys() - {"__main__", "__mp_main__"}:
        if not is_library(name) and (path := _filename(name)).endswith(".py"):
            with suppress(OSError):
                source = Path(path).read_bytes().replace(b"\r\n", b"\n")
                _digests[name] = hashlib.sha256(source).digest()
    return dict(sorted(_digests.items()))


def forget_if_outdated(trainers: dict[str, bytes]) -> None:
    """Have the user's modules imported afresh. Call only while no job is using them."""
    if _differences(trainers):
        # Compiled code cannot be imported twice, and so neither can a package that holds some.
        compiled = {
            name.partition(".")[0]
            for name in list(sys.modules)
            if _filename(name).endswith((".so", ".pyd"))
        }
        for name in list(_digests):
            if name.partition(".")[0] not in compiled:
                del _digests[name]
                sys.modules.pop(name, None)
        importlib.invalidate_caches()


def require_same(trainers: dict[str, bytes]) -> None:
    if names := _differences(trainers):
        raise PoolError(
            f"the pool's copy of the module {', '.join(names)} differs from the trainer's. Give it "
            "the same files. If another job is using the old ones there, start a second pool."
        )


def _differences(trainers: dict[str, bytes]) -> list[str]:
    return [
        name for name, digest in code_versions().items() if trainers.get(name, digest) != digest
    ]


def _filename(module: str) -> str:
    """Not with getattr, which makes a lazy module load."""
    try:
        return str(object.__getattribute__(sys.modules[module], "__dict__").get("__file__") or "")
    except (AttributeError, KeyError):
        return ""
