import os
import re
import signal
import subprocess

import numpy as np
import pytest
from PIL import Image
from support import DEADLINE, ZMQLOADER, assert_same, cli, cli_error, wait_until

from zmqloader import StoreDataset, StoreError


def save_image(path, colour=(1, 2, 3)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (6, 4), colour).save(path, "PNG")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def test_class_folders(source, store):
    names = ["Zebra/z.png", "cat10/b.PNG", "cat10/z.png", "cat10/deep/a.png", "cat2/é x.jpg"]
    for shade, name in enumerate(names):
        save_image(source / name, (shade, 0, 255))
    save_image(source / ".ipynb_checkpoints/a.png")
    (source / "cat2/._x.jpg").write_bytes(b"litter")
    (source / "cat2/notes.txt").write_text("not a sample")
    (source / "cat2/loop").symlink_to(source)

    output = cli("pack", source, store).stdout
    assert "3 class folders" in output
    assert "Ignoring 1 other file(s): cat2/notes.txt" in output
    dataset = StoreDataset(store)
    assert dataset.classes == ["Zebra", "cat10", "cat2"]
    assert [dataset.source(i) for i in range(len(dataset))] == names
    for shade, label in enumerate([0, 1, 1, 1, 2]):
        image = np.full((4, 6, 3), (shade, 0, 255), np.uint8)
        assert_same(dataset[shade], {"image": image, "label": label})
    raw = StoreDataset(store, decoders={"image": bytes})[0]["image"]
    assert raw == (source / names[0]).read_bytes()


def test_a_train_can_be_a_class(source, store):
    for name in "bus", "train":
        save_image(source / name / "0.png")
    cli("pack", source, store)
    assert StoreDataset(store).classes == ["bus", "train"]


def test_images_decode_to_upright_rgb(source, store):
    (source / "a").mkdir()
    Image.new("L", (2, 1), 9).save(source / "a/0.png")
    Image.fromarray(np.full((1, 2), 0x8000, np.uint16)).save(source / "a/1.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.array([[10, 20]], np.uint8)).save(source / "a/2.png", exif=exif)
    cli("pack", source, store)
    images = [image.tolist() for (image,) in StoreDataset(store, fields=["image"])]
    assert images == [[[[9] * 3] * 2], [[[128] * 3] * 2], [[[10] * 3], [[20] * 3]]]


def test_a_file_name_need_not_be_text(source, store):
    name = os.fsdecode(b"caf\xe9/\xff.png")
    save_image(source / name)
    cli("pack", source, store)
    assert StoreDataset(store).source(0) == name
    assert "caf" in cli("info", store).stdout


def test_bad_files_are_all_listed_and_can_be_skipped(source, store):
    save_image(source / "a/good.png")
    (source / "a/empty.jpg").touch()
    (source / "a/gone.jpg").symlink_to("nowhere")
    message = cli_error("pack", source, store)
    assert all(word in message for word in ("a/empty.jpg", "a/gone.jpg", "--skip-bad"))
    assert os.listdir(store.parent) == ["source"]
    assert "a/empty.jpg" in cli("pack", source, store, "--skip-bad").stderr
    assert len(StoreDataset(store)) == 1


def test_one_npz_per_sample(source, store):
    samples = [
        {"frames": np.arange(6 * n, dtype=">u2").reshape(n, 6).T, "id": np.array(f"clip{n}")}
        for n in (1, 2, 3)
    ]
    samples[2]["extra"] = np.zeros(0, bool)
    for number, sample in enumerate(samples):
        np.savez_compressed(source / f"{number}.npz", **sample)
    cli("pack", source, store)
    assert_same(list(StoreDataset(store)), samples)
    output = cli("info", store).stdout
    assert re.search(r"samples +3\n", output)
    assert re.search(r"frames +>u2 \[6, \*\]\n", output)
    assert re.search(r"extra +bool \[0\], in 1 samples", output)
    with pytest.raises(StoreError, match=r"sample 0 \(0.npz\).*no field 'extra'"):
        StoreDataset(store, fields=["extra"])[0]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_one_npz_with_a_leading_axis(tmp_path, store, save):
    rng = np.random.default_rng(0)
    arrays = {
        "x": rng.random((50, 3, 4), np.float32),
        "columns": np.asfortranarray(rng.integers(0, 9, (50, 2))),
        "y": rng.integers(0, 9, 50, np.uint8),
        "name": np.array([""] + [f"n{i}" for i in range(49)]),
    }
    save(tmp_path / "all.npz", **arrays)
    cli("pack", tmp_path / "all.npz", store)
    dataset = StoreDataset(store)
    assert_same(list(dataset), [{key: a[i] for key, a in arrays.items()} for i in range(50)])
    assert dataset.source(7) == "all.npz[7]"


def test_keys_settle_arrays_of_different_lengths(tmp_path, store):
    path = tmp_path / "splits.npz"
    np.savez(path, train_x=np.ones((5, 2)), train_y=np.arange(5), val_x=np.ones((2, 2)))
    message = cli_error("pack", path, store)
    assert "val_x: float64 [2, 2]" in message
    assert "--keys train_x,train_y" in message
    assert "no array 'x'" in cli_error("pack", path, store, "--keys", "x")
    cli("pack", path, store, "--keys", "image=train_x", "--keys", "train_y")
    assert_same(StoreDataset(store)[4], {"image": np.ones(2), "train_y": np.int64(4)})


def test_a_damaged_npz_is_refused(tmp_path, store):
    path = tmp_path / "all.npz"
    np.savez(path, x=np.full((100, 1000), 5, np.uint8))
    path.write_bytes(path.read_bytes().replace(b"\5" * 90_000, b"\6" * 90_000))
    assert "CRC" in cli_error("pack", path, store)
    assert not store.exists()


def test_the_content_id_depends_on_the_content_alone(source, tmp_path):
    def content_id(name, *options):
        cli("pack", source, tmp_path / name, *options)
        return re.search(r"content id +(\w+)", cli("info", tmp_path / name).stdout)[1]

    for number in range(30):
        save_image(source / f"{number % 3}/{number}.png", (number, 0, 0))
    first = content_id("one", "--workers", 1)
    assert content_id("many", "--workers", 5) == first
    save_image(source / "0/0.png", (9, 9, 9))
    assert content_id("changed") != first


def test_nothing_is_overwritten_unasked(source, store):
    save_image(source / "a/0.png")
    cli("pack", source, store)
    save_image(source / "a/1.png")
    assert "--overwrite" in cli_error("pack", source, store)
    assert len(StoreDataset(store)) == 1
    cli("pack", source, store, "--overwrite")
    assert len(StoreDataset(store)) == 2
    assert "is not a store" in cli_error("pack", source, source, "--overwrite")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_pack_leaves_nothing_that_opens(tmp_path, store, ending):
    np.savez_compressed(tmp_path / "long.npz", x=np.zeros(20_000_000, np.uint8))
    with subprocess.Popen([*ZMQLOADER, "pack", tmp_path / "long.npz", store]) as packer:
        try:
            (partial,) = wait_until(lambda: list(tmp_path.glob(".*/data.mdb")), "packing starts")
        finally:
            packer.send_signal(ending)
            packer.wait(DEADLINE)
    assert partial.exists() == (ending == signal.SIGKILL)
    for path in store, partial.parent:
        with pytest.raises(StoreError):
            StoreDataset(path)


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ([], ["nowhere"], "nowhere does not exist"),
        (["a/notes.txt"], ["."], "nothing to pack"),
        (["notes.txt"], ["notes.txt"], "must be class folders"),
        (["0.png"], ["."], "not in class folders"),
        (["train/a/0.png", "val/a/0.png"], ["."], "splits (train, val), not classes"),
        (["train2017/0.png", "val2017/0.png"], ["."], "not classes"),
        (["train/a/0.png", "extra/a/0.png"], ["."], "not classes"),
        (["a/0.png"], [".."], "would pass for data"),
        (["a/0.png"], [".", "--keys", "x"], "holds none"),
        (["a/0.png"], [".", "--keys", "x="], "neither KEY nor FIELD=KEY"),
        (["a/0.png", "a/0.npz"], ["."], "as many images as npz files"),
        (["0.npz"], ["0.npz"], "not a readable npz file"),
        (["0.npz"], [".", "--skip-bad"], "1 of 1 files are bad"),
    ],
)
def test_mistakes_are_named(source, store, monkeypatch, files, arguments, message):
    for name in files:
        save_image(source / name)
    monkeypatch.chdir(source)
    assert message in cli_error("pack", arguments[0], store, *arguments[1:])
    assert not store.exists()


def test_object_arrays_are_refused_by_key(tmp_path, store):
    np.savez(tmp_path / "ragged.npz", strokes=np.array([[1], [1, 2]], object))
    assert "'strokes' holds pickled" in cli_error("pack", tmp_path / "ragged.npz", store)


def test_info_names_a_missing_store(store):
    assert f"{store} does not exist" in cli_error("info", store)
