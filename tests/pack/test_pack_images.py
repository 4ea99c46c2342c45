"""These tests pack folders of images: by class, flat, with masks, and YOLO."""

import os

import numpy as np
import pytest
from packing import column, encoded, npy, png, shades, sources, turned, write_files
from PIL import Image
from support import assert_same, cli

from zmqloader import StoreDataset, vision


def test_class_folders(packer):
    names = ["Zebra/z.png", "cat10/b.PNG", "cat10/z.png", "cat10/deep/a.png", "cat2/é x.jpg"]
    dataset = packer(names)
    assert "3 class folders (--layout class-folders)" in packer.output
    assert (dataset.classes, sources(dataset)) == (["Zebra", "cat10", "cat2"], names)
    for shade, label in enumerate([0, 1, 1, 1, 2]):
        image = np.full((4, 6, 3), (shade, 0, 255), np.uint8)
        assert_same(dataset[shade], {"image": image, "label": label})
    assert_same(StoreDataset(packer.store, decoders={"image": lambda b: b})[0]["image"], png(0))


def test_system_files_are_counted_and_shift_no_label(packer):
    system_files = [
        ".ipynb_checkpoints/a.png", "__MACOSX/b/._x.png", "@eaDir/x.png", "__pycache__/x",
        "a/._0.png", "a/Thumbs.db", "a/.DS_Store", "b/desktop.ini", "b/1.png:Zone.Identifier",
    ]  # fmt: skip
    write_files(
        packer.source,
        {**dict.fromkeys(system_files, png()), "b/notes.txt": "", "b/1.png.bak": png()},
    )
    dataset = packer(["a/0.png", "b/1.png"])
    assert (dataset.classes, column(dataset, "label")) == (["a", "b"], [0, 1])
    assert "Skipping 9 hidden" in packer.output
    assert "Ignoring 2 other file(s): b/1.png.bak, b/notes.txt" in packer.output


def test_links_are_followed_and_loops_end(packer, tmp_path):
    write_files(tmp_path, {"elsewhere/0.png": png(7), "unrelated/0.png": png(9)})
    write_files(packer.source, ["a/0.png"])
    for link, target in {"b": "../elsewhere", "again": ".", "a/up": "..", "a/out": "../.."}.items():
        (packer.source / link).symlink_to(target)
    (packer.source / "a/1.png").symlink_to(tmp_path / "elsewhere/0.png")
    dataset = packer()
    assert (dataset.classes, shades(dataset)) == (["a", "b"], [0, 7, 7])


def test_any_file_name_works_and_the_content_gives_the_format(packer):
    names = [os.fsdecode(b"caf\xe9/\xff.png"), "x/-rf *\n[1].jpg", "x/no extension", "x/y.dat"]
    assert sources(packer(names)) == names


def test_bad_files_are_all_listed_and_can_be_skipped(packer):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    bad = {"a/empty.jpg": b"", "a/page.jpg": "<html>", "a/cut.jpg": encoded(noise, "JPEG")[:-500]}
    write_files(packer.source, {**bad, "a/cut.png": encoded(noise)[:-500], "b/good.png": png()})
    (packer.source / "a/gone.jpg").symlink_to("nowhere")
    os.mkfifo(packer.source / "a/pipe.png")
    message = packer.error()
    assert all(
        word in message for word in (*bad, "cut.png", "gone", "pipe", "6 of 7", "--skip-bad")
    )
    assert column(packer((), "--skip-bad"), "label") == [1]


def test_an_image_over_the_limit_is_refused_from_its_header(packer):
    assert "limit of 178,956,970 pixels" in packer.error({"0.pgm": b"P5 20000 20000 255 "})


def test_a_flat_folder_has_no_labels(packer):
    dataset = packer(["b.png", "a.png"])
    assert (list(dataset[0]), shades(dataset), dataset.classes) == (["image"], [1, 0], [])


def test_a_train_or_a_mask_can_be_a_class(packer):
    names = ["bus/0.png", "mask/1.png", "train/2.png"]
    assert packer(names).classes == ["bus", "mask", "train"]


@pytest.mark.parametrize(
    ("files", "message", "flags", "count"),
    [
        (["train/a/0.png", "val/a/0.png"], "splits (train, val)", "--split train", 1),
        (["train2017/0.png", "val2017/0.png"], "not classes", "--split train2017", 1),
        (["Train/0.png", "Test/0.png"], "not classes", "--layout class-folders", 2),
        (["train/a/0.png", "extra/a/0.png"], "not classes", "--split train", 1),
        (["a/train/0.png", "a/val/0.png", "b/val/0.png"], "not classes", "--split train", 1),
        (["0.png", "1.png", "small/0.png"], "outside its folders", "--layout flat", 3),
        (["pets/a/0.png", "pets/b/0.png"], "source/pets", "--layout class-folders", 2),
        (["images/0.png", "other/0.png"], "has the folders", "--layout class-folders", 2),
        (["rgb/0.png", "gt/0.png"], "like names", "--keys image=rgb,mask=gt", 1),
        (
            ["train/0.png", "train_masks/0_mask.png"],
            "like",
            "--keys image=train,mask=train_masks",
            1,
        ),
        (["x_train/a/0.png", "x_test/a/0.png"], "not classes", "--split x_train", 1),
        (["train/car/0.png", "train/train/0.png", "val/train/0.png"], "not", "--split train", 2),
        (["a/0.png", "a/0_mask.png", "b/0.png"], "among its images", "--layout class-folders", 3),
        (["0.png", "0_mask.png"], "among its images", "--layout flat", 2),
        (["a/0.png", "a/0.npz"], "as many images as npz", "--layout class-folders", 1),
    ],
)
def test_an_ambiguous_folder_names_the_flag_that_settles_it(packer, files, message, flags, count):
    error = packer.error(files)
    assert message in error.replace(os.sep, "/")
    assert flags in error
    assert len(packer((), *flags.split())) == count


def test_masks_among_many_images_are_noticed(packer):
    names = [f"{number}{tag}.png" for number in range(1000) for tag in ("", "_mask")]
    assert "among its images" in packer.error(dict.fromkeys(names, png()))


def test_a_validation_store_reuses_anothers_classes(packer, tmp_path):
    packer(
        ["train/a/0.png", "train/b/0.png", "train/é/0.png", "val/e\u0301/0.png"], "--split=train"
    )
    packer.store.rename(tmp_path / "train")
    assert column(packer(source="val"), "label") == [0]
    assert "Warning" in packer.output
    (tmp_path / "names").write_bytes("a\r\nb\r\né\r\n".encode("utf-8-sig"))
    for classes in tmp_path / "train", packer.source / "train", tmp_path / "names":
        dataset = packer((), "--split=val", "--classes", classes)
        assert (dataset.classes, column(dataset, "label")) == (["a", "b", "é"], [2])
    assert "lacks 1 of the classes here: new" in packer.error(
        ["val/new/0.png"], "--split=val", "--classes", tmp_path / "train"
    )


IDS = np.array([[0, 1, 2, 3, 4, 255]] * 4, np.uint8)


def palette_mask():
    image = Image.fromarray(IDS).convert("P")
    image.putpalette(bytes(range(256))[::-1] * 3)
    return encoded(image)


def test_masks_are_paired_by_stem_and_keep_their_ids(packer):
    files = {
        "images/1.jpg": png(1), "masks/1.png": palette_mask(),
        "images/10.png": png(2), "masks/10_mask.png": encoded(IDS.astype(np.uint16) * 200),
        "images/a.b.png": png(3), "masks/a.b.npy": npy(IDS),
        "images/deep/1.png": png(4), "masks/deep/1.png": encoded(IDS > 1),
        "masks/spare.png": png(),
    }  # fmt: skip
    dataset = packer(files)
    assert shades(dataset) == [1, 2, 3, 4]
    expected = [IDS, IDS.astype(np.uint16) * 200, IDS, (IDS > 1).astype(np.uint8)]
    assert_same(column(dataset, "mask"), expected)
    assert "1 mask(s) without an image: masks/spare.png" in packer.output
    message = packer.error({"images/alone.png": png(), "masks/1.bmp": png()})
    assert "images/alone.png: it needs one mask" in message
    assert "masks/1.bmp, masks/1.png" in message


def test_a_mask_may_lie_deeper_but_must_have_its_images_shape(packer):
    files = {"images/a.png": png(), "annotations/trimaps/a.png": encoded(IDS[::2, ::2])}
    assert_same(packer(files)[0]["mask"], IDS[::2, ::2])
    assert "6x4, and its mask 6x1" in packer.error({"annotations/trimaps/a.png": encoded(IDS[:1])})


def test_a_splits_own_table_gives_its_labels(packer):
    files = {
        "train/0.png": png(),
        "train/metadata.csv": "file_name,label\n0.png,a",
        "val/0.png": png(),
    }
    assert packer(files, "--split=train").classes == ["a"]


@pytest.mark.parametrize("layout", [[], ["--layout=class-folders"], ["--layout=flat"]])
def test_a_mistyped_split_is_refused_beside_an_unrelated_table(packer, layout):
    files = {f"{split}/{name}/0.png": png() for split in ("train", "val") for name in "ab"}
    files["notes.csv"] = "day,note\n1,rain"
    assert "has no split 'trian'" in packer.error(files, "--split=trian", *layout)


def test_mask_folders_can_be_named_and_split(packer):
    files = [f"{top}/{split}/0.png" for top in ("rgb", "a", "b") for split in ("train", "val")]
    dataset = packer(files, "--keys=image=rgb,mask=b", "--split=val")
    assert (shades(dataset), dataset[0]["mask"][0, 0, 0]) == ([1], 5)


def test_a_mask_that_was_drawn_sideways_is_noticed(packer):
    files = {"images/0.png": encoded(IDS, exif=turned(6)), "masks/0.png": encoded(IDS)}
    assert "--ignore-exif" in packer.error(files)
    sample = packer((), "--ignore-exif")[0]
    assert_same([sample["image"][:, :, 0], sample["mask"]], [IDS, IDS])
    for exif, shape in (None, (4, 6, 3)), (True, (6, 4, 3)):
        decoders = {"image": vision.Decode(exif=exif)}
        assert StoreDataset(packer.store, decoders=decoders)[0]["image"].shape == shape


def test_pixels_without_a_fixed_range_need_native(packer):
    depth = np.array([[-1.5, 1e6]], np.float32)
    assert "--native" in packer.error({"0.tif": encoded(depth, "TIFF")})
    assert_same(packer((), "--native")[0]["image"], depth)


@pytest.mark.parametrize("pattern", ["{kind}/{split}/{name}", "{split}/{kind}/{name}"])
def test_yolo(packer, pattern):
    texts = {"a": "\ufeff1 0.5 0.25 0.5 0.125\r\n\r\n0.0\t.5 .5 1 1 ", "b": "", "c": None}
    files = {"data.yaml": "names:\n  1: 07\n  0: no\n"}
    for split in "train", "val":
        for name, text in texts.items():
            files[pattern.format(kind="images", split=split, name=f"{name}.jpg")] = png()
            if text is not None:
                files[pattern.format(kind="labels", split=split, name=f"{name}.txt")] = text
    assert "--split train" in packer.error(files)
    assert "has labels beside it" in packer.error(
        source=pattern.format(kind="images", split="val", name="")
    )
    dataset = packer((), "--split=val")
    boxes = np.array([[0.5, 0.25, 0.5, 0.125], [0.5, 0.5, 1, 1]], np.float32)
    assert dataset.classes == ["no", "07"]
    assert_same(column(dataset, "boxes"), [boxes, boxes[:0], boxes[:0]])
    assert_same(dataset[0]["labels"], np.array([1, 0]))
    assert "1 image(s) have no label file" in packer.output


def test_yolo_polygons_and_keypoints(packer):
    files = {"images/0.png": png(), "images/1.png": png(), "labels/0.txt": "0 0 0 1 0 .5 .5 0 .25"}
    dataset = packer({**files, "labels/classes.txt": "cat"})
    assert dataset[0]["boxes"].tolist() == [[0.5, 0.25, 1, 0.5]]
    assert dataset[0]["polygons"][0].tolist() == [[0, 0], [1, 0], [0.5, 0.5], [0, 0.25]]
    assert (dataset[1]["polygons"], dataset.classes) == ([], ["cat"])
    dataset = packer({"data.yaml": "names: [cat]\nkpt_shape: [2, 2]"})
    assert dataset[0]["keypoints"].tolist() == [[[0.5, 0.5], [0, 0.25]]]
    assert dataset[1]["keypoints"].shape == (0, 2, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 120 80 30 40", "not fractions"),
        ("0 .5 .5 nan .1", "not fractions"),
        ("2 .5 .5 .1 .1", "no class 2"),
        ("0 .5 .5 .1 .1 .9", "6 numbers"),
        ("0 0,5 0,5 0,1 0,1", "'0,5'"),
    ],
)
def test_a_bad_yolo_line_is_named(packer, line, message):
    files = {"images/0.png": png(), "labels/0.txt": f"\n{line}", "classes.txt": "a\nb"}
    error = packer.error(files)
    assert "labels/0.txt, line 2" in error
    assert message in error


def test_a_turned_image_with_an_unturned_mask_is_pointed_out(packer):
    files = {"images/a.png": encoded(IDS, exif=turned(3)), "masks/a.png": encoded(IDS)}
    write_files(packer.source, files)
    assert "--ignore-exif" in cli("pack", packer.source, packer.store).stderr
