"""Keeps the checkpoints from which a stopped pack goes on."""

import os
from contextlib import suppress
from pathlib import Path

from zmqloader._store import payloads, records

JOURNAL_FILE = "journal"


class Journal:
    """A file of entries, each with a checksum that depends on `seed`. It only grows."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._path, self._seed = folder / JOURNAL_FILE, seed

    def read(self) -> list[records.Header]:
        """Return the intact entries, and cut off whatever follows them."""
        entries: list[records.Header] = []
        with suppress(FileNotFoundError), open(self._path, "r+b") as file:
            rest, end = memoryview(file.read()), 0
            with suppress(records.DamagedRecord):
                while len(rest) >= payloads.HEADER_SIZE.size:
                    record, rest = payloads.split_header(rest)
                    entries.append(records.decode_record(self._seed, record)[0])
                    end += payloads.HEADER_SIZE.size + len(record)
            file.truncate(end)
        return entries

    def add(self, entry: records.Header) -> None:
        with open(self._path, "ab") as file:
            file.write(payloads.with_header(records.encode_record(self._seed, entry)))
            file.flush()
            os.fsync(file.fileno())
