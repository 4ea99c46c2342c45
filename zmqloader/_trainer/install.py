"""Makes plain DataLoaders use zmqloader: all of them, or only those rebuilt from a ZmqLoader."""

import os
import warnings
from pathlib import Path
from typing import Any, Literal

from zmqloader._base import torch_private
from zmqloader._base.errors import check_seeding
from zmqloader._base.import_hooks import when_imported

STARTUP_FOLDER = str(Path(__file__).parent.with_name("_startup"))

_seeding: Literal["batch", "worker"] | None = None  # None until installed
_patched = False


def install(*, seeding: Literal["batch", "worker"] = "worker") -> None:
    """Make every DataLoader use zmqloader, in this process and in Python processes that it starts.

    With the default `seeding` only the transport changes: the batches are DataLoader's own.
    """
    global _seeding
    os.environ.update(child_environment(seeding))
    _seeding = seeding
    when_imported("torch", lambda _: patch_dataloader())


def child_environment(seeding: str) -> dict[str, str]:
    """Return the environment variables that make a new interpreter call `install` as it starts."""
    check_seeding(seeding)
    path = os.environ.get("PYTHONPATH", "")
    if STARTUP_FOLDER not in path.split(os.pathsep):
        path = STARTUP_FOLDER + (os.pathsep + path if path else "")
    return {"ZMQLOADER_INSTALL": seeding, "PYTHONPATH": path}


def patch_dataloader() -> None:
    """Make DataLoader ask `_make_iterator` for its iterators.

    Until `install` is called, this changes nothing for a loader without a TaggedTimeout.
    """
    global _patched
    if _patched:
        return
    _patched = True
    torch_private.replace_get_iterator(_make_iterator)
    torch_private.before_each_torch_iterator(_warn_of_own_workers)


def _make_iterator(loader: Any) -> Any:
    """Return our iterator for a loader, or None to leave the loader to torch."""
    if not _is_ours(loader):
        return None
    # These are imported late, as the patch may be applied while they are being imported.
    from zmqloader._trainer.iterator import BatchIterator
    from zmqloader._trainer.settings import Options

    options = getattr(loader.timeout, "options", None) or Options(_seeding or "worker")
    return BatchIterator(loader, options)


def _warn_of_own_workers(loader: Any) -> None:
    """Warn if a loader that should use zmqloader makes one of torch's iterators itself."""
    if loader.num_workers and _is_ours(loader):
        warnings.warn(
            f"{type(loader).__name__} starts workers of its own, which zmqloader cannot "
            "replace. They will use shared memory.",
            stacklevel=3,
        )


def _is_ours(loader: Any) -> bool:
    """Return True if zmqloader should make this loader's batches."""
    if hasattr(loader.timeout, "options") or _seeding == "batch":
        return True
    return _seeding == "worker" and loader.num_workers > 0
