"""Defines `zmqloader doctor`, which checks this machine for limits that get in a trainer's way.

Each `check_` function looks at one subject and yields its findings. The command, which is at the
end of the file, runs them in order and prints what they find.
"""

import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import click
import numpy as np

from zmqloader._base.cpus import cpu_quota, usable_cpus, visible_cpus
from zmqloader._base.errors import PoolError, ZmqLoaderError
from zmqloader._cli.options import key_file_option
from zmqloader._client.discovery import PoolSpec, key_for, parse_pools
from zmqloader._client.query import ask_pools
from zmqloader._store.folders import DEFAULT_CACHE
from zmqloader._store.remote.settings import (
    FOLDER_VARIABLE,
    LIMIT_VARIABLE,
    cache_in_effect,
    lacks_extra,
    nearest_existing,
    room_for,
)
from zmqloader._wire.messages import PYTHON_VERSION

_SHM = "/dev/shm"
_SHM_FOR_NCCL = 1 << 30  # Containers that run NCCL are usually given this much.
_FILES_WANTED = 4096
_ANSWER_SECONDS = 3
_TEST_BATCHES = 32


class Finding(NamedTuple):
    """One result of a check, with the remedy to suggest unless the outcome is "ok"."""

    outcome: Literal["ok", "note", "FAIL"]
    text: str
    remedy: str = ""


def check_shared_memory() -> Iterator[Finding]:
    free = _free_shared_memory()
    if free >= _SHM_FOR_NCCL:
        yield Finding("ok", f"{_format_size(free)} free. zmqloader uses none of it")
    elif sys.platform != "linux":
        yield Finding("ok", "this system has none, and zmqloader needs none")
    else:
        state = (
            f"only {_format_size(free)} free"
            if os.access(_SHM, os.W_OK)
            else "missing or read-only"
        )
        yield Finding(
            "note",
            f"{state}. zmqloader uses none of it, but a plain DataLoader's workers may fail",
            "Start programs with `zmqloader run`, or the container with --shm-size.",
        )


def check_nccl() -> Iterator[Finding]:
    needs = "uses /dev/shm and passes descriptors between a machine's ranks, with any loader"
    if sys.platform != "linux":
        yield Finding("ok", "runs only on Linux")
    elif _free_shared_memory() >= _SHM_FOR_NCCL:
        yield Finding("ok", f"{needs}, and has room")
    else:
        yield Finding(
            "note",
            f"{needs}, and may find too little room. One GPU, or gloo, is not affected",
            "Give it 1 GiB: `docker run --shm-size=1g`, or in Kubernetes an emptyDir with medium "
            "Memory at /dev/shm. NCCL_SHM_DISABLE=1 turns off only one of its uses, and is slower.",
        )


def check_open_files() -> Iterator[Finding]:
    limit = _soft_limit("RLIMIT_NOFILE")
    text = "no limit" if limit == math.inf else f"up to {limit:,}"
    if limit >= _FILES_WANTED:
        yield Finding("ok", text)
    else:
        yield Finding(
            "note",
            f"{text}. Batches need none, but each worker and each connection takes a few",
            f"To have hundreds of those, run `ulimit -n {_FILES_WANTED}`, or `docker run --ulimit "
            f"nofile={_FILES_WANTED}`.",
        )


def check_locked_memory() -> Iterator[Finding]:
    if (limit := _soft_limit("RLIMIT_MEMLOCK")) == math.inf:
        yield Finding("ok", "no limit")
    else:
        yield Finding(
            "note",
            f"up to {_format_size(limit)}. zmqloader locks none itself, but NCCL over "
            "InfiniBand does",
            "For InfiniBand, run `ulimit -l unlimited`, or `docker run --ulimit memlock=-1`.",
        )


def check_cpus() -> Iterator[Finding]:
    visible, quota = visible_cpus(), cpu_quota()
    if quota >= visible:
        yield Finding("ok", f"{visible} are visible, and no quota limits them")
    else:
        yield Finding(
            "note",
            f"{visible} are visible, but the container's quota is {quota:g}",
            f"Use at most {usable_cpus()} workers over all ranks, as `serve` and `pack` do by "
            "default, and not os.cpu_count(). Or raise the quota, or use pools.",
        )


def check_cache() -> Iterator[Finding]:
    """Check the cache of remote stores, without making it."""
    if lacks_extra():
        yield Finding("ok", "none. A store at a URL would need: pip install 'zmqloader[cloud]'")
        return
    try:
        folder, limit = cache_in_effect(DEFAULT_CACHE)
    except ZmqLoaderError as error:
        yield Finding("FAIL", str(error), "Correct the variable, or unset it.")
        return
    text = f"stores at URLs are kept in {os.path.dirname(folder)}, up to {_format_size(limit)}"
    remedy = f"Set {FOLDER_VARIABLE} to a folder on a local disk, and {LIMIT_VARIABLE} to a size."
    if not os.access(nearest_existing(folder), os.W_OK):
        yield Finding("note", f"{text}, but that folder cannot be written", remedy)
    elif (room := room_for(folder)) < limit:
        yield Finding("note", f"{text}, but its disk has room for {_format_size(room)}", remedy)
    else:
        yield Finding("ok", text)


class _IndexDataset:
    """The dataset for `check_transport`. Each sample is a large array filled with its index."""

    def __len__(self) -> int:
        return 16 * _TEST_BATCHES

    def __getitem__(self, index: int) -> Any:
        return np.full(1 << 16, index, np.int32)


def check_transport() -> Iterator[Finding]:
    """Load batches through two local workers, and check that they arrive unchanged."""
    from zmqloader import ZmqLoader

    try:
        with ZmqLoader[Any](_IndexDataset(), 16, num_workers=2, timeout=60) as loader:
            batches = iter(loader)
            received, started = [next(batches)], time.perf_counter()
            received += batches
            seconds = time.perf_counter() - started
    except (ZmqLoaderError, OSError) as error:
        remedy = "Check the limits on processes, memory and open files, and any sandbox's rules."
        yield Finding("FAIL", f"two local workers did not deliver: {error}", remedy)
        return
    expected = np.arange(len(_IndexDataset())).reshape(-1, 16, 1)
    if len(received) == len(expected) and all(map(_has_values, received, expected)):
        rate = _format_size(sum(batch.nbytes for batch in received[1:]) / seconds)
        yield Finding(
            "ok", f"two local workers delivered {len(received)} batches intact, at {rate}/s"
        )
    else:
        yield Finding("FAIL", "batches arrived changed", "Reinstall pyzmq, numpy and zmqloader.")


def check_cuda() -> Iterator[Finding]:
    """Check that memory can be pinned, copied to the GPU and copied back."""
    import torch

    if not torch.cuda.is_available():
        built = torch.version.cuda is not None
        yield Finding(
            "note",
            f"torch {torch.__version__} {'sees no device' if built else 'was built without it'}, "
            "so nothing is pinned. A pool does not need CUDA",
            "To train on a GPU, check nvidia-smi, CUDA_VISIBLE_DEVICES and docker's --gpus."
            if built
            else "To train on a GPU, install a CUDA build of torch.",
        )
        return
    try:
        sent = torch.arange(16 << 20, dtype=torch.int32).pin_memory()
        if not torch.equal(sent.cuda(non_blocking=True).cpu(), sent):
            raise RuntimeError("the copy differs")
    except RuntimeError as error:
        remedy = "Free some memory on the host and the GPU, or use neither pin_memory nor device."
        yield Finding("FAIL", f"pinning and copying 64 MiB failed: {error}", remedy)
    else:
        count, name = torch.cuda.device_count(), torch.cuda.get_device_name()
        yield Finding("ok", f"{count} device(s), {name}. Pinning and copying work")


def check_pools(specs: tuple[PoolSpec, ...], key_file: str | None) -> Iterator[Finding]:
    """Check that each pool answers, accepts the key and runs this version of Python."""
    try:
        answers = list(ask_pools(specs, key_for(specs, key_file), "", _ANSWER_SECONDS))
    except ZmqLoaderError as error:
        yield Finding("FAIL", str(error), "Copy the pools' key file here, and pass --key-file.")
        return
    for name, answer in sorted(answers, key=lambda pair: pair[0]):
        if isinstance(answer, PoolError):
            remedy = "Run `zmqloader serve` there with this key, and a --bind that is reachable."
            yield Finding("FAIL", str(answer), remedy)
        elif answer["python"] != PYTHON_VERSION:
            text = f"{name} runs Python {answer['python']}, and this is {PYTHON_VERSION}"
            yield Finding("FAIL", text, "Use the same minor version on both.")
        else:
            yield Finding("ok", f"{name} accepts our key, and has {answer['workers']} workers")


def _has_values(batch: Any, expected: Any) -> bool:
    return bool((batch.numpy() == expected).all())


def _free_shared_memory() -> int:
    return shutil.disk_usage(_SHM).free if os.access(_SHM, os.W_OK) else 0


def _soft_limit(name: str) -> float:
    """Return the resource limit called `name`, or infinity if there is none."""
    if sys.platform == "win32":
        return math.inf
    import resource

    soft = resource.getrlimit(getattr(resource, name))[0]
    return math.inf if soft == resource.RLIM_INFINITY else soft


def _format_size(count: float) -> str:
    for unit, size in ("GiB", 1 << 30), ("MiB", 1 << 20):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1024:,.0f} KiB"


@click.command()
@click.option(
    "--pool",
    "pools",
    metavar="ADDRESS",
    multiple=True,
    help="Also check this pool, or the pools announced in this folder. May be repeated.",
)
@key_file_option
def doctor(pools: tuple[str, ...], key_file: str | None) -> None:
    """Check this machine for problems, and suggest remedies.

    Each finding is marked ok, note or FAIL. A note only points out a limit that you should know
    about. The exit status is 1 if any check fails.
    """
    try:
        specs = parse_pools(list(pools))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--pool") from None
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "/dev/shm": check_shared_memory,
        "open files": check_open_files,
        "locked memory": check_locked_memory,
        "CPUs": check_cpus,
        "cache": check_cache,
        "transport": check_transport,  # It forks, so it must run before CUDA starts.
        "CUDA": check_cuda,
        "NCCL": check_nccl,
    }
    if specs:
        checks["pool"] = partial(check_pools, specs, key_file)
    failed = False
    for subject, check in checks.items():
        for outcome, text, remedy in check():
            click.echo(f"{outcome:<5} {subject:<14} {text}")
            if remedy:
                click.echo(f"{'':<20} {remedy}")
            failed = failed or outcome == "FAIL"
    if failed:
        sys.exit(1)
