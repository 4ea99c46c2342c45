"""Describes which samples a rank will read in an epoch, without running its sampler."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

Runs: TypeAlias = list[tuple[int, int]]  # of neighbouring indices, each a start and a stop


class Route(NamedTuple):
    """A rank's order as runs of neighbours. Each step takes one sample.

    The steps are cut into windows. A window's samples come in any order, so all of its runs are in
    use until it ends.
    """

    first: int  # the step at which this iteration starts
    end: int
    window: int  # in steps
    runs: Callable[[int, int], Runs]  # for the steps between two, as if no window were shuffled
    block_size: int | None = None  # None if the order is not shuffled
    is_aligned: bool = True  # False if windows may start at any step, as in a mixture


def in_order(first: int, end: int) -> Route:
    return Route(first, end, 1, lambda start, stop: [(start, stop)])
