"""Turns a pass into a state."""

from dataclasses import replace

from zmqloader._fetch.job import Bookmark
from zmqloader._store.freezing import thaw
from zmqloader._trainer.resume.epoch_run import Pass
from zmqloader._trainer.resume.lightning import LoopView
from zmqloader._trainer.resume.position import Position
from zmqloader._trainer.resume.state import State
from zmqloader._trainer.warn import warn

_OWN_SEEDS = "under seeding='worker' each worker has random states of its own, which are not saved"


def state_of(current: Pass, start: State, view: LoopView) -> State:
    """`start` has what does not depend on the pass."""
    stream, position, setup = current.stream, current.position, start.setup
    live = current.live() if current.live else None
    if view.looks_ahead and not view.epoch_is_over:
        position = position.before_last()
    elif live and position.bookmarks[0].batches_since and not (live.has_run_out or current.failed):
        position.bookmarks[0] = Bookmark(live.save())
    states = [thaw(bookmark.state) for bookmark in position.bookmarks if bookmark.state]
    unsaved = next((state for state in states if isinstance(state, str)), stream.anchors.obstacle)
    if unsaved:
        warn(f"this state cannot be resumed exactly: {unsaved}.")
    trail = stream.trail(position.done)
    state = replace(
        start,
        epoch=current.epoch,
        mid_epoch=True,
        position=position,
        trail=trail,
        seed=current.seed[:2],
        shared_seed=current.shared_seed,
        habit=current.habit,
        sampler_is_random=stream.parts.is_random or trail["anchor"] is not None,
        obstacle=unsaved or position.obstacle,
        looks_ahead=view.looks_ahead,
    )
    if position.finished or view.epoch_is_over:
        return _between_epochs(state, current.habit.keeps_seed, stream.anchors.obstacle)
    if setup["seeding"] == "worker" and not position.bookmarks:
        return replace(state, obstacle=_OWN_SEEDS)
    if not setup["in_order"] and (setup["streams"] or 0) > 1:
        return replace(state, obstacle="with in_order=False the order is by chance")
    return state


def _between_epochs(state: State, persistent: bool, obstacle: str) -> State:
    bookmarks = []
    if persistent or state.setup["streams"] == 0:
        bookmarks = state.position.next_bookmarks()
    if state.obstacle or not any(map(any, bookmarks)):
        bookmarks = []
        obstacle = _OWN_SEEDS if persistent and state.setup["seeding"] == "worker" else obstacle
    return replace(
        state,
        epoch=state.epoch + 1,
        mid_epoch=False,
        position=Position(bookmarks=bookmarks),
        trail=state.trail if state.trail and state.trail["anchor"] else None,
        seed=state.seed if persistent else None,
        obstacle=obstacle,
    )
