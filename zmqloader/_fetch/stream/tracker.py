"""This module follows one copy of an iterable dataset through an epoch, from the trainer."""

from typing import NamedTuple

from zmqloader._fetch.job import TO_THE_END, StreamPosition
from zmqloader._store.records import serialize
from zmqloader._wire.messages import Report

RAISED_EARLIER = "the IterableDataset raised an error before its state could be saved"


class _Known(NamedTuple):
    """What a copy's replies have told so far."""

    position: StreamPosition
    before_last: StreamPosition | None = None  # the position before the last batch
    replies: int = 0
    has_ended: bool = False
    next_origin: bytes = b""  # as in Exhausted


class StreamTracker:
    """Knows how far a copy has been read, which is beyond the batches that the loop has taken.

    One thread may record replies while another calls `next_start`.
    """

    def __init__(self, start: StreamPosition) -> None:
        self._known = _Known(start)
        self._tasks = 0

    @property
    def position(self) -> StreamPosition:
        """The position after the last batch that has arrived."""
        return self._known.position

    def count_task(self) -> None:
        self._tasks += 1

    def forget_open_tasks(self) -> None:
        self._tasks = self._known.replies

    def record(self, report: Report | None) -> None:
        """Note the copy's next batch. `report` is None if it raised an error."""
        position, replies = self._known.position, self._known.replies + 1
        if report is None:
            self._known = _Known(StreamPosition(serialize(RAISED_EARLIER)), None, replies)
        else:
            self._known = _Known(position.after(report), position, replies)

    def record_end(self, next_origin: bytes = b"") -> None:
        known = self._known
        self._known = _Known(known.position, None, known.replies + 1, True, next_origin)

    def next_start(self) -> StreamPosition:
        """Return where the copy will begin its next epoch, if this one ends now.

        A worker makes every batch that it has been asked for, even if the loop has left.
        """
        position, before_last, replies, has_ended, next_origin = self._known
        if next_origin:
            return StreamPosition(origin=next_origin)
        if has_ended or position.is_over:
            return position.restarted_after(TO_THE_END)
        unanswered = max(0, self._tasks - replies)
        if before_last and position.state and not (position.batches_since or unanswered):
            # Some datasets use a loaded state only once they are read. So the last batch must be
            # made again, or the state would apply to the next epoch instead of this one.
            position, unanswered = before_last, 1
        return position.restarted_after(position.batches_since + unanswered)
