"""These tests pack npz and npy files."""

import gc
import io
import os
import time

import numpy as np
import pytest
from packing import column, commands_in, npy
from support import assert_same

from zmqloader._pack.files import arrays as npy_reader


def npz(save=np.savez, **arrays):
    output = io.BytesIO()
    save(output, **arrays)
    return output.getvalue()


def objects(*items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


def test_one_npz_per_sample(packer):
    samples = [
        {"frames": np.arange(6 * n, dtype=">u2").reshape(n, 6).T, "id": np.array(f"clip{n}")}
        for n in (1, 2, 3)
    ]
    samples[2]["extra"] = np.zeros(0, bool)
    files = {f"{n}.npz": npz(np.savez_compressed, **sample) for n, sample in enumerate(samples)}
    assert_same(list(packer(files)), samples)


def test_threads_that_switch_while_they_parse_headers(packer):
    """A finalizer that closes a file lets another thread run, as this callback does."""

    def let_another_thread_run(phase, info):
        time.sleep(1e-5)

    files = {f"{n:03}.npz": npz(a=np.array([n]), b=np.zeros((n, 2))) for n in range(100)}
    thresholds = gc.get_threshold()
    gc.callbacks.append(let_another_thread_run)
    gc.set_threshold(3, 10**9, 10**9)
    try:
        dataset = packer(files, "--workers=4")
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(let_another_thread_run)
    assert [sample["a"].item() for sample in dataset] == list(range(100))


def test_one_npy_per_sample_with_or_without_labels(packer):
    files = {"a/0.npy": npy(np.zeros(2)), "b/0.npy": npy(np.ones((3, 1), "f2"))}
    assert_same(list(packer(files)), [{"data": np.zeros(2)}, {"data": np.ones((3, 1), "f2")}])
    assert "--layout class-folders" in packer.output
    dataset = packer((), "--layout=class-folders", "--keys=x=data")
    assert (list(dataset[0]), column(dataset, "label")) == (["x", "label"], [0, 1])


@pytest.mark.parametrize("names", [["train.npz", "test.npz"], ["x_0.npy", "y_0.npy", "x_1.npy"]])
def test_files_that_are_splits_or_fields_are_not_taken_for_samples(packer, names):
    assert "--layout array-files" in packer.error(dict.fromkeys(names, npy(np.ones(3))))


def test_arrays_in_splits_are_not_merged(packer):
    assert "--split train" in packer.error({f"{s}/0.npz": npz(x=1) for s in ("train", "val")})


@pytest.mark.filterwarnings("ignore:Stored array in format 3")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, None])
@pytest.mark.parametrize("streamed", [False, True])
def test_arrays_with_a_leading_axis(packer, monkeypatch, save, streamed):
    if streamed:
        monkeypatch.setattr(npy_reader, "_BLOCK_BYTES", 100)
        monkeypatch.setattr(npy_reader, "_LARGEST_HELD", 100)
    rng = np.random.default_rng(0)
    arrays = {
        "columns": np.asfortranarray(rng.integers(0, 9, (50, 2, 3))),
        "name": np.array([""] + [f"n{i}" for i in range(49)]),
        "record": np.array([(i, i / 2) for i in range(50)], [("数", "i2"), ("b", ">f4")]),
        "x": rng.random((50, 3, 4), np.float32),
        "y": rng.integers(0, 9, 50, np.uint8),
    }
    if save:
        dataset = packer({"all.npz": npz(save, **arrays)}, source="all.npz")
        assert dataset.source(7) == "all.npz[7]"
    else:
        dataset = packer({f"{key}.npy": npy(array) for key, array in arrays.items()})
    assert_same(list(dataset), [{key: a[i] for key, a in arrays.items()} for i in range(50)])


def test_one_npy_and_a_series_of_shards(packer):
    files = {"part0.npy": npy(np.arange(2)), "part1.npy": npy(np.arange(2, 5))}
    assert column(packer(files, source="part1.npy"), "part1") == [2, 3, 4]
    assert column(packer((), "--layout=array-rows"), "data") == [0, 1, 2, 3, 4]


def test_arrays_that_could_be_samples_or_fields_are_asked_about(packer):
    for name in "a.npy", "b.npy":
        offered = commands_in(packer.error({name: npy(np.ones(3))}))
        assert sorted(options[1] for _, options in offered) == ["array-files", "array-rows"]


@pytest.mark.parametrize("in_one_file", [True, False])
def test_keys_settle_arrays_of_different_lengths(packer, in_one_file):
    arrays = {"train_x": np.ones((5, 2)), "train_y": np.arange(5), "val_x": np.ones((2, 2))}
    files = (
        {"a.npz": npz(**arrays)} if in_one_file else {f"{k}.npy": npy(a) for k, a in arrays.items()}
    )
    source = "a.npz" if in_one_file else "."
    message = packer.error(files, source=source)
    assert message.startswith("the arrays in")
    assert "val_x: float64 [2, 2]" in message
    assert "--keys train_x,train_y" in message
    assert "no array 'x'" in packer.error((), "--keys=x", source=source)
    dataset = packer((), "--keys=image=train_x", "--keys=train_y", source=source)
    assert_same(dataset[4], {"image": np.ones(2), "train_y": np.int64(4)})


def test_damaged_files_are_refused(packer):
    good = npz(x=np.full((100, 1000), 5, np.uint8))
    assert "CRC" in packer.error(
        {"a.npz": good.replace(b"\5" * 9000, b"\6" * 9000)}, source="a.npz"
    )
    assert "cut short" in packer.error({"b.npy": npy(np.ones(99))[:-1]}, source="b.npy")
    assert "not a readable" in packer.error({"c.npz": good[:-50]}, source="c.npz")


def test_a_sample_over_the_limit_is_refused_from_its_header(packer):
    header = io.BytesIO()
    shape = {"descr": "|u1", "fortran_order": False, "shape": (1, 2**31)}
    np.lib.format.write_array_header_1_0(header, shape)
    files = {"0.npy": header.getvalue(), "1.npy": header.getvalue()}
    assert "limit is 1,073,741,824" in packer.error(files)
    assert "limit is 1,073,741,824" in packer.error(source="0.npy")


def test_objects_are_refused_by_file_and_key_without_being_unpickled(packer, tmp_path):
    class Tripwire:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    files = {f"{n}.npz": npz(a=objects(Tripwire()), b=objects(1), fine=1) for n in range(2)}
    message = packer.error(files)
    assert "1.npz: pickled Python objects are in the array(s) 'a', 'b'" in message
    assert "--allow-pickle" in message
    assert column(packer((), "--keys=fine"), "fine") == [1, 1]
    assert not (tmp_path / "unpickled").exists()


def test_allowed_objects_become_plain(packer):
    strokes = objects(np.ones((2, 3), "i2"), np.ones((5, 3), "i2"))
    dataset = packer(
        {"a.npz": npz(x=strokes, y=objects([1, 2], [3]))}, "--allow-pickle", source="a.npz"
    )
    assert_same(dataset[1], {"x": strokes[1], "y": np.array([3])})
    sample = npz(
        ragged=strokes, words=objects("a", "bc"), mixed=objects(1, "a", None),
        meta=np.array({"size": (1, 2)}), large=objects(-1, 2**63),
    )  # fmt: skip
    expected = {
        "ragged": list(strokes), "words": np.array(["a", "bc"]), "mixed": [1, "a", None],
        "meta": {"size": (1, 2)}, "large": [-1, 2**63],
    }  # fmt: skip
    options = "--allow-pickle", "--layout=array-files"
    assert_same(packer({"b.npz": sample}, *options, source="b.npz")[0], expected)
    assert b"numpy" not in (packer.store / "data.mdb").read_bytes()
    assert "field 'x' holds a set" in packer.error(
        {"c.npz": npz(x=objects({1}))}, *options, source="c.npz"
    )
