"""This module has the place where a pack on Ray keeps its slices until they are merged."""

import os
import shutil
from typing import Any
from urllib.parse import urlsplit

from zmqloader._base.errors import StoreError
from zmqloader._store.folders import is_url
from zmqloader._store.records import encode_sample
from zmqloader._store.store import open_folder, open_store, store_exists
from zmqloader._store.writing.writer import Writer

PLAN = "plan"


class Workspace:
    """A Workspace is a folder or URL prefix beside the output, which every node can reach.

    It holds the slices, and some small notes. Each note is a store of one sample, so that it
    appears whole or not at all, on a disk as in a bucket. The note PLAN is written first and
    removed first, so a workspace without it holds nothing of use.
    """

    def __init__(self, output: str, tag: str) -> None:
        open_folder(output)  # It refuses a URL that holds a secret, which no message may repeat.
        if is_url(output) and not urlsplit(output).path.strip("/"):
            raise StoreError(
                f"--ray keeps its slices beside the store, so give it a name in the bucket, "
                f"such as {output}/train.lmdb"
            )
        folder, _, name = (output if is_url(output) else os.path.realpath(output)).rpartition("/")
        # It is removed with all that it holds, so its name must be none that a user would choose.
        self.location = f"{folder}/.{name}.{tag}zmqloader-slices"

    def place(self, name: str) -> str:
        return f"{self.location}/{name}"

    def save(self, name: str, value: Any) -> None:
        writer = Writer(self.place(name), (), "overwrite")
        try:
            writer.append(encode_sample(name, {"value": value}))
            writer.finish()
        finally:
            writer.abort()

    def load(self, name: str) -> Any:
        """Return a note's value, or None if there is none."""
        if not store_exists(self.place(name)):
            return None
        return open_store(self.place(name)).read(0, ["value"])[1]["value"]

    def remove(self) -> None:
        for location in self.place(PLAN), self.location:
            if is_url(location):
                from zmqloader._store.remote import remove_remote_tree

                remove_remote_tree(location)
            else:
                shutil.rmtree(location, ignore_errors=True)  # What is left does no harm.
