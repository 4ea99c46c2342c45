"""This module spares a spawned worker the import of torch, if its job has no use for it.

Most datasets derive from torch's `Dataset`, and their modules import torch for that alone. While a
job is loaded, such a module gets stand-ins. The job's pickle then gives it the real thing for each
global that its code uses. Any other use of a stand-in imports torch, and whenever torch is
imported, the real objects take the stand-ins' places in the module.

`Dataset` is never replaced, as a tuple or a registry may hold it. Instead torch adopts this
module's class as its own, so that a process only ever has one.
"""

import builtins
import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from zmqloader._base.import_hooks import when_imported
from zmqloader._ship.modules.user_code import is_library

DATASET_MODULE = "torch.utils.data.dataset"
# Every torch that we support has all of these, so putting off their import hides no error.
_MODULES = {DATASET_MODULE} | set(
    """torch torch.nn torch.nn.functional torch.optim torch.distributed torch.utils torch.utils.data
    torch.utils.data.dataloader torch.utils.data.distributed torch.utils.data.sampler""".split()
)
_CALLABLES = {
    f"torch.utils.data.{name}"
    for name in """BatchSampler ConcatDataset DataLoader DistributedSampler IterableDataset
    RandomSampler Sampler SequentialSampler Subset SubsetRandomSampler TensorDataset
    WeightedRandomSampler default_collate get_worker_info random_split dataloader.DataLoader
    dataloader.default_collate distributed.DistributedSampler sampler.Sampler""".split()
}

T_co = TypeVar("T_co", covariant=True)


class Dataset(Generic[T_co]):
    """This is torch's `Dataset`, before torch is imported. It has the same two methods."""

    __module__ = DATASET_MODULE

    def __getitem__(self, index: Any) -> T_co:
        raise NotImplementedError("Subclasses of Dataset should implement __getitem__.")

    def __add__(self, other: Any) -> Any:
        return _real("torch.utils.data.ConcatDataset")([self, other])


_UNPATCHED = dict(vars(Dataset))


class _Deferred:
    """Stands in for one of torch's modules, classes or functions, and imports it on any use."""

    __slots__ = ("_deferred_path",)

    def __init__(self, path: str) -> None:
        object.__setattr__(self, "_deferred_path", path)

    def __getattr__(self, name: str) -> Any:
        path = f"{self._deferred_path}.{name}"
        if "torch" not in sys.modules:
            if path in ("torch.utils.data.Dataset", f"{DATASET_MODULE}.Dataset"):
                return Dataset
            if path in _MODULES or path in _CALLABLES:
                return _Deferred(path)
        return getattr(_real(self._deferred_path), name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(_real(self._deferred_path))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_real(self._deferred_path), name, value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return _real(self._deferred_path)(*arguments, **keywords)

    def __mro_entries__(self, _bases: Any) -> tuple[Any]:
        return (_real(self._deferred_path),)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, _real(self._deferred_path))

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, _real(self._deferred_path))

    def __getitem__(self, key: Any) -> Any:
        return _real(self._deferred_path)[key]

    def __or__(self, other: Any) -> Any:
        return _real(self._deferred_path) | other

    def __ror__(self, other: Any) -> Any:
        return other | _real(self._deferred_path)

    def __eq__(self, other: object) -> bool:
        return bool(_real(self._deferred_path) == other)

    def __hash__(self) -> int:
        return hash(_real(self._deferred_path))

    def __dir__(self) -> list[str]:
        return dir(_real(self._deferred_path))


_is_deferring = False


def is_deferring() -> bool:
    """Return True if the `Dataset` of this module is to be used in place of torch's."""
    return _is_deferring and "torch" not in sys.modules


@contextmanager
def torch_deferred() -> Iterator[None]:
    """Within the block, give stand-ins to the user's modules that import torch at their top."""
    global _is_deferring
    original = builtins.__import__

    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        may_wait = name in _MODULES and not level and "*" not in (fromlist or ())
        if may_wait and is_deferring() and globals is locals and _is_users(globals):
            return _Deferred(name if fromlist else "torch")
        return original(name, globals, locals, fromlist, level)

    _is_deferring = "torch" not in sys.modules and importlib.util.find_spec("torch") is not None
    if _is_deferring:
        when_imported(DATASET_MODULE, _adopt_dataset)
        when_imported("torch", _replace_stand_ins)
    builtins.__import__ = import_
    try:
        yield
    finally:
        _is_deferring = False
        if builtins.__import__ is import_:  # An imported module may have wrapped it in turn.
            builtins.__import__ = original


def _is_users(namespace: Any) -> bool:
    is_module = type(namespace) is dict and type(namespace.get("__file__")) is str
    return is_module and not is_library(namespace.get("__name__"), namespace["__file__"])


def _real(path: str) -> Any:
    return functools.reduce(getattr, path.split(".")[1:], importlib.import_module("torch"))


def _adopt_dataset(module: Any) -> None:
    """Put our class into the module that defines `Dataset`, before any other module has seen it."""
    own, module.Dataset = module.Dataset, Dataset
    for name, value in vars(own).items():
        is_patched = vars(Dataset).get(name) is not _UNPATCHED.get(name)
        if not is_patched and not isinstance(value, types.GetSetDescriptorType):
            setattr(Dataset, name, value)
    for kind in own.__subclasses__():
        kind.__bases__ = tuple(Dataset if base is own else base for base in kind.__bases__)


def _replace_stand_ins(_torch: Any) -> None:
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and _is_users(namespace := vars(module)):
            for name, value in list(namespace.items()):
                if type(value) is _Deferred:
                    namespace[name] = _real(value._deferred_path)
