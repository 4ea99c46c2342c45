"""This module records what a worker is doing, so that errors and reports can name the sample.

A step is put into words only when they are needed, so recording one costs almost nothing.
"""

from collections.abc import Callable
from typing import Any

# A step is a verb such as "loading", a function that names the verb's object, and that object.
Step = tuple[str, Callable[[Any], str] | None, Any]


class Progress:
    """Holds the current step, which the worker's watchdog thread reads at any time."""

    def __init__(self) -> None:
        # Each step is a new tuple, so `is` shows whether the worker has moved on.
        self.step: Step = ("starting", None, None)
        self.listeners: list[Callable[[Step], None]] = []  # Each is called with every step.
        self.is_logged = False  # If the worker dies now, its step will be reported.

    def enter(self, verb: str, name: Callable[[Any], str] | None = None, what: Any = None) -> None:
        """Record that a new step begins."""
        self.step = verb, name, what
        if self.listeners:
            for listener in self.listeners:
                listener(self.step)


def describe(step: Step) -> str:
    """Put a step into words, such as "loading the sample at index 6"."""
    verb, name, what = step
    return verb if name is None else f"{verb} {name(what)}"
