"""This module counts what a pack has read, in a form that survives a kill."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError


@dataclass
class Tally:
    """A Tally has the number of samples read, a line for each bad one, and the summary's counts."""

    seen: int = 0
    bad: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        whole = cls()
        for tally in tallies:
            # A bad shard is reported by each of the slices that share it.
            repeats = int(bool(tally.bad) and tally.bad[:1] == whole.bad[-1:])
            whole.seen += tally.seen - repeats
            whole.bad += tally.bad[repeats:]
            whole.counts.update(tally.counts)
        return whole


class BadSamples(StoreError):
    """Some samples are bad and are not to be skipped, or all of them are bad."""

    def __init__(self, tally: Tally, skip_bad: bool) -> None:
        listing = "".join(f"\n  {line}" for line in tally.bad)
        remedy = "" if skip_bad else "\nRepair them, or pass --skip-bad to leave them out."
        super().__init__(f"{len(tally.bad):,} of {tally.seen:,} samples are bad:{listing}{remedy}")
        self.tally = tally


class SavedTally:
    """A SavedTally keeps a tally for a later run, in a writer's note and in its scratch folder.

    The note is saved whole at each checkpoint, so the lines about bad samples go to a file.
    """

    def __init__(self, scratch: Path, note: Any) -> None:
        self._path = scratch / "skipped.jsonl"
        position, seen, bad, counts = note or (0, 0, 0, dict[str, int]())
        self.position: int = position  # where the input goes on
        self.tally = Tally(seen, [], Counter(counts))
        lines = self._path.read_bytes().split(b"\n")[:-1][:bad] if self._path.exists() else []
        for line in lines:
            self.tally.bad.append(json.loads(line))
        if self._path.exists():
            with self._path.open("r+b") as file:
                file.truncate(sum(len(line) + 1 for line in lines))
        while len(self.tally.bad) < bad:  # The file is not synced, so a power cut can shorten it.
            self.add_bad("a sample whose name was lost when the machine stopped")

    def add_bad(self, line: str) -> None:
        self.tally.bad.append(line)
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def note(self, position: int) -> Any:
        return position, self.tally.seen, len(self.tally.bad), dict(self.tally.counts)
