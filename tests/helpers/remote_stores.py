"""Small stores for the tests of remote stores, whose samples can be checked by their index."""

import numpy as np

from zmqloader._store.records import encode_sample
from zmqloader._store.store import open_store
from zmqloader._store.writing.writer import Writer

ROW_SIZE = 2048


def row(number, size=ROW_SIZE):
    return np.random.default_rng(number).bytes(size)


def write_rows(location, numbers, mode="new", size=ROW_SIZE):
    """Store one sample for each number, and return the store's content id."""
    writer = Writer(location, (), mode)
    for number in numbers:
        writer.append(encode_sample(str(number), {"number": number, "row": row(number, size)}))
    return writer.finish().content_id


def numbers_in(store, indices=None):
    """Read samples from a Store or a location, check each, and return their numbers."""
    store = open_store(store) if isinstance(store, str) else store
    numbers = []
    for index in range(store.manifest.count) if indices is None else indices:
        sample = store.read(index, None)[1]
        assert sample["row"] == row(sample["number"], len(sample["row"]))
        numbers.append(sample["number"])
    return numbers


def error_of(function, *arguments, **keywords):
    """Return the class's name and the message of the error that a call raises."""
    try:
        function(*arguments, **keywords)
    except Exception as error:
        assert error.__cause__ is None
        return f"{type(error).__name__}: {error}"
    raise AssertionError("it raised no error")
