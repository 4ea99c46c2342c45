"""Tracks how far the loop over a loader that accelerate has prepared has got.

accelerate's loader, called the outer one here, reads from a DataLoader inside it. It stays a step
ahead of the loop, and with `dispatch_batches` a step takes a batch for each process. So the inner
loader's own position is too late for a state. `InnerLoader` notes the position after each batch,
and saves the one that the loop has reached.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from zmqloader._base.errors import ZmqLoaderError
from zmqloader._trainer.frameworks.torchdata import is_torchdatas
from zmqloader._trainer.install import options_of
from zmqloader._trainer.loader import KEYWORDS, as_zmqloader
from zmqloader._trainer.resources import Resources
from zmqloader._trainer.resume.epoch_run import EpochRun, Position
from zmqloader._trainer.resume.state import STATE_VERSION
from zmqloader._trainer.resume.state_checks import decode_and_check_state


@dataclasses.dataclass
class LoopProgress:
    """How far the loop has got. A loader that skips batches shares this with its original."""

    taken: EpochRun | None = None  # the epoch as the loop has seen it, until that epoch ends
    iteration: int | None = None  # accelerate's number for that epoch
    is_last: bool = False  # the loop has taken the last batch, and has not asked for another
    is_loaded: bool = False  # a state has been loaded, and no loop has begun since
    # A process that only receives dispatched batches has no position, so it counts by itself.
    epoch: int = 0
    batches: int = 0


class InnerLoader:
    """Stands in for the DataLoader inside a prepared loader, and adds ZmqLoader's methods to it.

    Args:
        per_step: how many of its batches make one step of the loop.
        only_receives: another process makes the batches, and dispatches them to this one.
        skipped: how many batches to leave out at the start of each epoch.
    """

    def __init__(
        self,
        loader: Any,
        per_step: int,
        only_receives: bool,
        skipped: int = 0,
        progress: LoopProgress | None = None,
    ) -> None:
        self.inner = loader
        self.per_step = per_step
        self.only_receives = only_receives
        self.skipped = skipped
        self.progress = progress or LoopProgress()
        # The epoch as it was after each of the latest batches, with the count of batches by then.
        self._recent: deque[tuple[int, EpochRun]] = deque(maxlen=2 * per_step + 1)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """accelerate's loader passes for an instance of this class."""
        return type(self.inner)

    def __getattr__(self, name: str) -> Any:
        if name in KEYWORDS and name not in vars(self.inner):
            return getattr(options_of(self.inner), name)
        return getattr(self.inner, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return InnerLoader, (self.inner, self.per_step, self.only_receives, self.skipped)

    def __len__(self) -> int:
        return max(0, len(self.inner) - self.skipped)

    def __iter__(self) -> Iterator[Any]:
        if self.skipped and not self.only_receives:
            self._skip()
        batches: Iterator[Any] = iter(self.inner)
        if self.only_receives:
            return batches
        current = Resources.of(self.inner).history.current
        assert current is not None
        self._recent.clear()
        self.progress.taken = self._note(0, current)
        return self._noting_each(batches, current)

    def begin(self, iteration: int) -> None:
        """Note that a loop begins, which accelerate numbers `iteration`."""
        progress, history = self.progress, Resources.of(self.inner).history
        taken, current = progress.taken, history.current
        if taken and taken.is_peek and current and not current.position.finished:
            current.position = (
                taken.position
            )  # The batches fetched ahead must not make it an epoch.
        is_new = current is None and history.loaded_state is None
        if is_new and iteration and options_of(self.inner).seeding == "sample":
            # A run that resumes with `set_epoch` alone must not repeat the first epoch's draws.
            self._move(epoch=iteration, passes=iteration)
        if not progress.is_loaded:
            progress.epoch, progress.batches = progress.epoch + (progress.batches > 1), 0
        progress.batches = max(progress.batches, self.skipped)
        progress.taken, progress.iteration = None, iteration
        progress.is_last = progress.is_loaded = False

    def advance(self, steps: int, is_last: bool) -> None:
        """Note that the loop is about to get the last batch of its first `steps` steps."""
        self.progress.batches += self.per_step
        self.progress.is_last = is_last
        for count, noted in self._recent:
            if count <= steps * self.per_step:
                self.progress.taken = noted

    def end(self) -> None:
        """Note that the loop has run to its end."""
        progress = self.progress
        progress.taken, progress.iteration, progress.is_last = None, None, False
        progress.epoch, progress.batches = progress.epoch + 1, 0
        self._recent.clear()

    def save(self, iteration: int, ends_at_last_batch: bool) -> dict[str, Any]:
        """Return the state after the loop's last step. `iteration` is that of the next loop.

        With `ends_at_last_batch`, an epoch is over as soon as the loop has its last batch.
        """
        progress = self.progress
        is_over = ends_at_last_batch and progress.is_last and not progress.is_loaded
        if progress.iteration is not None:
            iteration = progress.iteration + is_over
        if self.only_receives:
            epoch, batches = progress.epoch + is_over, 0 if is_over else progress.batches
            state = {"version": STATE_VERSION, "epoch": epoch, "batches": batches}
        else:
            state = self._state_at(None if is_over else progress.taken)
        is_last = progress.is_last and not is_over
        return {**state, "accelerate": {"iteration": iteration, "is_last": is_last}}

    def load(self, state: Mapping[str, Any]) -> int:
        """Load a state, and return accelerate's number for the epoch that comes next."""
        if is_torchdatas(state):
            raise ZmqLoaderError(
                "torchdata's StatefulDataLoader wrote this state, and zmqloader cannot tell from "
                "it which batches are left. Resume without zmqloader, or drop the state "
                "(dl_state_dict.bin in a checkpoint) and use accelerate's skip_first_batches."
            )
        is_receivers = (
            isinstance(state, Mapping) and "accelerate" in state and "details" not in state
        )
        if self.only_receives:
            if not is_receivers:
                decode_and_check_state(state)
        elif is_receivers:
            raise ZmqLoaderError(
                "this state has no position, because its process only received dispatched "
                "batches. Save the state of the main process."
            )
        else:
            as_zmqloader(self.inner).load_state_dict(state)
        self.close()
        extra = state.get("accelerate", {"iteration": state["epoch"], "is_last": False})
        loaded = LoopProgress(None, None, extra["is_last"], True, state["epoch"], state["batches"])
        vars(self.progress).update(vars(loaded))
        return int(extra["iteration"])

    def replay(self, *arguments: Any, **keywords: Any) -> Any:
        """See `ZmqLoader.replay`. A batch that failed while it was fetched ahead is the default."""
        if self.only_receives:
            raise ZmqLoaderError("with dispatch_batches, only the main process can replay a batch")
        current = Resources.of(self.inner).history.current
        with self._rewound(None if current and current.failed else self.progress.taken):
            return as_zmqloader(self.inner).replay(*arguments, **keywords)

    def stats(self, *, reset: bool = False) -> Any:
        """See `ZmqLoader.stats`."""
        return as_zmqloader(self.inner).stats(reset=reset)

    def close(self) -> None:
        """See `ZmqLoader.close`."""
        as_zmqloader(self.inner).close()
        if hasattr(self.inner, "load_state_dict"):
            self.inner.load_state_dict({})  # This makes torchdata forget its iterator.

    def _state_at(self, taken: EpochRun | None) -> dict[str, Any]:
        current = Resources.of(self.inner).history.current
        with self._rewound(taken):
            state = as_zmqloader(self.inner).state_dict()
        ahead = current.position.done - taken.position.done if current and taken else 0
        if ahead == 1 and current and current.in_process_stream:
            # The trainer's generators have made the next batch's draws already.
            return dataclasses.replace(decode_and_check_state(state), looks_ahead=True).to_dict()
        return state

    def _noting_each(self, batches: Iterator[Any], current: EpochRun) -> Iterator[Any]:
        for count, batch in enumerate(batches, 1):
            self._note(count, current)
            yield batch

    def _note(self, count: int, current: EpochRun) -> EpochRun:
        noted = copy.copy(current)
        # A stream in this process will have read on by the time of a save, so it must not be asked.
        noted.position, noted.in_process_stream = copy.deepcopy(current.position), None
        self._recent.append((count, noted))
        return noted

    @contextmanager
    def _rewound(self, taken: EpochRun | None) -> Iterator[None]:
        """Make the loader's history end at `taken` within the block, unless that is None."""
        history = Resources.of(self.inner).history
        current, history.current = history.current, taken or history.current
        try:
            yield
        finally:
            history.current = current

    def _skip(self) -> None:
        """Make the next iterator resume after the skipped batches, which so keep their seeds."""
        batches = iter(self.inner)  # This chooses the epoch's seed and order.
        Resources.of(self.inner).history.loaded_state = None  # That iterator has used it.
        done = as_zmqloader(self.inner).state_dict()["batches"]
        self._move(position=Position(max(done, self.skipped)))
        del batches

    def _move(self, **changes: Any) -> None:
        """Load the loader's own state, with some of its fields changed."""
        loader = as_zmqloader(self.inner)
        state = decode_and_check_state(loader.state_dict())
        loader.load_state_dict(dataclasses.replace(state, **changes).to_dict())
