"""Makes plain DataLoaders use zmqloader: all of them, or only those rebuilt from a ZmqLoader."""

import dataclasses
import os
import warnings
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from zmqloader._base import torch_private
from zmqloader._base.errors import check_seeding, warn
from zmqloader._base.import_hooks import when_imported

if TYPE_CHECKING:
    from zmqloader._client.discovery import PoolsArgument, PoolSpec
    from zmqloader._trainer.settings import Options

STARTUP_FOLDER = str(Path(__file__).parent.with_name("_startup"))
WORKERS_VARIABLE = "ZMQLOADER_WORKERS"  # `run --workers` sets it

_seeding: Literal["batch", "sample", "worker"] | None = None  # None until installed
_pools: "tuple[PoolSpec, ...]" = ()
_patched = False
# The libraries whose loaders need more than DataLoader's patch, and our module for each.
_FRAMEWORKS = {"accelerate": "accelerate", "torchdata.stateful_dataloader": "torchdata"}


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
    _watch_frameworks()  # This comes first, because one of them may be what imports torch.
    when_imported("torch", lambda _: patch_dataloader())


def is_installed() -> bool:
    return _seeding is not None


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


def has_own_options(loader: Any) -> bool:
    """Return True for a ZmqLoader, and for a loader that was rebuilt from one."""
    return hasattr(loader.timeout, "options")


def options_of(loader: Any) -> "Options":
    """Return a loader's own options, or else those of `install`."""
    from zmqloader._trainer.settings import Options

    return getattr(loader.timeout, "options", None) or Options(_seeding or "worker")


def _installed_options(loader: Any) -> "Options":
    """Return a loader's options with what `install` or `run` has said about its workers."""
    options = options_of(loader)
    if is_installed() and os.environ.get(WORKERS_VARIABLE) == "auto":
        if loader.num_workers:
            options = dataclasses.replace(options, has_installed_auto=True)
        elif not (_pools or options.pools):
            warn(
                "this loader has num_workers=0, so it makes its batches in the trainer. Give it "
                "any other number, and --workers auto will change that as needed."
            )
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
    """Make DataLoader ask `make_iterator` for its iterators.

    Until `install` is called, this changes nothing for a loader without a TaggedTimeout.
    """
    global _patched
    if _patched:
        return
    _patched = True
    torch_private.replace_get_iterator(make_iterator)
    torch_private.before_each_torch_iterator(_warn_of_own_workers)
    torch_private.skip_worker_count_warning(_may_use_pools)
    _watch_frameworks()


@cache
def _watch_frameworks() -> None:
    for library, name in _FRAMEWORKS.items():
        when_imported(library, partial(_patch_framework, name))


def _patch_framework(name: str, library: Any) -> None:
    import_module(f"zmqloader._trainer.frameworks.{name}").patch(library)


def make_iterator(loader: Any) -> Any:
    """Return our iterator for a loader, or None to leave the loader to torch."""
    if not is_ours(loader):
        if _pools:
            _warn_of_no_workers()
        return None
    # These are imported late, as the patch may be applied while they are being imported.
    from zmqloader._trainer.iterator import BatchIterator
    from zmqloader._trainer.renewal import RenewingIterator

    if has_own_options(loader):
        return RenewingIterator(loader, _installed_options)
    # A DataLoader's persistent workers ignore what is assigned later, and so must these.
    return BatchIterator(loader, _installed_options(loader))


def _warn_of_own_workers(loader: Any) -> None:
    """Warn if a loader that should use zmqloader makes one of torch's iterators itself."""
    if loader.num_workers and is_ours(loader):
        warnings.warn(
            f"{type(loader).__name__} starts workers of its own, which zmqloader cannot "
            "replace. They will use shared memory.",
            stacklevel=3,
        )


def _may_use_pools(loader: Any) -> bool:
    """Return True if this machine's CPUs may say nothing about the loader's number of workers."""
    options = getattr(loader.timeout, "options", None)
    return bool(_pools or (options and options.pools))


def is_ours(loader: Any) -> bool:
    """Return True if zmqloader should make this loader's batches."""
    if has_own_options(loader) or _seeding in ("batch", "sample"):
        return True
    return _seeding == "worker" and loader.num_workers > 0
