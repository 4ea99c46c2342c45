"""Reads an iterable dataset, and saves and restores its place by torchdata's protocol."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from zmqloader._pool.generators import restored, set_states, states_of
from zmqloader._pool.job import Bookmark, Job
from zmqloader._pool.owned_generators import OwnedGenerators
from zmqloader._pool.progress import Progress
from zmqloader._store.freezing import freeze, thaw
from zmqloader._store.values import Unstorable
from zmqloader._wire.pickling import global_generators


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
        self._bookmark = job.bookmarks[worker_id or 0] if job.bookmarks else Bookmark()
        self._samples: Iterator[Any] = iter(())
        self._position = 0
        self._owned: dict[str, Any] | None = None

    def start(self, shared_seed: int | None, make_batch: Callable[[], object]) -> None:
        """Call before each epoch. Only a DataPipe has a shared seed."""
        self._progress.enter("starting the IterableDataset")
        self._samples = iter(())
        if shared_seed is not None:
            import torch.utils.data

            generator = torch.Generator().manual_seed(shared_seed)
            torch.utils.data.graph_settings.apply_random_seed(self._job.dataset, generator)
        bookmark, self._bookmark = self._bookmark, Bookmark()
        if bookmark.state:
            self._load(thaw(bookmark.state))
        else:
            self._rewind()
        for left in reversed(range(bookmark.ends_since)):
            shared = global_generators().values() if self._in_trainer else ()
            with restored(shared), suppress(EndOfStream):
                while True:
                    make_batch()
            if left or not bookmark.is_over:
                self._rewind()

    def pull(self, check: Callable[[Any], Any]) -> list[Any]:
        size = self._job.batch_size or 1
        samples: list[Any] = []
        while len(samples) < size and not self.has_run_out:  # some iterators would start over
            name = "sample {} of the IterableDataset".format
            self._progress.enter("loading", name, self._position)
            self._position += 1
            try:
                samples.append(check(next(self._samples)))
            except StopIteration:
                self.has_run_out = True
        if not samples or (self._job.drop_last and len(samples) < size):
            raise EndOfStream
        return samples

    def save(self) -> bytes:
        """Empty if there is no state to save. Otherwise a dict, or the text of an obstacle."""
        dataset, samples = self._job.dataset, self._samples
        stateful = is_stateful(dataset) and dataset is not samples, is_stateful(samples)
        if self.has_run_out or not (self._job.saves_streams and any(stateful)):
            return b""
        self._progress.enter("saving the IterableDataset's state")
        # The trainer's global generators are saved with the rest of its state.
        shared = {} if self._in_trainer else global_generators()
        try:
            state = {
                "dataset": dataset.state_dict() if stateful[0] else None,
                "iterator": samples.state_dict() if stateful[1] else None,  # type: ignore[attr-defined]
                "generators": states_of(self._owned_generators() | shared),
                "position": self._position,
            }
            return freeze(state)
        except Exception as error:  # which must not end a run that may never be resumed
            return freeze(explain_unsaved("the IterableDataset", error))

    def _load(self, state: dict[str, Any]) -> None:
        if state["dataset"] is not None:
            self._job.dataset.load_state_dict(state["dataset"])
        self._rewind()
        if state["iterator"] is not None:
            self._samples.load_state_dict(state["iterator"])  # type: ignore[attr-defined]
        if "torch" in state["generators"]:
            import torch  # noqa: F401
        set_states(self._owned_generators() | global_generators(), state["generators"])
        self._position = state["position"]

    def _rewind(self) -> None:
        self._samples, self._position, self.has_run_out = iter(self._job.dataset), 0, False

    def _owned_generators(self) -> dict[str, Any]:
        if self._owned is None:
            self._owned = OwnedGenerators(self._job).by_path
        return self._owned


def explain_unsaved(owner: str, error: Exception) -> str:
    if isinstance(error, Unstorable):
        return f"the state of {owner} {str(error).replace('a store', 'a checkpoint').rstrip('.')}"
    return f"the state_dict() of {owner} raised {error!r}"
