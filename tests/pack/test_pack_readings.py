"""These tests check how `pack` chooses among readings, and what it says about its choice."""

import json
import os
import sys

import numpy as np
import pytest
from packing import (
    coco,
    column,
    commands_in,
    encoded,
    hdf5,
    parquet,
    photo,
    png,
    sources,
    tar,
    write_files,
)  # fmt: skip
from PIL import Image
from recordings import frame_files, movie, plain_sound, sound
from support import assert_same, cli, cli_error

from zmqloader import StoreDataset, vision
from zmqloader._pack import detect
from zmqloader._pack.files import text

PHOTOS = [encoded(photo(48, 32, n)) for n in range(8)]
DARKER = [encoded(np.asarray(photo(48, 32, n)) // 2) for n in range(8)]
SMALLER = [encoded(photo(24, 16, n + 9)) for n in range(8)]


def folder(name, files, start=0):
    return {f"{name}/{n}.png": data for n, data in enumerate(files, start)}


AMBIGUOUS = {
    "alike": (folder("a", PHOTOS) | folder("b", DARKER), ["class-folders", "pairs"]),
    "to scale": (folder("a", PHOTOS) | folder("b", SMALLER), ["class-folders", "pairs"]),
    "named": (folder("clean", PHOTOS) | folder("noisy", PHOTOS[::-1]), ["class-folders", "pairs"]),
    "frames": (
        frame_files("walk", ["1.png", "2.png", "3.png"])
        | frame_files("run", ["5.png", "6.png"], 1),
        ["class-folders", "clips"],
    ),
    "two kinds": (
        {"a/0.png": png(), "a/0.wav": sound(), "b/1.png": png(), "b/1.wav": sound()},
        ["class-folders", "class-folders"],
    ),
    "a stray image": ({f"{n}.dcm": b"scan" for n in range(20)} | {"preview.png": png()}, ["flat"]),
    "parts": (
        folder("part_1", PHOTOS[:2]) | folder("part_2", PHOTOS[2:5], 2),
        ["class-folders", "flat"],
    ),
    "configurations": (
        {f"{language}/0.parquet": parquet({"text": [language]}) for language in ("de", "en")},
        ["parquet"] * 3,
    ),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_each_command_that_a_refusal_offers_works(packer, name):
    files, layouts = AMBIGUOUS[name]
    found = []
    for source, options in commands_in(packer.error(files)):
        assert len(packer((), *options, source=source))
        found.append(packer.output.split("(--layout ")[1].split(")")[0])
    assert found[: len(layouts)] == layouts


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_the_order_of_the_layouts_decides_nothing(packer, monkeypatch, name):
    forwards = commands_in(packer.error(AMBIGUOUS[name][0]))
    monkeypatch.setattr(detect, "LAYOUTS", detect.LAYOUTS[::-1])
    assert sorted(commands_in(packer.error())) == sorted(forwards)


def test_classes_with_equal_file_names_stay_classes_and_the_other_reading_is_mentioned(packer):
    assert packer(folder("cat", PHOTOS[:4]) | folder("dog", PHOTOS[4:])).classes == ["cat", "dog"]
    assert "Why: Its image files lie in 2 folder(s)" in packer.output
    assert "(--layout pairs)" in packer.output


@pytest.mark.parametrize("noise", [0, 5])
def test_classes_whose_pictures_all_look_alike_stay_classes(packer, noise):
    face, rng = np.asarray(photo(48, 32)) // 2, np.random.default_rng(0)
    faces = [encoded(face + rng.integers(0, noise + 1, face.shape, np.uint8)) for _ in range(8)]
    assert packer(folder("ann", faces[:4]) | folder("bob", faces[4:])).classes == ["ann", "bob"]


@pytest.mark.parametrize(
    "names",
    [
        [f"Sales/{n}.png" for n in range(3)] + [f"HR/{n}.png" for n in range(5)],
        [f"{car}/{n}.png" for car in ("Civic", "Honda HR-V") for n in range(4)],
        [f"0000045/00{n}.png" for n in range(3)] + [f"0000099/00{n}.png" for n in range(5)],
        [f"{c}/patient{p}/{n}.png" for c in ("benign", "ill") for p in (1, 2) for n in (0, 1)],
    ],
)
def test_names_that_only_recall_pairs_or_clips_stay_classes(packer, names):
    assert len(packer(dict(zip(names, PHOTOS, strict=True))).classes) == 2


def test_frames_in_class_folders_never_become_clips_unasked(packer):
    names = ["frame1.png", "frame2.png"]
    offered = commands_in(packer.error(frame_files("rock", names) | frame_files("paper", names, 1)))
    assert [options[1] for _, options in offered[:2]] == ["class-folders", "clips"]


def test_a_list_is_never_followed_loosely(packer):
    write_files(packer.source, ["train/a/0.png", "train/b/1.png", "val/a/0.png", "val/b/2.png"])
    assert "only a name on each line" in packer.error({"l.txt": "1.png 0"}, "--split=l.txt")
    assert "are splits" in packer.error({"l.txt": "train/b/1.png\nval/b/2"}, "--split=l.txt")
    assert len(packer({"l.txt": "0.png"}, "--split=l.txt", "--layout=flat")) == 2
    assert "the 1 line(s) of l.txt give 2 samples" in packer.output


def test_an_offered_source_keeps_the_split(packer):
    files = {
        f"{c}/{s}-0.parquet": parquet({"s": [s]}) for c in ("de", "en") for s in ("train", "test")
    }
    source, options = commands_in(packer.error(files, "--split=test"))[0]
    assert column(packer((), *options, source=source), "s") == ["test"]


def test_a_json_document_is_not_taken_for_one_sample(packer):
    document = json.dumps({"info": {}, "questions": [{"q": "why"}, {"q": "how"}]})
    assert "one JSON object" in packer.error({"vqa.json": document}, source="vqa.json")


@pytest.mark.parametrize("second", ["gt", "target", "label"])
@pytest.mark.parametrize("form", ["folders", "table", "shard", "parquet"])
@pytest.mark.parametrize("is_photo", [True, False])
def test_the_pixels_decide_whether_a_second_image_is_a_mask(packer, second, form, is_photo):
    blocks = np.asarray(photo(4, 3).resize((48, 32), Image.Resampling.NEAREST))
    seconds = PHOTOS[4:7] if is_photo else [encoded(blocks)] * 3
    files, source = folder("images", PHOTOS[:3]) | folder(second, seconds), "."
    if form == "table":
        rows = "".join(f"images/{n}.png,{second}/{n}.png\n" for n in range(3))
        files, source = files | {"list.csv": f"image,{second}\n{rows}"}, "list.csv"
    elif form == "shard":
        files = {"0.tar": tar({"0.png": PHOTOS[0], f"0.{second}.png": seconds[0]})}
    elif form == "parquet":
        files = {"0.parquet": parquet({"image": PHOTOS[:3], second: seconds})}
    names = sorted(packer(files, source=source)[0], key=lambda name: name not in ("image", "input"))
    crop = vision.CenterCrop(16, resize=16)
    result = StoreDataset(packer.store, decoders={tuple(names): crop})[0][names[1]]
    # A column called target has always been read as a photograph.
    is_mask = not is_photo and (second != "target" or form in ("folders", "shard"))
    assert_same(result, vision.CenterCrop(16, resize=16, masks=[0] * is_mask)(seconds[0]))


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("5.0e-01,1.5e+00\n2.5e+00,3.5e+00\n", 2),
        ("-1,2\n3,4\n", 2),
        ("U_0001|one\nU_0002|two\nU_0003|three\n", 3),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n6.3,2.5,virginica\n", None),
        ("ham\tSee you at the station\nspam\tWin a prize now\nham\tOn my way\n", None),
        ("The door is red,Die Tür ist rot\nIt rains,Es regnet\nGo home,Geh heim\n", None),
        ("0,1,2\n0.5,0.25,0.1\n0.7,0.1,0.3\n", None),
        ("How do you feel today?,What did you eat?\nVery well,Some soup\nNot bad,Two eggs\n", 2),
        ("x1,x2\n1,2\n3,4\n", 2),
        (",0,1\n0,5,6\n1,7,8\n", 2),
        ("country,2019,2020\nPeru,1.5,2.5\nMali,0.5,1.0\n", 2),
        ("english,german\nThe door is red,Die Tür ist rot\n", 1),
    ],
)
def test_a_first_row_is_never_lost_unasked(packer, content, rows):
    if rows:
        assert len(packer({"t.csv": content})) == rows
    else:
        assert "--header 0 if it is data" in packer.error({"t.csv": content})
        assert len(packer((), "--header=0")) == len(packer((), "--header=1")) + 1 == 3


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("labels", ["1,2", "7"]),
        ("tag_ids", ["1,200", "3"]),
        ("seen", ["4,10", "4,1"]),
        ("seen", ["1,2", "3,4"]),
    ],
)
def test_lists_with_commas_do_not_become_decimals(packer, name, cells):
    rows = "".join(f'0.5,"{cell}"\n' for cell in cells)
    assert f"--text {name}" in packer.error({"t.csv": f"score,{name}\n{rows}"})
    assert column(packer((), "--text", name), name) == cells


def test_one_table_labels_the_folders_of_two_splits(packer):
    files = {"train/a.png": png(1), "train/b.png": png(2), "val/c.png": png(3), "val/d.png": png()}
    dataset = packer(
        files | {"labels.csv": "file,label\na.png,x\nb.png,y\nc.png,y\n"}, "--split=val"
    )
    assert (sources(dataset), dataset.classes, dataset[0]["label"]) == (["c.png"], ["x", "y"], 1)
    for words in "2 row(s) of other splits", "1 other file(s): val/d.png", "2 file(s) that are not":
        assert words in packer.output


def test_a_table_is_not_applied_to_another_splits_files_of_the_same_names(packer):
    files = {"train/0.png": png(), "test/0.png": png(), "labels.csv": "file,label\n0.png,x\n"}
    assert list(packer(files, "--split=test")[0]) == ["image"]
    assert "Not using labels.csv" in packer.output
    packer(source="train")
    assert "Not using ../labels.csv" in packer.output


def test_a_split_that_only_a_stray_file_mentions_is_refused(packer):
    files = {"a/0.png": png(), "b/1.png": png(), "train_notes.txt": ""}
    assert "has no split 'train'" in packer.error(files, "--split=train")
    assert "has no split 'train'" in packer.error(["train_station/2.png"], "--split=train")


@pytest.mark.parametrize(
    ("files", "options", "source"),
    [
        (["a/train/0.png", "b/train/1.png", "b/val/2.png"], ["--split=val"], "."),
        (["train/train/a/0.png", "train/train/b/1.png", "test/test/b/2.png"], [], "test/test"),
        (["x_train/a/0.png", "x_train/b/1.png", "x_test/b/2.png"], ["--split=test"], "."),
        ({"train.csv": "n,label\n1,a\n2,b\n", "dev.csv": "n,label\n3,b\n"}, [], "dev.csv"),
        (
            {"train/t.csv": "n,label\n1,a\n2,b\n", "val/t.csv": "n,label\n3,b\n"},
            ["--split=val"],
            ".",
        ),
        (
            {
                "train.parquet": parquet({"label": ["a", "b"]}),
                "test.parquet": parquet({"label": ["b"]}),
            },
            ["--split=test"],
            ".",
        ),
    ],
)
def test_a_split_never_gets_other_labels_unsaid(packer, tmp_path, files, options, source):
    assert packer(files, *options, source=source).classes == ["b"]
    assert "has other classes, and so other labels" in packer.output
    (tmp_path / "names").write_text("a\nb\n")
    assert packer((), *options, "--classes", tmp_path / "names", source=source)[0]["label"] == 1
    assert "Warning" not in packer.output


def test_sounds_in_tables_and_shards_stay_bytes_unless_asked(packer):
    data = sound(form="FLAC")
    files = {"t/0.flac": data, "t/list.csv": "path,text\n0.flac,hi\n"}
    files["s/0.tar"] = tar({"0.flac": data, "0.mp4": movie(5)})
    for source, name in ("t", "path"), ("s", "flac"):
        assert packer(files, source=source)[0][name] == data
        assert "pass --media" in packer.output
        assert_same(packer((), "--media", source=source)[0]["audio"], plain_sound(data).copy())
    assert StoreDataset(packer.store).lengths("video").tolist() == [5]


def test_bad_sounds_and_videos_are_listed(packer):
    files = {"a/ok.wav": sound(), "a/empty.wav": b"", "b/cut.flac": sound(9000, form="FLAC")[:-999]}
    message = packer.error(files | {"b/page.mp3": "<html>", "b/none.wav": sound(0)})
    assert all(word in message for word in ("4 of 5", "empty", "cut", "page", "holds no sound"))


@pytest.mark.parametrize(
    ("files", "module", "extra"),
    [
        ({"0.wav": sound()}, "soundfile", "audio"),
        ({"0.mp4": b""}, "av", "video"),
        ({"0.parquet": b""}, "pyarrow", "parquet"),
        ({"0.h5": hdf5({"x": [1]})}, "h5py", "hdf5"),
        (
            {"0.png": png(), "a.json": coco(["0.png"], [{"image_id": 0, "segmentation": [[0]]}])},
            "pycocotools.mask",
            "coco",
        ),
    ],
)
def test_a_missing_extra_gives_the_install_command(packer, monkeypatch, files, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'zmqloader[{extra}]'" in packer.error(files, "--skip-bad")


def test_a_dry_run_shows_three_samples_and_writes_nothing(tmp_path):
    files = {f"in/{'ab'[n // 3]}/{n}.wav": sound(100 + n, 8000) for n in range(5)}
    write_files(tmp_path, files | {"in/b/5.wav": b"bad"})
    for store in [], ["store"]:
        output = cli("pack", "in", *store, "--dry-run", cwd=tmp_path).stdout
        assert "Samples: 6\nClasses: 2 (a, b)\na/0.wav:\n" in output
        assert "b/3.wav:\n  audio: audio, float32 [1, 103] at 8000 Hz\n  label: 1 (b)\n" in output
        assert "b/5.wav:\n  This sample is bad" in output
        assert os.listdir(tmp_path) == ["in"]
    assert "Missing argument 'STORE'" in cli_error("pack", "in", cwd=tmp_path)


@pytest.mark.parametrize(
    ("files", "filled"),
    [
        (folder("LR", SMALLER[:1]) | folder("HR", PHOTOS[:1]), (160, 53)),
        ({"0.mp4": movie(9)}, (160, 106)),
        ({"0.wav": sound(4000)}, (160, 80)),
    ],
)
def test_the_preview_draws_pairs_clips_and_waveforms(packer, tmp_path, files, filled):
    packer(files)
    cli("info", packer.store, "--preview", tmp_path / "preview.png")
    cell = np.asarray(Image.open(tmp_path / "preview.png"))[6:166, 6:166]
    rows, columns = np.nonzero((cell != 255).any(2))
    assert (np.ptp(columns) + 1, np.ptp(rows) + 1) == filled
    assert cell[-filled[1] :, :80].std() > 20 < cell[-filled[1] :, 80:].std()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("names: " + "[" * 5000 + "]" * 5000, "nested deeper than the limit of 32"),
        ("a: &a [x, x]\nb: &b [*a, *a]\nnames: [*b]", "must be a text"),
        ("names: [a]\n" + "#" * (4 << 20), "over the limit"),
    ],
    ids=["nesting", "aliases", "size"],
)
def test_yaml_past_a_limit_is_refused_by_name(packer, content, message):
    error = packer.error({"images/0.png": png(), "labels/0.txt": "", "data.yaml": content})
    assert "data.yaml" in error and message in error


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_a_line_past_the_limit_is_refused_by_name(packer, monkeypatch, name):
    monkeypatch.setattr(text, "LONGEST_LINE", 2 << 20)
    error = packer.error({name: "id,text\n2," + "x" * (4 << 20)})
    assert f"{name} has a line over the limit" in error


def test_json_that_is_nested_too_deeply_is_refused(packer):
    deep = coco(["0.png"], []).replace("[]", "[" * 200_000 + "]" * 200_000)
    assert "nested too deeply" in packer.error({"0.png": png(), "a.json": deep})


def test_control_characters_in_names_are_escaped(tmp_path):
    files = {"in/\x1b[2Ja/0.png": png(), "in/b/\x1b]0;x\x07\n.png": b"bad", "in/b/\r.txt": ""}
    write_files(tmp_path, files)
    said = cli_error("pack", "in", "store", cwd=tmp_path)
    for command in (
        ["pack", "in", "store", "--skip-bad"],
        ["pack", "in", "--dry-run"],
        ["info", "store"],
    ):
        done = cli(*command, cwd=tmp_path)
        said += done.stdout + done.stderr
    assert not set(said) & set("\x1b\x07")
    assert said.count(r"b/\x1b]0;x\x07\n.png") == 3
    assert r"b/\r.txt" in said
