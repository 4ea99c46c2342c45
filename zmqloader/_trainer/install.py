"""Makes plain DataLoaders use zmqloader: all of them, or only those rebuilt from a ZmqLoader."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from zmqloader._base import torch_private
from zmqloader._base.errors import check_seeding, warn
from zmqloader._base.import_hooks import when_imported

if TYPE_CHECKING:
    from zmqloader._client.discovery import PoolsArgument, PoolSpec
    from zmqloader._trainer.settings import Options

STARTUP_FOLDER = str(Path(__file__).parent.with_name("_startup"))

_seeding: Literal["batch", "sample", "worker"] | None = None  # None until installed
_pools: "tuple[PoolSpec, ...]" = ()
_patched = False


def install(
    *,
    seeding: Literal["batch", "sample", "worker"] = "worker",
    pools: "PoolsArgument" = None,
    key_file: str | os.PathLike[str] | None = None,
    encrypt: bool = False,
) -> None:
    """Make every DataLoader use zmqloader, in this process and in Python processes that it starts.

    With the default `seeding` only the transport changes: the batches are DataLoader's own.

    Args:
        pools: where the loaders' workers are to run, in any form that ZmqLoader accepts. By default
            $ZMQLOADER_POOLS, which separates them with commas, or else this machine.
        key_file, encrypt: for those pools, as in ZmqLoader.
    """
    global _seeding, _pools
    specs = read_pools(pools)
    os.environ.update(child_environment(seeding, specs, key_file, encrypt))
    _seeding, _pools = seeding, specs
    when_imported("torch", lambda _: patch_dataloader())


def read_pools(pools: "PoolsArgument") -> "tuple[PoolSpec, ...]":
    """Check the `pools` of `install` or `run`, where one string may name several."""
    pools = os.environ.get("ZMQLOADER_POOLS", "") if pools is None else pools
    if isinstance(pools, str):
        pools = [pool.strip() for pool in pools.split(",") if pool.strip()]
    if not pools:
        return ()
    from zmqloader._client.discovery import parse_pools  # This imports ZeroMQ.

    return parse_pools(pools)


def child_environment(
    seeding: str,
    pools: "tuple[PoolSpec, ...]",
    key_file: str | os.PathLike[str] | None,
    encrypt: bool,
) -> dict[str, str]:
    """Return the environment variables that make a new interpreter call `install` as it starts."""
    check_seeding(seeding)
    path = os.environ.get("PYTHONPATH", "")
    if STARTUP_FOLDER not in path.split(os.pathsep):
        path = STARTUP_FOLDER + (os.pathsep + path if path else "")
    variables = {"ZMQLOADER_INSTALL": seeding, "PYTHONPATH": path}
    if pools or "ZMQLOADER_POOLS" in os.environ:
        # Pools on Ray have no name, so a child must be passed them by the program itself.
        variables["ZMQLOADER_POOLS"] = ",".join(str(p) for p in pools if isinstance(p, str | Path))
    if key_file is not None:
        variables["ZMQLOADER_KEY_FILE"] = os.path.abspath(os.path.expanduser(key_file))
    if encrypt:
        variables["ZMQLOADER_ENCRYPT"] = "1"
    return variables


def with_installed_pools(loader: Any, options: "Options") -> "Options":
    """Return a loader's options with the pools of `install`, if those are to run its workers."""
    if not _pools or options.pools:
        return options
    if not loader.num_workers:
        _warn_of_no_workers()
        return options
    encrypt = options.encrypt or os.environ.get("ZMQLOADER_ENCRYPT", "0") not in ("", "0")
    return dataclasses.replace(options, pools=_pools, encrypt=encrypt, has_installed_pools=True)


def _warn_of_no_workers() -> None:
    warn(
        "this loader has num_workers=0, so it makes its batches in the trainer and not on the "
        "pools. Give it workers, and those will run on the pools."
    )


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
    torch_private.skip_worker_count_warning(_may_use_pools)


def _make_iterator(loader: Any) -> Any:
    """Return our iterator for a loader, or None to leave the loader to torch."""
    if not _is_ours(loader):
        if _pools:
            _warn_of_no_workers()
        return None
    # These are imported late, as the patch may be applied while they are being imported.
    from zmqloader._trainer.iterator import BatchIterator
    from zmqloader._trainer.settings import Options

    options = getattr(loader.timeout, "options", None) or Options(_seeding or "worker")
    return BatchIterator(loader, with_installed_pools(loader, options))


def _warn_of_own_workers(loader: Any) -> None:
    """Warn if a loader that should use zmqloader makes one of torch's iterators itself."""
    if loader.num_workers and _is_ours(loader):
        warnings.warn(
            f"{type(loader).__name__} starts workers of its own, which zmqloader cannot "
            "replace. They will use shared memory.",
            stacklevel=3,
        )


def _may_use_pools(loader: Any) -> bool:
    """Return True if this machine's CPUs may say nothing about the loader's number of workers."""
    options = getattr(loader.timeout, "options", None)
    return bool(_pools or (options and options.pools))


def _is_ours(loader: Any) -> bool:
    """Return True if zmqloader should make this loader's batches."""
    if hasattr(loader.timeout, "options") or _seeding in ("batch", "sample"):
        return True
    return _seeding == "worker" and loader.num_workers > 0
