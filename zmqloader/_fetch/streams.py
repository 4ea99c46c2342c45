"""Reads an iterable dataset, and saves and restores its place by torchdata's protocol."""

from collections.abc import Callable
from contextlib import suppress
from time import perf_counter, thread_time
from typing import Any

from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import OwnedGenerators, restored, set_states, states_of
from zmqloader._fetch.job import Job, StreamPosition
from zmqloader._fetch.progress import Progress
from zmqloader._store.records import deserialize, serialize
from zmqloader._store.values import Unstorable

SKIPPED = b"-"  # in place of a state
_CHEAP_SECONDS = 0.002  # a state that takes longer to save may take only a share of the time
_MAX_TIME_FRACTION = 0.05


class EndOfStream(Exception):
    """An iterable dataset has no further batch."""


def is_stateful(value: Any) -> bool:
    """By its class, as a wrapper that forwards attributes would pass off another's state."""
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class Stream:
    def __init__(self, job: Job, progress: Progress, worker_id: int | None) -> None:
        self.has_run_out = False
        self._job = job
        self._progress = progress
        self._in_trainer = worker_id is None
        self._resume_from = job.bookmarks[worker_id or 0] if job.bookmarks else StreamPosition()
        self._iterator: Any = iter(())
        self._samples_read = 0
        self._next_save = 0.0
        self._owned: dict[str, Any] | None = None

    def start(self, shared_seed: int | None, make_batch: Callable[[], object]) -> None:
        """Call before each epoch. Only a DataPipe has a shared seed."""
        self._progress.enter("starting the IterableDataset")
        self._iterator = iter(())
        if shared_seed is not None:
            import torch.utils.data

            generator = torch.Generator().manual_seed(shared_seed)
            torch.utils.data.graph_settings.apply_random_seed(self._job.dataset, generator)
        position, self._resume_from = self._resume_from, StreamPosition()
        self._next_save = 0.0
        # The trainer's global generators are restored with the rest of its state.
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
        size = self._job.batch_size or 1
        samples: list[Any] = []
        while len(samples) < size and not self.has_run_out:  # some iterators would start over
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
        """Empty if there is no state to save."""
        if self.has_run_out or not (self._job.saves_streams and any(self._stateful())):
            return b""
        if perf_counter() < self._next_save:
            return SKIPPED
        started, state = thread_time(), self.save()
        if (took := thread_time() - started) > _CHEAP_SECONDS:
            self._next_save = perf_counter() + took / _MAX_TIME_FRACTION
        return state

    def save(self) -> bytes:
        """A frozen dict, or the text of an obstacle."""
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
        except Exception as error:  # which must not end a run that may never be resumed
            return serialize(explain_unsaved("the IterableDataset", error))

    def _stateful(self) -> tuple[bool, bool]:
        dataset, samples = self._job.dataset, self._iterator
        return is_stateful(dataset) and dataset is not samples, is_stateful(samples)

    def _load(self, state: dict[str, Any]) -> None:
        if state["dataset"] is not None:
            self._job.dataset.load_state_dict(state["dataset"])
        self._restart()
        if state["iterator"] is not None:
            self._iterator.load_state_dict(state["iterator"])
        if "torch" in state["generators"]:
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
    if isinstance(error, Unstorable):
        return f"the state of {owner} {str(error).replace('a store', 'a checkpoint').rstrip('.')}"
    return f"the state_dict() of {owner} raised {error!r}"
