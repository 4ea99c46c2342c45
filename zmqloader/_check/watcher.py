"""Watches one process of a checked program: has its loaders examined, and stops it in time.

A loader is examined when the program begins to read it, because its dataset and its options are
final by then. The program then gets its real batches, in whole epochs, so that it can go on to
make more loaders. It is stopped before it trains, and the loaders that it has made and not read
are examined at that point.
"""

import atexit
import fcntl
import functools
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import WeakSet

from zmqloader._base import torch_private
from zmqloader._base.import_hooks import when_imported
from zmqloader._check import events
from zmqloader._check.events import Event, Kind, append_event

# A program that does not train with torch is stopped when it has read for this long, or this many
# batches, since it last began to read a loader from a new place.
_MOST_SECONDS = 30.0
_MOST_BATCHES = 200
_MOST_LOADERS = 100
_MOST_TRAINING_CALLS = 40  # optimizer steps and backward passes, while no loader has given a batch
_NAME = "_zmqloader_check_name"  # This attribute also goes with a copy or a pickle of a loader.
_NOT_TRAINING = (
    "the program had not begun to train with torch when it was stopped.\n  "
    "If it was in a pass that comes before training, skip or shorten that pass for the check."
)


def watch() -> None:
    """Put the hooks in place, in an interpreter that has yet to start its program."""
    path = os.environ[events.PATH_VARIABLE]
    if not os.path.exists(path):
        print("zmqloader check follows only processes on its own machine", file=sys.stderr)
        os._exit(3)
    watcher = _Watcher(path)
    when_imported("torch", watcher.hook_torch)
    when_imported("zmqloader._trainer.iterator", watcher.hook_iterator)


class _Found(BaseException):
    """Ends a loader's `__iter__` as soon as it asks for an iterator. It holds the arguments."""


class _Watcher:
    """The loaders that this process has made, and how far its program has got."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._unread: list[Any] = []
        self._examined: WeakSet[Any] = WeakSet()
        self._names: Counter[str] = Counter()
        self._places_read: set[str] = set()
        self._has_given_batch = False
        self._batches, self._since = 0, 0.0
        self._training_calls = self._backward_passes = 0
        self._is_examiner = False  # This process is a fork that examines a loader.
        self._seeks_options = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def hook_torch(self, torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook
        from torch.utils.data import DataLoader

        # Some subclasses do not call DataLoader.__init__, but all set the same attributes.
        _call_before(DataLoader, "__setattr__", self._on_attribute)
        _call_before(torch.autograd, "backward", self._on_backward)
        _call_before(torch.autograd, "grad", self._on_backward)
        _call_before(torch_private.base_iterator_class(), "__next__", self._on_batch)
        torch_private.before_each_torch_iterator(lambda loader: self._on_iterator(loader, None))
        register_optimizer_step_pre_hook(self._on_step)

    def hook_iterator(self, module: Any) -> None:
        def on_init(_: Any, loader: Any, options: Any) -> None:
            self._on_iterator(loader, options)

        _call_before(module.BatchIterator, "__init__", on_init)
        _call_before(module.BatchIterator, "__next__", self._on_batch)

    @property
    def _is_trainer(self) -> bool:
        """Return False in a worker, whose dataset may use loaders and optimizers of its own."""
        return not self._is_examiner and not sys.modules["torch"].utils.data.get_worker_info()

    def _on_attribute(self, loader: Any, attribute: str, _: Any) -> None:
        if attribute != "collate_fn" or _NAME in vars(loader) or not self._is_trainer:
            return
        if "batch_sampler" not in vars(loader):  # A subclass has set it ahead of DataLoader.
            return
        from zmqloader._check.origins import library_at_work, name_loader, rebuilt_from

        with self._lock:
            if (original := rebuilt_from(loader, self._unread)) is None:
                name = name_loader(loader, "made")
            else:
                self._unread = [other for other in self._unread if other is not original]
                self._tell("replaced", vars(original)[_NAME])
                name = f"{vars(original)[_NAME]}, rebuilt by {library_at_work(loader) or 'torch'}"
            self._give_name(loader, name)
            self._unread.append(loader)
            # Registering again puts this ahead of the handlers that remove the dataset's files.
            atexit.unregister(self._on_exit)
            atexit.register(self._on_exit)

    def _give_name(self, loader: Any, name: str) -> None:
        self._names[name] += 1
        vars(loader)[_NAME] = name + f" (#{self._names[name]})" * (self._names[name] > 1)
        self._tell("made", vars(loader)[_NAME])

    def _on_iterator(self, loader: Any, options: Any) -> None:
        """Examine a loader before its first iterator starts. `options` is None for torch's own."""
        if self._seeks_options:
            raise _Found(loader, options)
        if not self._is_trainer:
            return
        from zmqloader._check.origins import name_loader

        with self._lock:
            if loader in self._examined:
                return
            if _NAME not in vars(loader):
                self._give_name(loader, name_loader(loader, "first read"))
            self._examine(loader, lambda: (loader, options))
            if (place := vars(loader)[_NAME].partition(" (#")[0]) not in self._places_read:
                self._places_read.add(place)
                self._batches, self._since = 0, time.monotonic()
            if self._names.total() >= _MOST_LOADERS:
                self._stop(f"after it had made {self._names.total()} loaders")

    def _on_batch(self, _: Any) -> None:
        if not self._is_trainer:
            return
        self._has_given_batch = True
        self._batches += 1
        if self._batches > _MOST_BATCHES or time.monotonic() - self._since > _MOST_SECONDS:
            self._tell("unchecked", "Any loader that the program makes later", _NOT_TRAINING)
            self._stop(f"after it had read {self._batches - 1} batches without training")

    def _on_step(self, *_: Any) -> None:
        self._on_training("before an optimizer step", self._has_given_batch)

    def _on_backward(self, *_: Any, **__: Any) -> None:
        """Catch training without torch's optimizers. A first pass may only try out the model."""
        if sys.modules["torch"].compiler.is_compiling():  # Tracing a model does not train it.
            return
        self._backward_passes += self._has_given_batch
        self._on_training("before its second backward pass", self._backward_passes > 1)

    def _on_training(self, reason: str, is_due: bool) -> None:
        self._training_calls += 1
        if self._is_trainer and (is_due or self._training_calls > _MOST_TRAINING_CALLS):
            self._stop(reason if is_due else "because it trains without reading a loader")

    def _on_exit(self) -> None:
        if self._is_trainer:
            with self._lock:
                self._examine_unread(is_at_exit=True)

    def _stop(self, reason: str) -> NoReturn:
        """Examine the remaining loaders, and then wait to be killed."""
        from zmqloader._check.late_loaders import make_late_loaders
        from zmqloader._trainer.ranks import rank_and_size
        from zmqloader._workers.processes import flush_output

        self._lock.acquire()  # Any other thread now stops at its next hook.
        try:
            self._tell("stopping", text=reason)
            self._batches, self._since = 0, time.monotonic()
            try:
                make_late_loaders()
            except Exception as error:
                self._tell("unchecked", "The validation loaders", f"making them raised {error!r}")
            self._examine_unread(is_at_exit=False)
            flush_output()
            ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
            self._tell("stopped", text=ranks if ranks.isdecimal() else str(rank_and_size()[1]))
            with open(self._path) as file:
                fcntl.flock(file, fcntl.LOCK_SH)
        finally:
            os._exit(3)

    def _examine_unread(self, is_at_exit: bool) -> None:
        for loader in self._unread[:_MOST_LOADERS]:
            self._examine(loader, functools.partial(self._seek_options, loader), is_at_exit)

    def _seek_options(self, loader: Any) -> tuple[Any, Any]:
        """Begin to read a loader, to learn what it would pass to its iterator."""
        from zmqloader._check.isolation import Failed

        self._seeks_options = True
        try:
            next(iter(loader), None)
        except _Found as found:
            return found.args[0], found.args[1]
        finally:
            self._seeks_options = False
        raise Failed("its __iter__ does not use DataLoader's.")

    def _examine(
        self, loader: Any, resolve: Callable[[], tuple[Any, Any]], is_at_exit: bool = False
    ) -> None:
        """Examine a loader in a fork, where `resolve` gives the loader to read and its options."""
        import zmqloader._trainer.iterator  # noqa: F401 - Each fork would have to import it.
        from zmqloader._check.faults.examination import examine, prepare_process
        from zmqloader._check.isolation import Failed, call_in_fork

        name, trainer = vars(loader)[_NAME], os.getpid()

        def in_fork() -> None:
            self._is_examiner = True
            del os.environ[events.PATH_VARIABLE]
            prepare_process()
            for kind, text in examine(*resolve(), is_at_exit):
                append_event(self._path, Event(trainer, kind, name, text))

        self._examined.add(loader)
        self._unread = [other for other in self._unread if other is not loader]
        self._tell("begun", name)
        started = time.monotonic()
        try:
            call_in_fork(in_fork, events.LOADER_SECONDS)
        except (Failed, OSError, RuntimeError) as error:
            self._tell("unchecked", name, str(error))
        self._since += time.monotonic() - started
        self._tell("ended", name)

    def _tell(self, kind: Kind, loader: str = "", text: str = "") -> None:
        append_event(self._path, Event(os.getpid(), kind, loader, text))


def _call_before(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Make a function of a class or a module first call `hook`, with the same arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*arguments: Any, **keywords: Any) -> Any:
        hook(*arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, hooked)
