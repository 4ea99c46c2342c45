"""This module reads an iterable dataset, and saves and restores its position.

It uses torchdata's protocol: the dataset or its iterator has `state_dict` and `load_state_dict`. A
dataset without a usable state is brought back to the origin of its epoch, and is read from there.

An origin holds what `iter(dataset)` depended on: the dataset's `DatasetPlace`, and the generators.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import perf_counter, thread_time
from typing import Any

from zmqloader._base.errors import warn
from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import find_generators, restored, set_states, states_of
from zmqloader._fetch.job import TO_THE_END, Job, StreamNews, StreamPosition
from zmqloader._fetch.progress import Progress
from zmqloader._fetch.stream.dataset_place import DatasetPlace, LateGenerators, with_changes
from zmqloader._fetch.stream.dataset_place import is_stateful as is_stateful
from zmqloader._fetch.stream.sample_digest import SampleDigest
from zmqloader._store.records import deserialize, serialize
from zmqloader._store.values import Unstorable

# A state is saved after every batch if that takes at most _CHEAP_SECONDS. A slower one is saved
# less often, so that saving takes about _MAX_TIME_FRACTION of the time.
_CHEAP_SECONDS = 0.002
_MAX_TIME_FRACTION = 0.05


class EndOfStream(Exception):
    """An iterable dataset has no further batch."""


class Stream:
    """Reads one process's copy of an iterable dataset. `worker_id` is None in the trainer."""

    def __init__(self, job: Job, progress: Progress, worker_id: int | None) -> None:
        self.has_run_out = False
        self.caught_up_with: dict[str, Any] = {}  # the global generators after catching up
        self._job = job
        self._progress = progress
        self._in_trainer = worker_id is None
        self._place: DatasetPlace | None = None
        self._iterator: Any = iter(())
        self._shared_seed: int | None = None
        self._samples_read = 0
        self._saves = 0  # since the iterator was made
        self._next_save = 0.0  # no state is saved before this time
        self._owned: dict[str, Any] | None = None
        self._digest: SampleDigest | None = None  # None if there is a state
        self._origin: dict[str, Any] | None = None  # kept until the first batch has been made
        self._is_catching_up = False

    @property
    def place(self) -> DatasetPlace:
        self._place = self._place or DatasetPlace(self._job.dataset)
        return self._place

    @place.setter
    def place(self, place: DatasetPlace) -> None:
        self._place = place

    @property
    def has_state(self) -> bool:
        return self._digest is None

    @property
    def origin(self) -> bytes:
        """The origin of an epoch that has given no batch yet, or else b""."""
        return b"" if self._origin is None else serialize(self._origin)

    def start(
        self, position: StreamPosition, shared_seed: int | None, make_batch: Callable[[], object]
    ) -> None:
        """Begin an epoch at `position`. Only a DataPipe has a `shared_seed`.

        To get there, it calls `make_batch` for each batch since the saved state or origin, and
        discards the result.
        """
        self._progress.enter("starting the IterableDataset")
        self._shared_seed, self._next_save = shared_seed, 0.0
        if position.earlier_epochs:
            place = deserialize(position.origin)["place"] if position.origin else None
            self.repeat_earlier_epochs(position, place, make_batch)
        saved = position.origin if position.earlier_epochs else position.state or position.origin
        if not (saved or position.batches_since or position.is_over):
            self._restart()
            return
        with self._catching_up():
            self._load(saved, make_batch)
            self._read_past(TO_THE_END if position.is_over else position.batches_since, make_batch)
            if position.digest and self._digest is not None:
                self._digest.check(position.digest)
            self.caught_up_with = states_of(global_generators())

    def repeat_earlier_epochs(
        self,
        position: StreamPosition,
        place: Mapping[str, Any] | None,
        make_batch: Callable[[], object],
    ) -> None:
        """Leave the dataset as it was before the epoch that `position` is in.

        If the user has since changed it to `place`, as `set_epoch` does, the reading is repeated
        with that change. Merely loading `place` would also load the position that the reading left.
        """
        for number, batches in enumerate(position.earlier_epochs):
            with self._catching_up():
                self._load(b"" if number else position.state, make_batch)
                self._read_past(batches, make_batch)
        self._iterator = iter(())
        if place and position.state and (changes := self.place.changes_to(place)):
            changed = position._replace(state=with_changes(position.state, changes))
            self.repeat_earlier_epochs(changed, None, make_batch)

    def next_samples(self, check: Callable[[Any], Any]) -> list[Any]:
        """Return the next batch's samples, each passed through `check`, or raise EndOfStream."""
        size, next_sample = self._job.batch_size or 1, self.place.hugging_face.next_sample
        samples: list[Any] = []
        if self._origin is not None and self._in_trainer and not self.has_state:
            # The loop may have drawn from these since iter(), and a generator function starts now.
            self._origin["first"] = states_of(global_generators())
        while len(samples) < size and not self.has_run_out:  # some iterators restart after the end
            name = "sample {} of the IterableDataset".format
            self._progress.enter("loading", name, self._samples_read)
            self._samples_read += 1
            try:
                samples.append(check(next_sample(self._iterator)))
            except StopIteration:
                self.has_run_out = True
        if not samples or (self._job.drop_last and len(samples) < size):
            raise EndOfStream
        if self._digest is not None:
            for sample in samples:
                self._digest.add(sample)
        return samples

    def save_if_due(self) -> bytes:
        """Return the packed StreamNews to send with a batch."""
        origin = b"" if self._is_catching_up or self.place.needs_history else self.origin
        self._origin = None
        if self._digest is not None:
            return StreamNews(b"", origin, self._digest.to_bytes()).pack()
        if self.has_run_out or self._is_catching_up or perf_counter() < self._next_save:
            return StreamNews(b"", origin).pack()
        with self._delaying_next_save():
            return StreamNews(self.save()).pack()

    def save(self) -> bytes:
        """Return the serialized state, which is a dict, or a str that says why there is none."""
        self._progress.enter("saving the IterableDataset's state")
        self._saves += 1
        if self._saves.bit_count() == 1:  # The dataset may have made new generators.
            self._owned = None
        holders = zip((self._job.dataset, self._iterator), self._stateful(), strict=True)
        try:
            dataset, iterator = (holder.state_dict() if has else None for holder, has in holders)
            return serialize(
                {
                    "dataset": dataset,
                    "iterator": iterator,
                    "generators": states_of(self._generators()),
                    "position": self._samples_read,
                }
            )
        except Exception as error:  # the run may never be resumed, so this must not end it
            return serialize(explain_unsaved("the IterableDataset", error))

    def next_origin(self) -> bytes:
        """Return the next epoch's origin, or b"" if that alone does not tell where it starts."""
        return b"" if self.place.needs_history else serialize(self._new_origin())

    def _stateful(self) -> tuple[bool, bool]:
        """Return whether the dataset has a usable state, and whether its iterator has one.

        A dataset that is its own iterator counts only as the iterator.
        """
        return (
            self.place.has_state and self._job.dataset is not self._iterator,
            is_stateful(self._iterator) and not self.place.has_incomplete_state,
        )

    def _load(self, saved: bytes, make_batch: Callable[[], object]) -> None:
        """Make a new iterator from a state, from an origin, or given b"" as the dataset is now."""
        state = deserialize(saved) if saved else {}
        if "torch" in state.get("generators", ()):
            # global_generators() includes torch's only once torch has been imported.
            import torch  # noqa: F401
        if "position" in state:
            self._load_state(saved)
            if (late := self._late_generators(state["generators"], make_batch)).missing:
                late.make_for_state(saved, self._load_state, self.save)
            return
        if state:
            self.make_late_generators(state["generators"], make_batch)
            # Workers may share a Hugging Face stream's epoch with the trainer, which has set it.
            self.place.load(state["place"] | ({} if self._in_trainer else {"hugging_face": {}}))
            self._owned = None
            set_states(self._generators(), state["generators"])
        self._restart()
        set_states(global_generators(), state.get("first", {}))

    def make_late_generators(
        self, saved: Mapping[str, Any], make_batch: Callable[[], object]
    ) -> None:
        """Have the dataset make those of the saved generators that it lacks. Load a place next."""
        if (late := self._late_generators(saved, make_batch)).missing:
            self.has_run_out = True  # The trial needs a new iterator.
            late.make()
            self._iterator = iter(())
            self.place.carried.undo()

    def _late_generators(
        self, saved: Mapping[str, Any], make_batch: Callable[[], object]
    ) -> LateGenerators:
        def read() -> bool:
            if self.has_run_out:
                self._restart(has_origin=False)
            self._read_past(1, make_batch)
            return not self.has_run_out

        return LateGenerators(self._roots(), saved, read)

    def _load_state(self, saved: bytes) -> None:
        state = deserialize(saved)
        if self.place.has_incomplete_state:
            warn(
                "this state is from zmqloader 0.1.0, which did not save what a Hugging Face stream "
                "has in its shuffle buffer. This epoch will lack those samples."
            )
        with self.place.hugging_face.loaded_for_one_epoch():
            if state["dataset"] is not None:
                self._job.dataset.load_state_dict(state["dataset"])
            self._restart(has_origin=False)
        if state["iterator"] is not None:
            self._iterator.load_state_dict(state["iterator"])
        set_states(self._generators(), state["generators"])
        self._samples_read = state["position"]

    def _restart(self, has_origin: bool = True) -> None:
        self._iterator, self._origin, self._owned, self._saves = iter(()), None, None, 0
        self.place.hugging_face.forget_loaded()
        # The trainer knows where a worker starts if it can work that out from the history.
        if has_origin and (self._in_trainer or not self.place.needs_history):
            self._origin, self._owned = self._new_origin(), None
        if self._shared_seed is not None:
            import torch.utils.data

            generator = torch.Generator().manual_seed(self._shared_seed)
            torch.utils.data.graph_settings.apply_random_seed(self._job.dataset, generator)
        self._iterator, self._samples_read, self.has_run_out = iter(self._job.dataset), 0, False
        self._digest = None if any(self._stateful()) else SampleDigest()

    def _new_origin(self) -> dict[str, Any]:
        generators = states_of(self._generators())
        with self._delaying_next_save():
            return {"place": self.place.save(), "generators": generators}

    def _read_past(self, batches: int, make_batch: Callable[[], object]) -> None:
        with suppress(EndOfStream):
            while batches:  # TO_THE_END is negative, so it never gets to 0.
                make_batch()
                batches -= 1

    @contextmanager
    def _catching_up(self) -> Iterator[None]:
        """Save nothing within the block, and give no more batches if it fails.

        The trainer's global generators were restored with the rest of its state, so they are kept.
        """
        self._is_catching_up = True
        try:
            with restored(global_generators().values() if self._in_trainer else ()):
                yield
        except Exception:
            self.has_run_out = True
            raise
        finally:
            self._is_catching_up = False

    @contextmanager
    def _delaying_next_save(self) -> Iterator[None]:
        started = thread_time()
        yield
        if (took := thread_time() - started) > _CHEAP_SECONDS:
            self._next_save = perf_counter() + took / _MAX_TIME_FRACTION

    def _generators(self) -> dict[str, Any]:
        """Return all generators by name. The dataset may make new ones when its epoch starts."""
        if self._owned is None:
            self._owned = find_generators(self._roots())
        return self._owned | global_generators()

    def _roots(self) -> dict[str, Any]:
        # Saved states depend on the generators' paths, so these two names must not change.
        return {"dataset": self._job.dataset, "collate_fn": self._job.collate_fn}


def explain_unsaved(owner: str, error: Exception) -> str:
    """Return the words that say why the state of `owner` could not be saved."""
    if isinstance(error, Unstorable):
        return f"the state of {owner} {str(error).replace('a store', 'a checkpoint').rstrip('.')}"
    return f"the state_dict() of {owner} raised {error!r}"
