"""A writer that is stopped at any step goes on from its last checkpoint."""

import itertools
import os

import pytest
from stores import files_in, verified, write

from zmqloader import StoreDataset, StoreError
from zmqloader._store.records import encode_sample
from zmqloader._store.writing import staging, writer

SAMPLES = [
    {"x": bytes([n] * (n % 7 * 8)), "label": n % 3, f"rare{n // 20}": str(n)} for n in range(30)
]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_SAMPLES", 4)
    monkeypatch.setattr(writer, "_TRANSACTION_BYTES", 400)


def pack_until(path, stop=None, mode="new", key=b"key"):
    """Pack SAMPLES, or suspend before `stop`. Return the position at which this run began."""
    output = writer.Writer(path, "abc", mode, resume_key=key, once=True)
    start = output.count
    assert start == (output.resumed_note or 0)
    for position in range(start, len(SAMPLES)):
        if position == stop:
            output.suspend()
            return start
        output.note = position + 1
        output.append(encode_sample(str(position), SAMPLES[position]))
    output.finish()
    return start


def test_each_run_goes_on_from_the_last_checkpoint(tmp_path):
    starts = [pack_until(tmp_path / "store", stop) for stop in (3, 15, 29, None)]
    assert starts[0] == starts[1] == 0 < starts[2] <= 15 < starts[3] < 29
    assert files_in(tmp_path) == ["store/data.mdb"]
    assert verified(tmp_path / "store") == write(tmp_path / "quiet", SAMPLES, "abc")


@pytest.mark.parametrize(
    ("mode", "rolls"), [("append", False), ("append", True), ("overwrite", False)]
)
def test_death_before_any_step_on_the_disk(tmp_path, monkeypatch, mode, rolls):
    """A fork ends itself just before its nth sync, link, rename or removal."""
    if rolls:  # as it does for a URL
        monkeypatch.setattr(writer, "is_url", lambda _: True)
        monkeypatch.setattr(writer, "_UPLOADED_PART_BYTES", 500)
    old = write(tmp_path / "quiet", SAMPLES[::-1], "cba")
    new = write(tmp_path / "quiet", SAMPLES, "abc", mode)
    for steps in itertools.count():
        write(store := tmp_path / f"{steps}/store", SAMPLES[::-1], "cba")
        if (child := os.fork()) == 0:
            try:
                die_after(steps)
                pack_until(store, mode=mode)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9) and verified(store) in (old, new)
        pack_until(store, mode=mode)
        assert verified(store) == new
        assert os.listdir(store.parent) == ["store"]
        if status == 0:
            break
    assert steps > 8


def die_after(steps):
    counter = itertools.count()
    for name in "fsync", "link", "replace", "unlink", "rmdir":

        def step(*arguments, real=getattr(os, name), **keywords):  # noqa: B008
            if next(counter) == steps:
                os._exit(9)
            return real(*arguments, **keywords)

        setattr(os, name, step)


@pytest.mark.parametrize("harm", ["cut journal", "changed journal", "no data", "short data", "key"])
def test_a_checkpoint_that_cannot_be_trusted_is_not_used(tmp_path, monkeypatch, harm):
    monkeypatch.setattr(staging, "_SECONDS_TO_LOCK", -1)
    pack_until(tmp_path / "store", 29)
    (journal,), (data,) = tmp_path.glob(".*/journal"), tmp_path.glob(".*/data.mdb")
    if harm == "cut journal":
        os.truncate(journal, journal.stat().st_size - 1)
    elif harm == "changed journal":
        journal.write_bytes(journal.read_bytes().replace(b"label", b"lapel", 1))
    elif harm == "no data":
        data.unlink()
    elif harm == "short data":
        os.truncate(data, 3 * 4096)
    start = pack_until(tmp_path / "store", key=b"other" if harm == "key" else b"key")
    assert (start > 0) == (harm == "cut journal")
    assert files_in(tmp_path) == ["store/data.mdb"]
    assert verified(tmp_path / "store") == write(tmp_path / "quiet", SAMPLES, "abc")


def test_a_pack_with_other_input_spares_a_checkpoint_until_it_succeeds(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_SECONDS_TO_LOCK", -1)
    pack_until(tmp_path / "store", 29)
    pack_until(tmp_path / "store", 1, key=b"a mistake")
    assert pack_until(tmp_path / "store") > 0


def test_the_same_pack_cannot_run_twice_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_SECONDS_TO_WAIT", 0.1)
    first = writer.Writer(tmp_path / "store", "abc", resume_key=b"key")
    with pytest.raises(StoreError, match="another process is packing the same samples"):
        pack_until(tmp_path / "store")
    first.append(encode_sample("", {"a": 1}))
    first.finish()
    assert list(StoreDataset(tmp_path / "store")) == [{"a": 1}]
