"""These tests pack to a real S3 server."""

import os
import sys

import numpy as np
import pytest
from killing import Command, checked_id, checkpoint_often, fail, kill_at_random, succeed
from packing import write_files

import zmqloader
from zmqloader._store.remote import link, remove_remote_tree
from zmqloader._store.writing import writer


def write_rows(path, seed):
    path.parent.mkdir()
    np.save(path, np.random.default_rng(seed).integers(0, 256, (18, 3000), np.uint8))
    return path


def use_small_parts_and_count_requests():
    checkpoint_often()
    writer._UPLOADED_PART_BYTES = 25_000
    call = link.Link.call
    link.Link.call = lambda *arguments: sys.audit("request") or call(*arguments)


@pytest.mark.parametrize("appends", [False, True])
def test_a_pack_to_a_url_is_killed_at_random_moments(s3, tmp_path, appends):
    old, new = (write_rows(tmp_path / f"{seed}/x.npy", seed) for seed in (0, 1))
    url, staging = s3.url("store"), tmp_path / "staging"
    staging.mkdir()
    for source in [old] * appends + [new]:
        succeed("pack", source, tmp_path / "local", "--append")

    def reset():
        remove_remote_tree(url)
        if appends:
            succeed("pack", old, url)

    def check():
        arguments = ["pack", new, url, *["--append"] * appends]
        seen = kill_at_random(arguments, url, reset, 6, 4, use_small_parts_and_count_requests)
        return seen, checked_id(url)

    seen, content_id = s3.call(check, env={"TMPDIR": str(staging)})
    assert min(seen["old"], seen["resumed"]) > 0, seen
    assert content_id == checked_id(tmp_path / "local")
    assert len(s3.sizes("store/parts")) > 1 + appends


def test_appends_at_once_through_a_bad_connection_are_all_kept(s3, tmp_path):
    url, names = s3.url("store"), ["ant", "bee", "cow"]
    for name in names:
        write_files(tmp_path / name, [f"{name}/{name}{n}.png" for n in range(2)])
    s3.proxy.set(slow_down=0.1, lose_reply=0.1, seed=1)

    def check():
        os.chdir(tmp_path)
        zmqloader.pack(
            [{"image": "ant/ant/ant0.png", "label": 0}], url, images=["image"], classes=["0"]
        )
        commands = [Command("pack", name, url, "--append") for name in names]
        endings = [command.wait() for command in commands]
        assert [ending.status for ending in endings] == [0, 0, 0], endings
        dataset = zmqloader.StoreDataset(url, fields=["label"])
        return [(dataset.classes[dataset[n][0]], dataset.source(n)) for n in range(len(dataset))]

    expected = [(name, f"{name}/{name}{n}.png") for name in names for n in range(2)]
    assert sorted(s3.call(check)) == [("0", "0"), *expected]
    assert s3.faults()


def test_a_secret_in_a_url_is_not_repeated(s3, tmp_path):
    source, url = write_rows(tmp_path / "in/x.npy", 0), "s3://key:hunter2@bucket"
    mistakes = [[url, tmp_path / "store"], [source, tmp_path / "store", "--classes", url]]
    mistakes += [[source, url, *flag] for flag in ([], ["--ray"], ["--part=0/2"], ["--append"])]
    messages = s3.call(lambda: [fail("pack", *arguments) for arguments in mistakes])
    assert "SRC cannot be a URL" in messages[0]
    assert "hunter2" not in "".join(messages)
