"""This module brings the settings of the trainer's process to workers that were not forked from it.

They may differ from rank to rank, so they are applied in each worker, and not in a job's template.
A library's settings wait until the worker imports that library.
"""

import builtins
import logging
import os
import pickle
import re
import sys
import time
import types
import warnings
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from zmqloader._base import torch_private
from zmqloader._base.import_hooks import when_imported
from zmqloader._codec import pickling
from zmqloader._ship.modules.user_code import is_library
from zmqloader._ship.places import owner_of, place_of
from zmqloader._ship.reducers import sets
from zmqloader._ship.switches import Switch, inference_mode, read_switches

# Launchers tell each rank its place with these. A worker never sees the pool's own values of them.
_RANK_VARIABLES = """
    RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE NODE_RANK ROLE_RANK
    ROLE_WORLD_SIZE SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_NTASKS PMI_RANK PMI_SIZE
    OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE
""".split()
# These describe one host's installation. OpenCV and torch set the last three as they load.
_NEVER_SENT = re.compile(r"ZMQLOADER_.*|PYTHONPATH|LD_LIBRARY_PATH|QT_QPA_.*|TORCHINDUCTOR_.*")
if sys.platform == "win32":  # There libraries add the folders of their DLLs to PATH.
    _NEVER_SENT = re.compile(f"PATH|{_NEVER_SENT.pattern}")


def _first_environment() -> dict[str, str]:
    """Return the environment that this process started with, or failing that the present one."""
    if sys.platform == "win32":  # There `os.environ` is a copy of this dict.
        return {name.upper(): value for name, value in sys.modules["nt"].environ.items()}
    with suppress(OSError, ValueError):  # a program that sets its title overwrites the original
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).removesuffix("\0")
        return dict(entry.split("=", 1) for entry in entries.split("\0"))
    return dict(os.environ)


_FIRST_ENVIRONMENT = _first_environment()


def fixed_hash_seed() -> str:
    """Return the PYTHONHASHSEED that this interpreter started with, or "" if its seed is random."""
    seed = _FIRST_ENVIRONMENT.get("PYTHONHASHSEED", "")
    return seed if seed.isdecimal() and not sys.flags.ignore_environment else ""


@dataclass(frozen=True)
class ProcessSettings:
    """The settings of a trainer's process. Unpickling them must not import the user's modules."""

    variables: dict[str, str | None]  # None for one that is not set
    fallback_variables: dict[str, str]  # these count only where the worker has no such variable
    argv: list[str]
    switches: dict[Switch, bytes]  # pickled, because loading a dtype would import torch
    shims: dict[tuple[str, str], bytes]  # see `_shims`
    loggers: dict[str, tuple[int, bool]]  # each one's level, and whether it is disabled
    logging_disabled_up_to: int
    warning_filters: list[tuple[Any, ...]]  # with each category as its module and name
    process_group: tuple[int, int, str] | None  # the rank, the world size and the backend
    class_ids: list[int]  # the trainer's id of each class that the job's pickle holds by value
    set_positions: "array[int]"  # see reducers/sets.py

    @classmethod
    def capture(
        cls,
        strings: Iterable[str],
        classes: Iterable[type],
        orders: sets.SetOrders,
        assigned: Iterable[str],
    ) -> "ProcessSettings":
        """Read the settings. `strings` are those in the job's code, which may name variables."""
        now = {name: value for name, value in os.environ.items() if not _NEVER_SENT.fullmatch(name)}
        first = {n: v for n, v in _FIRST_ENVIRONMENT.items() if not _NEVER_SENT.fullmatch(n)}
        changed = {name for name, _ in now.items() ^ first.items()}
        if sys.platform == "win32":
            # Windows keeps a name in capitals, but a pool on Linux needs the spelling in the code.
            strings = set(strings)
            changed |= {name for name in strings if name.upper() in changed}
            now |= {name: now[name.upper()] for name in strings if name.upper() in now}
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        return cls(
            variables={name: now.get(name) for name in sorted(changed.union(_RANK_VARIABLES))},
            fallback_variables={name: now[name] for name in sorted(now.keys() & strings)},
            argv=list(map(str, sys.argv)),
            switches=read_switches(),
            shims=_shims(assigned),
            loggers={
                name: (logger.level, logger.disabled)
                for name, logger in loggers.items()
                if isinstance(logger, logging.Logger)
            },
            logging_disabled_up_to=logging.root.manager.disable,
            warning_filters=[
                (action, message, (category.__module__, category.__qualname__), *others)
                for action, message, category, *others in warnings.filters
                if isinstance(category, type)
            ],
            process_group=_process_group(),
            class_ids=list(map(id, classes)),
            set_positions=orders.positions,
        )

    @contextmanager
    def while_loading(self) -> Iterator[None]:
        """Apply what imports and unpickling depend on, and undo that when the block ends."""
        variables = {n: os.environ.get(n) for n in (*self.variables, *self.fallback_variables)}
        argv = sys.argv.copy()
        self._apply_command_line()
        inference_mode.close()  # or else the job's tensors could be changed only in that mode
        for (module, name), value in self.shims.items():  # these stay, as the imports do
            when_imported(module, partial(_add_shim, name, value))
        try:
            yield
        finally:
            _set_variables(variables)
            sys.argv[:] = argv

    def apply(self) -> None:
        """Apply the settings for good. A worker calls this after its job has been loaded."""
        self._apply_command_line()
        for switch, value in self.switches.items():
            when_imported(switch.module, partial(switch.write, value))
        if group := self.process_group:
            when_imported("torch", lambda _: torch_private.pretend_process_group(*group))
        sets.trainers_positions = self.set_positions
        self._apply_logging()
        warnings.resetwarnings()
        filters: Any = warnings.filters
        filters += [
            (action, message, _category(*category), *others)
            for action, message, category, *others in self.warning_filters
        ]
        for number, kind in pickling.job_classes.items():
            pickling.original_ids[kind] = self.class_ids[number]

    def _apply_command_line(self) -> None:
        _set_variables(self.variables)
        for name, value in self.fallback_variables.items():
            os.environ.setdefault(name, value)
        sys.argv[:] = self.argv

    def _apply_logging(self) -> None:
        logging.disable(self.logging_disabled_up_to)
        for name, (level, disabled) in self.loggers.items():
            if level or disabled or not name or name in logging.root.manager.loggerDict:
                _set_logger(name, level, disabled)
                # A library may set its logger's level when it is imported.
                if name and (package := name.partition(".")[0]) not in sys.modules:
                    when_imported(package, partial(_set_logger, name, level, disabled))


def _shims(assigned: Iterable[str]) -> dict[tuple[str, str], bytes]:
    """Return the plain values that the user's code has put in libraries, as in `np.int = int`.

    Any module may need them, even as it is imported. A worker adds those that its library lacks.
    A flag is left out, because it could tell a module that its patch has already been made.
    """
    shims = {}
    for owner, name in map(owner_of, assigned):
        if (place := place_of(owner)) and not place.path:
            value = vars(owner)[name]
            is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
            is_constant = name.isupper() and isinstance(value, int) and type(value) is not bool
            if is_code or is_constant:
                with suppress(Exception):  # it is not where its name says, so it is not plain
                    if is_library((value if is_code else type(value)).__module__):
                        shims[place.module, name] = pickle.dumps(value)
    return shims


def _add_shim(name: str, pickled: bytes, module: Any) -> None:
    if name not in vars(module):
        with suppress(ImportError, AttributeError):  # code that needs it will get an error
            setattr(module, name, pickle.loads(pickled))


def _set_logger(name: str, level: int, disabled: bool, _module: Any = None) -> None:
    logger = logging.getLogger(name)
    logger.disabled = disabled
    if logger.level != level:  # setting it clears the cache of every logger
        logger.setLevel(level)


def _set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "TZ" in variables and hasattr(time, "tzset"):
        time.tzset()


def _process_group() -> tuple[int, int, str] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size(), str(distributed.get_backend())
    return None


class _MatchesByName(type):
    """The type of a stand-in for a category of warnings, whose own module need not be imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        name = cls.__module__, cls.__name__
        return any((base.__module__, base.__qualname__) == name for base in other.__mro__)


def _category(module: str, name: str) -> Any:
    if module == "builtins" and hasattr(builtins, name):
        return getattr(builtins, name)
    return _MatchesByName(name, (Warning,), {"__module__": module})
