"""Makes plain DataLoaders use this backend: all of them, or those rebuilt from a ZmqLoader."""

import os
import warnings
from pathlib import Path
from typing import Any, Literal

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
    """The variables that make a new interpreter call `install` as it starts."""
    check_seeding(seeding)
    path = os.environ.get("PYTHONPATH", "")
    if STARTUP_FOLDER not in path.split(os.pathsep):
        path = STARTUP_FOLDER + (os.pathsep + path if path else "")
    return {"ZMQLOADER_INSTALL": seeding, "PYTHONPATH": path}


def patch_dataloader() -> None:
    """Until `install` is called, this changes nothing for a loader without a TaggedTimeout."""
    global _patched
    if _patched:
        return
    _patched = True
    from torch.utils.data import dataloader

    torchs_get_iterator = dataloader.DataLoader._get_iterator
    torchs_start = dataloader._BaseDataLoaderIter.__init__

    def get_iterator(loader: Any) -> Any:
        if not _is_ours(loader):
            return torchs_get_iterator(loader)
        # Imported late, as this patch may be applied in the middle of importing them.
        from zmqloader._trainer.iterator import BatchIterator
        from zmqloader._trainer.settings import Options

        options = getattr(loader.timeout, "options", None) or Options(_seeding or "worker")
        return BatchIterator(loader, options)

    def start(iterator: Any, loader: Any) -> None:
        if loader.num_workers and _is_ours(loader):
            warnings.warn(
                f"{type(loader).__name__} starts workers of its own, which zmqloader cannot "
                "replace. They will use shared memory.",
                stacklevel=2,
            )
        torchs_start(iterator, loader)

    dataloader.DataLoader._get_iterator = get_iterator  # type: ignore[method-assign, assignment]
    dataloader._BaseDataLoaderIter.__init__ = start  # type: ignore[method-assign, assignment]


def _is_ours(loader: Any) -> bool:
    if hasattr(loader.timeout, "options") or _seeding == "batch":
        return True
    return _seeding == "worker" and loader.num_workers > 0
