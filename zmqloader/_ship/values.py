"""This module pickles the values in a job for which the usual pickle would be wrong or wasteful."""

import copyreg
import functools
import hashlib
import multiprocessing
import queue
import random
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path, WindowsPath
from typing import Any

from zmqloader._base.errors import PoolError, warn
from zmqloader._codec.pickling import PICKLING_METHODS
from zmqloader._ship.reducers import file_readers, library_state
from zmqloader._ship.reducers.arrays import ArrayReducer
from zmqloader._ship.reducers.containers import rule_for_container
from zmqloader._ship.reducers.job_contents import CannotTravel, JobContents
from zmqloader._ship.reducers.loggers import reduce_logger
from zmqloader._ship.reducers.memory import Mappings
from zmqloader._ship.reducers.open_files import reduce_binary_file
from zmqloader._ship.reducers.raw_descriptors import rule_for_holder
from zmqloader._ship.shared_values import SharedMemoryCopy, SharedValues, with_thread_lock

_Rule = Callable[[Any], Any]

_ON_FIRST_USE = "Make it on first use and not in __init__, or leave it out in __getstate__."
_ONE_HOST = "It works only between the processes of one host. Use forked local workers for that."
_REFUSED = {
    "threading.Thread": f"A thread cannot be copied. {_ON_FIRST_USE}",
    "subprocess.Popen": f"A process cannot be copied. {_ON_FIRST_USE}",
    "builtins.generator": "Keep a list of its items, or the function that makes it.",
    "builtins._Database": "Call open_db() on first use, and not in __init__.",
    "multiprocessing.connection._ConnectionBase": _ONE_HOST,
    "multiprocessing.queues.Queue": _ONE_HOST,
    "multiprocessing.queues.SimpleQueue": _ONE_HOST,
    "multiprocessing.synchronize.Barrier": _ONE_HOST,
    "multiprocessing.synchronize.Condition": _ONE_HOST,
    "multiprocessing.synchronize.Semaphore": _ONE_HOST,
}
_STREAMS = "stdout", "stderr", "__stdout__", "__stderr__"

# Whatever keeps these objects alive in the trainer may not be part of the job.
_weakly_held: list[Any] = []


class ValueReducer:
    """Says how to pickle the arrays, open files and shared values of one job.

    It searches `job` for the names of attributes, and for arrays that are views of one memory. A
    tensor on a GPU is an error, except with `allows_devices`, which is for spawned local workers.
    """

    def __init__(self, job: Any = None, allows_devices: bool = False) -> None:
        self.shared = shared = SharedValues()
        self._contents = contents = JobContents(job)
        self._streams = {id(getattr(sys, name)): name for name in reversed(_STREAMS)}
        self._by_class: dict[type, _Rule | None] = {}
        arrays = ArrayReducer(contents, shared, Mappings(), allows_devices)

        def named(rule: Callable[[Any, JobContents], Any], *names: str) -> dict[str, _Rule]:
            return dict.fromkeys(names, lambda value: rule(value, contents))

        # Classes are given by name, so that none of their modules has to be imported. No rule
        # refers to `self`, as a cycle would keep the user's arrays until the next collection.
        self._exact: dict[str, _Rule] = {
            "builtins.memoryview": arrays.memory_view,
            "mmap.mmap": arrays.memory_map,
            "numpy.ma.MaskedArray": arrays.array,
            "numpy.ma.core.MaskedArray": arrays.array,
            "numpy.lib._npyio_impl.BagObj": file_readers.reduce_npz_names,
            "numpy.lib.npyio.BagObj": file_readers.reduce_npz_names,
            "torch.storage.TypedStorage": arrays.storage,
            "torch.storage.UntypedStorage": arrays.storage,
            **named(reduce_binary_file, "_io.FileIO", "_io.BufferedReader"),
            **named(reduce_binary_file, "_io.BufferedWriter", "_io.BufferedRandom"),
            "_io.TextIOWrapper": lambda file: file_readers.reduce_text_file(file, contents, shared),
            "tokenizers.Tokenizer": library_state.reduce_tokenizer,
            **named(file_readers.reduce_compressed_file, "gzip.GzipFile", "bz2.BZ2File"),
            **named(file_readers.reduce_compressed_file, "lzma.LZMAFile"),
            **named(file_readers.reduce_image, "PIL.JpegImagePlugin.JpegImageFile"),
            **named(file_readers.reduce_hdf5, "h5py._hl.files.File", "h5py._hl.group.Group"),
            **named(file_readers.reduce_hdf5, "h5py._hl.dataset.Dataset"),
            **named(file_readers.reduce_lmdb, "builtins.Environment"),
            **named(file_readers.reduce_lmdb_transaction, "builtins.Transaction"),
            "multiprocessing.shared_memory.SharedMemory": _reduce_shared_memory,
            "multiprocessing.synchronize.Event": lambda e: shared.event(contents.name_of(e), e),
            **named(_reduce_process_lock, "multiprocessing.synchronize.Lock"),
            **named(_reduce_process_lock, "multiprocessing.synchronize.RLock"),
            _name(type(threading.Lock())): partial(_reduce_lock, _new_lock),
            _name(type(threading.RLock())): partial(_reduce_lock, threading.RLock),
            _name(type(functools.cache(len))): _reduce_cached_function,
            _name(WindowsPath): lambda path: (Path, (path.as_posix(),)),  # for a pool on Linux
            _name(queue.SimpleQueue): lambda q: (type(q), ()) if q.empty() else NotImplemented,
            _name(random.SystemRandom): lambda _: (random.SystemRandom, ()),
            _name(struct.Struct): lambda value: (struct.Struct, (value.format,)),
            _name(weakref.ref): lambda reference: (_refer_weakly, (reference(),)),
            _name(weakref.WeakMethod): lambda reference: (_refer_weakly, (reference(), True)),
            _name(weakref.WeakKeyDictionary): lambda value: _reduce_weak(value, value.items()),
            _name(weakref.WeakValueDictionary): lambda value: _reduce_weak(value, value.items()),
            _name(weakref.WeakSet): lambda value: _reduce_weak(value, value),
        }
        # These also apply to the subclasses that do not pickle in a way of their own.
        self._inherited: dict[str, _Rule] = {
            "numpy.ndarray": arrays.array,
            "torch.Tensor": arrays.tensor,
            "pandas.core.generic.NDFrame": library_state.reduce_pandas,
            "logging.Logger": reduce_logger,
            "_ctypes._CData": arrays.shared_ctype,
            **named(file_readers.reduce_image, "PIL.ImageFile.ImageFile"),
            **named(_reduce_proxy, "multiprocessing.managers.BaseProxy"),
            "multiprocessing.sharedctypes.SynchronizedBase": _reduce_synchronized,
            _name(threading.local): _reduce_thread_local,
            **{name: partial(_refuse, reason) for name, reason in _REFUSED.items()},
        }

    def reduce(self, value: Any) -> Any:
        """Return what `__reduce__` would, or NotImplemented to leave the value to pickle."""
        if id(value) in self._streams and value is not None:
            return _standard_stream, (self._streams[id(value)],)
        kind = type(value)
        if kind not in self._by_class:
            self._by_class[kind] = self._rule_for(kind)
        rule = self._by_class[kind]
        return rule(value) if rule else NotImplemented

    def rule_for_many(self, kind: type) -> _Rule | None:
        """Return the rule for a kind of array or container, of which a job may hold millions."""
        is_common = issubclass(kind, dict | list) or _name(kind) in (
            "numpy.ndarray",
            "torch.Tensor",
        )
        return self._rule_for(kind) if is_common else None

    def _rule_for(self, kind: type) -> _Rule | None:
        if kind in copyreg.dispatch_table:
            return None
        if _name(kind) in self._exact:
            return self._exact[_name(kind)]
        for base in kind.__mro__:
            if _name(base) in self._inherited:
                return self._inherited[_name(base)]
            if not PICKLING_METHODS.isdisjoint(vars(base)):
                break
        return rule_for_container(kind) or rule_for_holder(kind, self._contents)


def explain_unpicklable(job: Any, error: Exception, culprit: Any) -> PoolError:
    """Return the error for a job that cannot be pickled. `culprit` was the last value tried."""
    path = JobContents(job, thorough=True).path_of(culprit)
    kind = _name(type(culprit)).removeprefix("builtins.")
    subject = path or "a part of the dataset, collate_fn or worker_init_fn"
    reason = str(error)
    if isinstance(error, RecursionError):
        reason = "It is nested too deeply. Flatten it, or call sys.setrecursionlimit."
    elif not isinstance(error, CannotTravel):
        reason = f"Pickle said: {reason.rstrip('.')}. {_ON_FIRST_USE}"
    return PoolError(
        f"{subject} cannot be pickled for a pool or a spawned worker. Its type is {kind}. {reason}"
    )


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _refuse(reason: str, value: Any) -> None:
    raise CannotTravel(reason)


def _standard_stream(name: str) -> Any:
    return getattr(sys, name)


def _reduce_shared_memory(memory: Any) -> Any:
    return SharedMemoryCopy, (memory.name, memory.buf or b"")


def _reduce_synchronized(value: Any) -> Any:
    return with_thread_lock, (value.get_obj(),)


def _reduce_lock(make: Any, lock: Any) -> Any:
    # Another thread may hold the lock for a moment. This thread could take its own RLock again.
    if getattr(lock, "_is_owned", bool)() or not lock.acquire(timeout=1):
        raise CannotTravel("It is held. Release it before the epoch starts.")
    lock.release()
    return make, ()


def _new_lock() -> Any:
    return threading.Lock()


def _reduce_process_lock(lock: Any, contents: JobContents) -> Any:
    warn(
        f"{contents.name_of(lock)} is a multiprocessing lock. A pool's workers and spawned workers "
        "each get a lock of their own, which does not keep the others out."
    )
    return _ProcessLock, (type(lock).__name__ == "RLock",)


class _ProcessLock:
    """Stands in for a multiprocessing lock, whose arguments differ from a thread lock's."""

    def __init__(self, is_recursive: bool) -> None:
        self._lock = threading.RLock() if is_recursive else threading.Lock()

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        return self._lock.acquire(block, max(timeout, 0) if block and timeout is not None else -1)

    def release(self, *_: Any) -> None:
        self._lock.release()

    __enter__, __exit__ = acquire, release


def _reduce_thread_local(local: Any) -> Any:
    """Keep this thread's attributes, as a fork does."""
    return _new_thread_local, (type(local),), dict(vars(local)) or None


def _new_thread_local(kind: Any) -> Any:
    return threading.local.__new__(kind)


def _reduce_cached_function(function: Any) -> Any:
    """Give a function that cannot be imported an empty cache."""
    found: Any = sys.modules.get(module := getattr(function, "__module__", ""))
    for part in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    if found is function and module not in ("__main__", "__mp_main__"):
        return NotImplemented
    attributes = {k: v for k, v in vars(function).items() if k != "cache_parameters"}
    return _cache, (function.__wrapped__, function.cache_parameters()), attributes


def _cache(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _refer_weakly(target: Any, is_method: bool = False) -> Any:
    if target is None:
        return weakref.ref(set())  # This reference is dead, as the original was.
    _weakly_held.append(target)
    return weakref.WeakMethod(target) if is_method else weakref.ref(target)


def _reduce_weak(container: Any, items: Any) -> Any:
    return type(container), (), list(items), None, None, _fill_weak


def _fill_weak(container: Any, items: list[Any]) -> None:
    _weakly_held.append(items)
    container.update(items)


def _reduce_proxy(proxy: Any, contents: JobContents) -> Any:
    return _connect_proxy, (contents.name_of(proxy), _key_digest(), *proxy.__reduce__())


def _key_digest() -> bytes:
    return hashlib.sha256(multiprocessing.current_process().authkey).digest()


def _connect_proxy(name: str, key_digest: bytes, rebuild: Any, arguments: Any) -> Any:
    """Connect to a Manager, but only from a process that has its key, as a spawned worker does."""
    if key_digest != _key_digest():
        raise PoolError(
            f"{name} is a proxy of a multiprocessing Manager, which a pool's worker on "
            f"{socket.gethostname()} cannot reach. Use a plain list or dict, or local workers."
        )
    return rebuild(*arguments)
