"""These tests read one field, or its lengths, of all samples."""

import numpy as np
import pytest
from packing import png
from recordings import sound
from support import ROOT, assert_same, cli, cli_error

from zmqloader import StoreDataset, StoreError, pack
from zmqloader._store.byte_sources import LocalFile
from zmqloader._store.writing import writer


def samples(count, size):
    for n in range(count):
        tokens = np.random.default_rng(n).integers(0, 256, size + n % 7, np.uint8)
        yield {"tokens": tokens, "label": n % 3, "text": "é" * (n % 5), "at": np.float32([n, -n])}


@pytest.mark.parametrize(("count", "size"), [(300, 20_000), (9000, 10), (1, 5000)])
@pytest.mark.parametrize("compress", [False, True])
def test_columns_and_lengths_are_those_of_the_samples(tmp_path, monkeypatch, count, size, compress):
    monkeypatch.setattr(writer, "_TRANSACTION_BYTES", 2 << 20)
    pack(samples(count, size), tmp_path / "store", compress=compress)
    dataset, numbers = StoreDataset(tmp_path / "store"), np.arange(count)
    assert_same(dataset.column("label"), numbers % 3)
    assert_same(dataset.column("at"), np.float32([numbers, -numbers]).T.copy())
    assert dataset.column("text") == ["é" * (n % 5) for n in numbers]
    assert_same(dataset.lengths("tokens"), size + numbers % 7)
    assert_same(dataset.lengths("text"), numbers % 5)


def test_a_system_without_fadvise_reads_columns(tmp_path, monkeypatch):
    monkeypatch.delattr("os.posix_fadvise", raising=False)
    pack(samples(20, 5000), tmp_path / "store")
    assert_same(StoreDataset(tmp_path / "store").column("label"), np.arange(20) % 3)


def test_the_samples_are_not_read(tmp_path, monkeypatch):
    rows = ({"audio": sound(8000 + 160 * n), "label": n} for n in range(100))
    pack(rows, tmp_path / "store", audio=["audio"])
    dataset, sizes, read = StoreDataset(tmp_path / "store"), [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *a: sizes.append(a[2]) or read(*a))
    np.testing.assert_allclose(dataset.lengths("audio"), 0.5 + np.arange(100) / 100)
    assert dataset.column("label").tolist() == list(range(100))
    assert 0 < sum(sizes) < 10_000


def test_labels_are_those_of_the_joined_store_and_an_open_dataset_keeps_its_length(tmp_path):
    def add(classes, **options):
        rows = [{"x": np.zeros(999), "label": label} for label in (0, 1, 1)]
        pack(rows, tmp_path / "store", classes=classes, **options)

    add(["a", "b"])
    before = StoreDataset(tmp_path / "store")
    add(["c", "a"], append=True)
    assert StoreDataset(tmp_path / "store").column("label").tolist() == [0, 1, 1, 2, 0, 0]
    before._database = None  # as after unpickling
    assert before.column("label").tolist() == [0, 1, 1]


def test_a_store_of_format_1_gives_the_same():
    dataset = StoreDataset(ROOT / "tests/fixtures/release-0.1.0/store")
    assert list(dataset.column("label")) == [sample["label"] for sample in dataset]


def test_a_damaged_cell_is_passed_over_and_verify_reports_it(tmp_path):
    pack(samples(20, 5000), tmp_path / "store")
    dataset = StoreDataset(tmp_path / "store")
    cli("verify", tmp_path / "store")
    with open(tmp_path / "store/data.mdb", "r+b") as file:
        file.seek(dataset._open()._snapshot.part(0)._column_extent(0)[1] + 20)
        file.write(b"damage")
    assert_same(dataset.column("label"), np.arange(20) % 3)
    assert "damaged" in cli_error("verify", tmp_path / "store")


@pytest.mark.parametrize("values", [[1, 2.5, 2**53 + 1], [-1, 2**63 + 1], [True, 2]])
def test_numbers_that_no_array_holds_as_they_are_come_as_a_list(tmp_path, values):
    pack([{"n": value} for value in values], tmp_path / "store")
    assert_same(StoreDataset(tmp_path / "store").column("n"), values)


def test_mistakes_are_named(tmp_path):
    rows = [{"image": png(), "raw": b"RIFF", "n": 1}, {"image": png(), "raw": b""}]
    pack(rows, tmp_path / "store", images=["image"])
    dataset = StoreDataset(tmp_path / "store")
    for read, name, message in [
        (dataset.column, "image", "only small fields"),
        (dataset.column, "n", "sample 1 .* has no field 'n'"),
        (dataset.lengths, "typo", "has no field 'typo'"),
        (dataset.lengths, "raw", "--media"),
    ]:
        with pytest.raises(StoreError, match=message):
            read(name)
