"""Defines the events that a checked program's processes append to one file, for the command."""

import json
import os
from typing import BinaryIO, Literal, NamedTuple

PATH_VARIABLE = "ZMQLOADER_CHECK"  # It names the file, and turns the check on.
LOADER_SECONDS = 300.0  # the longest time for which one loader is examined

Kind = Literal[
    "made",  # A loader was made.
    "replaced",  # A framework has rebuilt the loader, so the original needs no check.
    "begun",  # Its examination has begun.
    "read",  # The text says how much of it was read, and how.
    "finding",
    "note",
    "unchecked",  # The text says why some or all of it could not be checked.
    "ended",  # Its examination is over.
    "stopping",  # The process runs no more of the program. The text says why.
    "stopped",  # It has checked its last loader. The text is the number of ranks on this machine.
]


class Event(NamedTuple):
    """One thing that happened in a trainer."""

    trainer: int  # its pid
    kind: Kind
    loader: str = ""  # the words that name the loader
    text: str = ""


def append_event(path: str, event: Event) -> None:
    """Write the event with a single call, so that those of several processes do not mix."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, json.dumps(event).encode() + b"\n")
    finally:
        os.close(descriptor)


def read_new_events(file: BinaryIO) -> list[Event]:
    """Return the events that have been written in full since the last call."""
    *lines, unfinished = file.read().split(b"\n")
    file.seek(-len(unfinished), os.SEEK_CUR)
    return [Event(*json.loads(line)) for line in lines]
