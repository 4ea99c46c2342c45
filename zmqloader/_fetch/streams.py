"""This module reads an iterable dataset, and saves and restores its position.

It uses torchdata's protocol: the dataset or its iterator has `state_dict` and `load_state_dict`.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter, thread_time
from typing import Any

from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import OwnedGenerators, restored, set_states, states_of
from zmqloader._fetch.job import STATE_SKIPPED, Job, StreamPosition
from zmqloader._fetch.object_graph import find_objects
from zmqloader._fetch.progress import Progress
from zmqloader._store.records import deserialize, serialize
from zmqloader._store.values import Unstorable

# A state is saved after every batch if that takes at most _CHEAP_SECONDS. A slower one is saved
# less often, so that saving takes about _MAX_TIME_FRACTION of the time.
_CHEAP_SECONDS = 0.002
_MAX_TIME_FRACTION = 0.05
_SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"


class EndOfStream(Exception):
    """An iterable dataset has no further batch."""


def is_stateful(value: Any) -> bool:
    """Return True if the value's class has `state_dict` and `load_state_dict`.

    Only the class counts, because a wrapper that forwards attributes would return the state of the
    object inside it as if that were its own.
    """
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def has_incomplete_state(dataset: Any) -> bool:
    """Return True for a shuffled Hugging Face stream, whose state leaves out its buffer."""
    return "datasets" in sys.modules and bool(
        find_objects({"dataset": dataset}, lambda value: type(value).__name__ == _SHUFFLE_BUFFER)
    )


class Stream:
    """Reads one process's copy of an iterable dataset. `worker_id` is None in the trainer."""

    def __init__(self, job: Job, progress: Progress, worker_id: int | None) -> None:
        self.has_run_out = False
        self._job = job
        self._progress = progress
        self._in_trainer = worker_id is None
        self._iterator: Any = iter(())
        self._samples_read = 0
        self._next_save = 0.0  # no state is saved before this time
        self._owned: dict[str, Any] | None = None

    def start(
        self, position: StreamPosition, shared_seed: int | None, make_batch: Callable[[], object]
    ) -> None:
        """Begin an epoch at `position`.

        To get there, it calls `make_batch` for each batch since the saved state, and discards the
        result. Only a DataPipe has a `shared_seed`.
        """
        self._progress.enter("starting the IterableDataset")
        self._iterator = iter(())
        if shared_seed is not None:
            import torch.utils.data

            generator = torch.Generator().manual_seed(shared_seed)
            torch.utils.data.graph_settings.apply_random_seed(self._job.dataset, generator)
        self._next_save = 0.0
        # The trainer's global generators were restored with the rest of its state, so reading
        # forward must not change them.
        shared = global_generators().values() if self._in_trainer and any(position) else ()
        with restored(shared):
            self._load(deserialize(position.state)) if position.state else self._restart()
            for number in range(position.ends_since):
                if number:
                    self._restart()
                with suppress(EndOfStream):
                    while True:
                        make_batch()
        if position.ends_since and not position.is_over:
            self._restart()
        with restored(shared):
            for _ in range(position.batches_since):
                make_batch()

    def next_samples(self, check: Callable[[Any], Any]) -> list[Any]:
        """Return the next batch's samples, each passed through `check`, or raise EndOfStream."""
        size = self._job.batch_size or 1
        samples: list[Any] = []
        while len(samples) < size and not self.has_run_out:  # some iterators restart after the end
            name = "sample {} of the IterableDataset".format
            self._progress.enter("loading", name, self._samples_read)
            self._samples_read += 1
            try:
                samples.append(check(next(self._iterator)))
            except StopIteration:
                self.has_run_out = True
        if not samples or (self._job.drop_last and len(samples) < size):
            raise EndOfStream
        return samples

    def save_if_due(self) -> bytes:
        """Return the state to send with a batch, STATE_SKIPPED if too soon, or b"" if none."""
        if self.has_run_out or not any(self._stateful()):
            return b""
        if perf_counter() < self._next_save:
            return STATE_SKIPPED
        started, state = thread_time(), self.save()
        if (took := thread_time() - started) > _CHEAP_SECONDS:
            self._next_save = perf_counter() + took / _MAX_TIME_FRACTION
        return state

    def save(self) -> bytes:
        """Return the serialized state, which is a dict, or a str that says why there is none."""
        self._progress.enter("saving the IterableDataset's state")
        holders = zip((self._job.dataset, self._iterator), self._stateful(), strict=True)
        try:
            dataset, iterator = (holder.state_dict() if has else None for holder, has in holders)
            generators = states_of(self._owned_generators() | global_generators())
            return serialize(
                {
                    "dataset": dataset,
                    "iterator": iterator,
                    "generators": generators,
                    "position": self._samples_read,
                }
            )
        except Exception as error:  # the run may never be resumed, so this must not end it
            return serialize(explain_unsaved("the IterableDataset", error))

    def _stateful(self) -> tuple[bool, bool]:
        """Return whether the dataset has a state, and whether its iterator has one.

        A dataset that is its own iterator counts only as the iterator.
        """
        dataset, samples = self._job.dataset, self._iterator
        return is_stateful(dataset) and dataset is not samples, is_stateful(samples)

    def _load(self, state: dict[str, Any]) -> None:
        if state["dataset"] is not None:
            self._job.dataset.load_state_dict(state["dataset"])
        self._restart()
        if state["iterator"] is not None:
            self._iterator.load_state_dict(state["iterator"])
        if "torch" in state["generators"]:
            # global_generators() includes torch's only once torch has been imported.
            import torch  # noqa: F401
        set_states(self._owned_generators() | global_generators(), state["generators"])
        self._samples_read = state["position"]

    def _restart(self) -> None:
        self._iterator, self._samples_read, self.has_run_out = iter(self._job.dataset), 0, False

    def _owned_generators(self) -> dict[str, Any]:
        if self._owned is None:
            self._owned = OwnedGenerators(self._job).by_path
        return self._owned


def explain_unsaved(owner: str, error: Exception) -> str:
    """Return the words that say why the state of `owner` could not be saved."""
    if isinstance(error, Unstorable):
        return f"the state of {owner} {str(error).replace('a store', 'a checkpoint').rstrip('.')}"
    return f"the state_dict() of {owner} raised {error!r}"
