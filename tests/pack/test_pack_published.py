"""Each test makes up content in the layout of a well-known dataset, as its makers publish it."""

import numpy as np
import pytest
from packing import (
    coco,
    column,
    commands_in,
    encoded,
    hdf5,
    jpeg,
    parquet,
    photo,
    png,
    sources,
    tar,
    write_lmdb,
)  # fmt: skip
from recordings import frame_files, movie, panning, plain_movie, plain_sound, sound
from support import assert_same

from zmqloader import StoreDataset, video, vision


def picture(seed, scale=1):
    return encoded(photo(48, 32, seed).resize((48 // scale, 32 // scale)))


def pixels(seed, scale=1):
    return np.array(photo(48, 32, seed).resize((48 // scale, 32 // scale)))


def options_in(message):
    return [" ".join(options) for _, options in commands_in(message)]


def test_div2k(packer):
    files = {}
    for split, numbers in ("train", (1, 2, 10)), ("valid", (801, 802)):
        files |= {f"DIV2K_{split}_HR/{n:04}.png": picture(n) for n in numbers}
        files |= {f"DIV2K_{split}_LR_bicubic/X2/{n:04}x2.png": picture(n, 2) for n in numbers}
    assert options_in(packer.error(files))[:2] == ["--split train", "--split valid"]
    expected = [{"input": pixels(n, 2), "target": pixels(n)} for n in (1, 2, 10)]
    assert_same(list(packer((), "--split", "train")), expected)
    assert "Leaving out 4 file(s)" in packer.output
    crop = vision.RandomCrop(8, keep_scale=True)
    sample = StoreDataset(packer.store, decoders={("input", "target"): crop})[0]
    assert [value.shape for value in sample.values()] == [(8, 8, 3), (16, 16, 3)]

    more = {f"DIV2K_valid_LR_bicubic/X4/{n:04}x4.png": picture(n, 4) for n in (801, 802)}
    two, four = commands_in(packer.error(more, "--split", "val"))
    assert "X2" in two[1][-1]
    assert_same(packer((), *four[1])[1], {"input": pixels(802, 4), "target": pixels(802)})


def test_set5(packer):
    files = {f"image_SRF_2/img_00{n}_SRF_2_HR.png": picture(n) for n in range(3)}
    files |= {f"image_SRF_2/img_00{n}_SRF_2_LR.png": picture(n, 2) for n in range(3)}
    assert_same(packer(files)[2], {"input": pixels(2, 2), "target": pixels(2)})


def test_sidd(packer):
    files = {
        f"Data/000{n}_001_S6/000{n}_{role}_SRGB_010.PNG": picture(n + extra)
        for n in range(3)
        for role, extra in (("GT", 0), ("NOISY", 10))
    }
    assert_same(packer(files)[1], {"input": pixels(11), "target": pixels(1)})


def test_gopro(packer):
    files = {}
    for split, scenes in ("train", (1, 2)), ("test", (3,)):
        for scene, n in ((scene, n) for scene in scenes for n in (1, 2)):
            sharp = photo(48, 32, 10 * scene + n)
            files[f"{split}/GOPR037{scene}_11_00/sharp/00000{n}.png"] = encoded(sharp)
            blurred = sharp.resize((24, 16)).resize((48, 32))
            files[f"{split}/GOPR037{scene}_11_00/blur/00000{n}.png"] = encoded(blurred)
    assert "--split train" in options_in(packer.error(files))
    assert_same(column(packer((), "--split=train"), "target"), list(map(pixels, (11, 12, 21, 22))))


def test_reside(packer):
    files = {f"clear/{n}.png": picture(n) for n in (1400, 1401)}
    for n, k in (1400, 1), (1400, 2), (1401, 1):
        files[f"hazy/{n}_{k}.png"] = encoded(pixels(n) // (k + 1) + 100)
    assert_same(column(packer(files), "target"), list(map(pixels, (1400, 1400, 1401))))


def test_vimeo_90k(packer):
    clips, names = ["00001/0001", "00001/0002", "00002/0001"], ["im1.png", "im2.png", "im3.png"]
    files = {"tri_trainlist.txt": "00001/0002\n00002/0001\n\n", "tri_testlist.txt": "00001/0001\n"}
    for seed, clip in enumerate(clips):
        files |= frame_files(f"sequences/{clip}", names, seed)
    assert len(packer(files)) == 3
    assert "Not using tri_testlist.txt, tri_trainlist.txt" in packer.output
    dataset = packer((), "--split", "tri_trainlist.txt")
    assert_same(list(dataset), [{"video": panning(3, seed=seed)} for seed in (1, 2)])


def test_ucf101_as_videos_and_as_frames(packer):
    films = {
        f"UCF-101/{c}/v_{c}_g01_c01.avi": movie(8, "avi", seed=len(c)) for c in ("Bowl", "Ski")
    }
    dataset = packer(films, source="UCF-101")
    assert (dataset.classes, column(dataset, "label")) == (["Bowl", "Ski"], [0, 1])
    assert_same(column(dataset, "video"), list(map(plain_movie, films.values())))
    assert commands_in(packer.error())[0][0].endswith("UCF-101")

    names = [f"img_{n}.png" for n in range(1, 12)]
    files = frame_files("rawframes/Bowl/v_1", names) | frame_files("rawframes/Ski/v_2", names, 1)
    assert "--layout clips" in options_in(packer.error(files, source="rawframes"))
    dataset = packer((), "--layout=clips", source="rawframes")
    assert_same(dataset[1], {"video": panning(11, seed=1), "label": 1})
    clips = StoreDataset(packer.store, decoders={"video": video.RandomClip(2, 10)})
    assert_same(clips[0]["video"], panning(11)[::10].copy())


def test_librispeech(packer):
    files = {"LibriSpeech/SPEAKERS.TXT": "19 | F"}
    for speaker in 19, 26:
        place = f"LibriSpeech/dev-clean/{speaker}/198/{speaker}-198"
        files |= {f"{place}-000{n}.flac": sound(seed=n, form="FLAC") for n in range(2)}
        files[f"{place}.trans.txt"] = "".join(f"{speaker}-198-000{n} SAY {n}\n" for n in (1, 0))
    archive = tar({n: d.encode() if isinstance(d, str) else d for n, d in files.items()}, "gz")
    dataset = packer({"dev-clean.tar.gz": archive}, "--split=dev-clean", source="dev-clean.tar.gz")
    assert column(dataset, "text") == ["SAY 0", "SAY 1"] * 2
    assert_same(dataset[1]["audio"], plain_sound(sound(seed=1, form="FLAC")).copy())


def test_vctk(packer):
    names = [f"p22{speaker}/p22{speaker}_00{n}" for speaker in (5, 6) for n in (1, 2)]
    files = {f"wav48_silence_trimmed/{name}_mic1.flac": sound() for name in names}
    files |= {f"txt/{name}.txt": f"This is {name}.\n" for name in names[:3]}
    assert "p226_002_mic1.flac: it needs one transcript" in packer.error(files)
    assert column(packer((), "--skip-bad"), "text") == [f"This is {name}." for name in names[:3]]


def test_ljspeech(packer):
    files = {f"wavs/LJ001-000{n}.wav": sound(seed=n) for n in range(3)}
    texts = ["Printing, in the only sense", "has never been surpassed.", '"Quite so']
    files["metadata.csv"] = "".join(f"LJ001-000{n}|{t}|{t}\n" for n, t in enumerate(texts))
    for source in ".", "metadata.csv":
        dataset = packer(files, source=source)
        assert column(dataset, "column_2") == texts
        assert_same(dataset[0]["audio"], plain_sound(sound()).copy())


def test_speech_commands(packer):
    files = {f"{word}/0a{n}_nohash_0.wav": sound(seed=n) for word in ("no", "yes") for n in (1, 2)}
    files |= {"testing_list.txt": "yes/0a2_nohash_0.wav\n", "README.md": ""}
    assert packer(files).classes == ["no", "yes"]
    assert "Not using testing_list.txt" in packer.output
    assert column(packer((), "--split=testing_list.txt"), "label") == [1]


def test_esc50_and_urbansound8k(packer):
    rows = "filename,fold,category\n1-1-A.wav,1,dog\n2-2-A.wav,2,rain\n"
    files = {f"esc/audio/{n}-{n}-A.wav": sound(seed=n) for n in (1, 2)} | {
        "esc/meta/esc50.csv": rows
    }
    files |= {f"urban/audio/fold{n}/{n}-{n}-A.wav": sound(seed=n) for n in (1, 2)}
    for source in "esc", "urban":
        dataset = packer(
            files | {"urban/metadata/UrbanSound8K.csv": rows}, "--media", source=source
        )
        assert column(dataset, "category") == ["dog", "rain"]
        assert_same(dataset[1]["audio"], plain_sound(sound(seed=2)).copy())
    assert len(packer((), "--media", source="urban/metadata/UrbanSound8K.csv")) == 2
    assert "not named like classes" in packer.error(source="urban/audio")


def test_common_voice(packer):
    files = {f"clips/{n}.mp3": sound(2000, seed=n, form="MP3") for n in range(3)}
    for name, numbers in ("train", [0, 1]), ("dev", [2]), ("validated", [0, 1, 2]):
        files[f"{name}.tsv"] = "path\tsentence\n" + "".join(f"{n}.mp3\tSay {n}\n" for n in numbers)
    assert column(packer(files, "--split=dev", "--media"), "sentence") == ["Say 2"]


@pytest.mark.parametrize(
    "names",
    [
        [f"{kind}_trainset_wav/p226_00{n}.wav" for kind in ("clean", "noisy") for n in (1, 2)],
        [f"{song}/{stem}.wav" for song in ("One", "Two") for stem in ("mixture", "vocals")],
    ],
    ids=["VoiceBank", "MUSDB"],
)
def test_versions_of_one_recording_are_no_classes(packer, names):
    assert "as pairs do" in packer.error(dict.fromkeys(names, sound()))


def test_food_101(packer):
    files = {f"images/{c}/{c}{n}.jpg": png(n) for c in ("pie", "ribs") for n in range(3)}
    message = packer.error(
        files | {"meta/train.txt": "pie/pie1\nribs/ribs2\n"}, "--split=meta/train.txt"
    )
    source, options = commands_in(message)[0]
    assert sources(packer((), *options, source=source)) == ["pie/pie1.jpg", "ribs/ribs2.jpg"]


def test_coco_2017(packer):
    files = {}
    for split in "train", "val":
        box = {"image_id": 0, "category_id": 7, "bbox": [8, 6, 16, 12]}
        files[f"{split}2017/{split}.jpg"] = jpeg(32, 24)
        for kind, notes in [
            ("instances", [box]),
            ("person_keypoints", [{**box, "keypoints": [8, 6, 2]}]),
            ("captions", [{"image_id": 0, "caption": split}]),
        ]:
            files[f"annotations/{kind}_{split}2017.json"] = coco([f"{split}.jpg"], notes)
    assert options_in(packer.error(files))[:2] == ["--split train", "--split val"]
    for split in "val", "val2017":
        (sample,) = packer((), "--split", split)
        assert (sample["boxes"].tolist(), sample["captions"]) == ([[0.5] * 4], ["val"])
        assert "Not using annotations/person_keypoints_val2017.json" in packer.output
    (sample,) = packer(source="annotations/person_keypoints_train2017.json")
    assert sample["keypoints"].tolist() == [[[0.25, 0.25, 2]]]


def test_a_roboflow_export(packer):
    files = {}
    for split, kinds in ("train", [(0, "a"), (1, "b")]), ("valid", [(1, "b")]):
        box = {"image_id": 0, "category_id": 1, "bbox": [0, 0, 8, 8]}
        files[f"{split}/_annotations.coco.json"] = coco(["x.jpg"], [box], kinds)
        files[f"{split}/x.jpg"] = jpeg(32, 24)
    assert packer(files, "--split=train")[0]["labels"].tolist() == [1]
    assert packer((), "--split=valid").classes == ["b"]
    assert "has other classes, and so other labels" in packer.output


def test_dog_breed_identification(packer):
    files = {"train/0a.jpg": png(1), "train/0b.jpg": png(2), "test/9f.jpg": png(3)}
    files |= {"labels.csv": "id,label\n0b,pug\n0a,akita\n", "sample_submission.csv": "id,pug\n9f,0"}
    dataset = packer(files, "--split=train")
    assert (sources(dataset), column(dataset, "label")) == (["0b.jpg", "0a.jpg"], [1, 0])
    assert list(packer((), "--split=test")[0]) == ["image"]


def test_tiny_imagenet(packer):
    files = {f"train/n0{c}/images/n0{c}_{n}.JPEG": png(n) for c in (1, 2) for n in (0, 5)}
    files |= {"val/images/val_0.JPEG": png(), "val/val_annotations.txt": "val_0.JPEG\tn02\t0\t0"}
    assert packer(files | {"words.txt": "n01\tfish"}, "--split=train").classes == ["n01", "n02"]
    assert "Not using words.txt" in packer.output
    assert list(packer((), "--split=val")[0]) == ["image"]
    assert "val/val_annotations.txt, which may hold labels" in packer.output


def test_cyclegan(packer):
    names = [f"{split}{side}/n{side}_{split}.jpg" for split in ("train", "test") for side in "AB"]
    assert "--split trainA" in options_in(packer.error(names))
    assert sources(packer((), "--split=trainB")) == [names[1]]


def test_kitti(packer):
    files = {f"image_2/00000{n}.png": png(n) for n in range(2)}
    files |= {f"label_2/00000{n}.txt": "Car 0.0 0 1.8 387 181 423 203" for n in range(2)}
    assert "not named like classes" in packer.error(files)


def test_lsun(packer):
    images = {f"{n:040x}": encoded(pixels(n), "WEBP", lossless=True) for n in range(3)}
    write_lmdb(packer.source / "bedroom_train_lmdb", images)
    dataset = packer(source="bedroom_train_lmdb")
    assert sources(dataset) == list(images)
    assert_same(list(dataset), [{"image": pixels(n)} for n in range(3)])


def test_basicsr(packer):
    for name, scale in ("DIV2K_train_HR_sub.lmdb", 1), ("DIV2K_train_LR_bicubic_X2_sub.lmdb", 2):
        write_lmdb(packer.source / name, {f"0001_s00{n}": picture(n, scale) for n in range(3)})
        (packer.source / name / "meta_info.txt").write_text("0001_s000.png (32,48,3) 1\n")
    assert_same(list(packer()), [{"input": pixels(n, 2), "target": pixels(n)} for n in range(3)])


def test_patch_camelyon(packer):
    x, y = np.stack([pixels(n) for n in range(3)]), np.uint8([1, 0, 1]).reshape(3, 1, 1, 1)
    files = {
        f"camelyonpatch_level_2_split_{split}_{name}.h5": hdf5({name: data})
        for split in ("train", "test")
        for name, data in (("x", x), ("y", y))
    }
    assert "--split train" in options_in(packer.error(files))
    assert_same(packer((), "--split=train")[1], {"x": x[1], "y": y[1]})


def test_fastmri(packer):
    files = {f"file100{n}.h5": hdf5({"kspace": np.full((3, 4), n, np.complex64)}) for n in range(2)}
    assert options_in(packer.error(files)) == ["--layout hdf5-files", "--layout hdf5-rows"]
    assert_same(packer((), "--layout=hdf5-files")[1], {"kspace": np.ones((3, 4), np.complex64)})
    assert len(packer((), "--layout=hdf5-rows")) == 6


@pytest.mark.parametrize("source", [".", "plain_text"])
def test_cifar_10_on_the_hub(packer, source):
    features = {
        "img": {"_type": "Image"},
        "label": {"_type": "ClassLabel", "names": ["jet", "car"]},
    }
    columns = {"img": [{"bytes": picture(n), "path": None} for n in range(2)], "label": [1, 0]}
    files = {
        f"plain_text/{s}-00000-of-00001.parquet": parquet(columns, features)
        for s in ("train", "test")
    }
    assert "--split test" in options_in(packer.error(files | {"README.md": ""}, source=source))
    dataset = packer((), "--split=test", source=source)
    assert_same([dataset.classes, dataset[0]], [["jet", "car"], {"image": pixels(0), "label": 1}])
