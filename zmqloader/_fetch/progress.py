"""What a worker is doing right now. Keeping it up to date costs next to nothing."""

from collections.abc import Callable
from typing import Any

Step = tuple[str, Callable[[Any], str] | None, Any]  # a verb, what names its object, the object


class Progress:
    def __init__(self) -> None:
        self.step: Step = ("starting", None, None)  # a new tuple for each, so `is` tells them apart
        self.recorder: Callable[[str], None] | None = None

    def enter(self, verb: str, name: Callable[[Any], str] | None = None, what: Any = None) -> None:
        self.step = verb, name, what
        if self.recorder is not None:
            self.recorder(describe(self.step))


def describe(step: Step) -> str:
    verb, name, what = step
    return verb if name is None else f"{verb} {name(what)}"
