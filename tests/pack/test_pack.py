"""These tests cover the commands themselves: pack, info and verify."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from format1 import pack_format1
from packing import encoded, png, write_files
from PIL import Image
from support import DEADLINE, KILL, ZMQLOADER, cli, cli_error, in_container, run, wait_until

from zmqloader import StoreDataset, StoreError, pack
from zmqloader._pack import progress
from zmqloader._pack.detect import LAYOUTS
from zmqloader._pack.source import PackOptions


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def info(store, *options):
    return json.loads(cli("info", store, "--json", *options).stdout)


def test_the_content_id_depends_on_the_content_alone(packer, tmp_path):
    def content_id(*arguments):
        packer(*arguments)
        return info(packer.store)["content_id"]

    first = content_id([f"{number % 3}/{number}.png" for number in range(200)], "--workers=1")
    packer.source = packer.source.rename(tmp_path / "moved")
    assert content_id((), "--workers=5") == first
    assert content_id({"0/0.png": png(9)}) != first


def test_nothing_is_overwritten_unasked(packer, store):
    packer(["0.png"])
    write_files(packer.source, ["1.png"])
    assert "--overwrite" in cli_error("pack", packer.source, store)
    assert len(StoreDataset(store)) == 1
    cli("pack", packer.source, store, "--overwrite")
    assert len(StoreDataset(store)) == 2
    assert "is not a store" in cli_error("pack", packer.source, packer.source, "--overwrite")


@pytest.mark.parametrize("ending", sorted({KILL, signal.SIGTERM}))
def test_a_killed_pack_leaves_the_old_store_and_nothing_that_opens(tmp_path, store, ending):
    pack(["old"], store)
    np.savez_compressed(tmp_path / "long.npz", x=np.zeros(20_000_000, np.uint8))
    command = [*ZMQLOADER, "pack", tmp_path / "long.npz", store, "--overwrite"]
    with subprocess.Popen(command) as packer:
        try:
            (partial,) = wait_until(lambda: list(tmp_path.glob(".*/data.mdb")), "packing starts")
            os.utime(partial.parent, (0, 0))
            pack(["old"], store, overwrite=True)
            assert partial.exists()  # it stays while the process that writes it is running
        finally:
            packer.send_signal(ending)
            packer.wait(DEADLINE)
    assert partial.exists() == (ending == KILL)
    assert list(StoreDataset(store)) == ["old"]
    with pytest.raises(StoreError):
        StoreDataset(partial.parent)
    pack(["new"], store, overwrite=True)
    assert not partial.parent.exists()


def test_a_full_disk_and_a_read_only_one(tmp_path):
    np.save(tmp_path / "small.npy", np.arange(3))
    np.save(tmp_path / "large.npy", np.ones((300, 10_000), np.uint8))
    (tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=1m tmpfs disk && "$@" pack small.npy disk/store
        "$@" pack large.npy disk/store --overwrite && exit 1
        mount -o remount,ro disk && ls -A disk && "$@" verify disk/store
    """
    done = run(in_container(["sh", "-c", script, "sh", *ZMQLOADER]), cwd=tmp_path)
    assert done.stderr.strip().endswith("disk/store: the disk is full")
    assert "\nstore\ndisk/store is intact: 3 samples" in done.stdout


def test_packing_needs_no_shared_memory(packer, store):
    write_files(packer.source, [f"{number}.png" for number in range(50)])
    code = "import sys, zmqloader; zmqloader.pack(range(9), sys.argv[1], workers=2)"
    run(in_container([*ZMQLOADER, "pack", packer.source, store, "--workers=4"]))
    run(in_container([sys.executable, "-c", code, f"{store}2"]))
    assert (len(StoreDataset(store)), len(StoreDataset(f"{store}2"))) == (50, 9)


def test_progress_shows_the_rate_and_the_time_left(packer, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    packer(["0.png", "1.png"])
    assert re.search(r"1/2 \[00:00<\d\d:\d\d, .* samples/s", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ([], ["nowhere"], "nowhere does not exist"),
        (["a/notes.txt"], ["."], "nothing to pack"),
        (["0.png"], ["0.png"], "must be a folder or an archive"),
        (["a/0.png"], [".."], "would pass for data"),
        (["a/0.png"], [".", "--keys", "x"], "holds none"),
        (["a/0.png"], [".", "--keys", "x="], "neither KEY nor FIELD=KEY"),
        (["a/0.png"], [".", "--split", "val"], "has no split 'val'"),
        (["0.png"], [".", "--decimal", ","], "--decimal does not apply to the layout flat"),
        (["0.png"], [".", "--layout", "class-folders"], "has no class folders"),
        (["0.npz", "1.npz"], [".", "--skip-bad"], "2 of 2 samples are bad"),
    ],
)
def test_mistakes_are_named(packer, store, monkeypatch, files, arguments, message):
    write_files(packer.source, files)
    monkeypatch.chdir(packer.source)
    assert message in cli_error("pack", arguments[0], store, *arguments[1:])
    assert not store.exists()


def test_each_layout_is_offered_once_and_declares_only_real_options():
    offered = re.search(r"--layout \[(\S+)\]", cli("pack", "--help").stdout)[1].split("|")
    assert sorted(offered) == sorted({layout.name for layout in LAYOUTS})
    assert len(offered) == len(LAYOUTS)
    for layout in LAYOUTS:
        assert layout.options <= {option.name for option in dataclasses.fields(PackOptions)}


def test_info_shows_fields_sizes_and_class_counts(store):
    samples = [{"x": np.zeros((6, n), ">u2"), "label": n % 2} for n in (1, 2, 3)]
    samples[2]["extra"] = np.zeros(0, bool)
    pack(samples, store, classes=["even", os.fsdecode(b"odd\xff"), "none"])
    output = cli("info", store).stdout
    for line in "samples +3", r"x +>u2 \[6, \*\] +72.0B", "in 1 samples", "0 +even +1", "none +0":
        assert re.search(f"{line}\n", output)
    report = info(store)
    assert (report["samples"], report["bytes"]) == (3, (store / "data.mdb").stat().st_size)
    assert report["fields"]["x"] == {
        "kind": "array", "dtype": ">u2", "shape": [6, None], "count": 3, "bytes": 72,
    }  # fmt: skip
    assert [entry["count"] for entry in report["classes"]] == [1, 2, 0]
    assert "no images" in cli_error("info", store, "--preview", store.parent / "a.png")


def test_the_preview_draws_each_sample_above_its_label(packer, tmp_path):
    def sheet(name):
        packer.source = tmp_path / name
        packer({f"{name}/0.png": png(10, (9, 9)), "z/0.png": encoded(np.full((9, 9), 77, "u1"))})
        info(packer.store, "--preview", tmp_path / "sheet.png")
        return np.array(Image.open(tmp_path / "sheet.png"))

    cats, dogs = sheet("cat"), sheet("dog")
    assert (cats[80, 80].tolist(), cats[80, 250].tolist()) == ([10, 0, 255], [77] * 3)
    rows, columns = np.nonzero((cats != dogs).any(2))
    assert (166 <= rows.min() < 175, columns.max() < 166) == (True, True)


def test_verify_lists_every_damaged_record(store):
    pack((f"sample {i}." for i in range(9)), store)
    assert "is intact: 9 samples" in cli("verify", store).stdout
    data = (store / "data.mdb").read_bytes()
    (store / "data.mdb").write_bytes(data.replace(b"e 2.", b"e 3.").replace(b"e 7.", b"e 8."))
    message = cli_error("verify", store)
    assert all(part in message for part in ("record 2 fails", "record 7 fails", "2 of the 9"))


def test_verify_notices_a_record_from_another_store(tmp_path):
    (ours,), (theirs,) = (pack_format1([{"a": name}], tmp_path / name) for name in "ab")
    file = tmp_path / "a/data.mdb"
    file.write_bytes(file.read_bytes().replace(ours, theirs))
    assert "do not match its content id" in cli_error("verify", tmp_path / "a")


def test_info_names_a_missing_store(store):
    assert f"{store} does not exist" in cli_error("info", store)
