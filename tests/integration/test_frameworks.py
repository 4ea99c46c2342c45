"""Real runs of the real packages, with /dev/shm read-only and no network but loopback."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFont
from support import ZMQLOADER, environment, in_container, run, write_script

pytestmark = pytest.mark.timeout(400)

PROGRAMS = Path(__file__).with_name("programs")
TWO_RANKS = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]


def run_offline(command, folder, shm="ro", **variables):
    quiet = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
    env = environment(GLOO_SOCKET_IFNAME="lo", YOLO_CONFIG_DIR=str(folder), **quiet, **variables)
    return run(in_container(command, shm), cwd=folder, env=env, seconds=360)


def with_a_pool(folder, command):
    script = f"""
        import json, os, subprocess, sys
        from pathlib import Path
        from support import Pool, environment

        pool = Pool(Path("pool.log"), env=environment(PYTHONPATH="{PROGRAMS}"))
        arguments = {{"pools": [pool.address], "prefetch_factor": 3, "persistent_workers": True}}
        os.environ["LOADER_ARGUMENTS"] = json.dumps(arguments)
        try:
            sys.exit(subprocess.call({list(map(str, command))}))
        finally:
            pool.stop()
    """
    return write_script(folder, script)


def assert_sharded(folder):
    first, second = (json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) == 2
    assert first[0] != first[1]
    for ours, theirs in zip(first, second, strict=True):
        assert len(ours) == len(theirs)
        assert sorted(ours + theirs) == list(range(32))


@pytest.mark.parametrize(
    ("given_as", "pool"), [("argument", False), ("hook", False), ("argument", True)]
)
def test_lightning_ddp(tmp_path, given_as, pool):
    command = [sys.executable, PROGRAMS / "with_lightning.py", given_as]
    run_offline(with_a_pool(tmp_path, command) if pool else command, tmp_path)
    assert_sharded(tmp_path)


@pytest.mark.parametrize("pool", [False, True])
def test_accelerate_with_two_processes(tmp_path, pool):
    command = [sys.executable, *TWO_RANKS, PROGRAMS / "with_accelerate.py"]
    run_offline(with_a_pool(tmp_path, command) if pool else command, tmp_path)
    assert_sharded(tmp_path)


@pytest.mark.parametrize(
    ("launcher", "how"), [([sys.executable], "subclass"), ([*ZMQLOADER, "run"], "unmodified")]
)
def test_transformers_trainer(tmp_path, launcher, how):
    run_offline([*launcher, *TWO_RANKS, PROGRAMS / "with_transformers.py", how], tmp_path)
    assert_sharded(tmp_path)


def save_noise(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (96, 96, 3), np.uint8)).save(path)


def test_timm_gets_the_batches_that_it_gets_from_dataloader(tmp_path):
    for number in range(16):
        save_noise(tmp_path / f"images/{number % 2}/{number}.jpg", number)
    theirs = run_offline([sys.executable, PROGRAMS / "with_timm.py"], tmp_path, shm="rw").stdout
    assert len(set(theirs.splitlines())) == 16
    assert run_offline([*ZMQLOADER, "run", PROGRAMS / "with_timm.py"], tmp_path).stdout == theirs


def test_ultralytics_closes_its_mosaic(tmp_path):
    (tmp_path / "labels").mkdir()
    for number in range(16):
        save_noise(tmp_path / f"images/{number}.jpg", number)
        (tmp_path / f"labels/{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [a]")
    (tmp_path / "Ultralytics").mkdir()  # with a font, or it would try to download one
    (tmp_path / "Ultralytics/Arial.ttf").write_bytes(ImageFont.load_default(10).font_bytes)
    # Its first scan of the labels uses a ThreadPool, which needs /dev/shm. Later runs use a cache.
    scan = (
        "import os; from ultralytics.data import YOLODataset; "
        "YOLODataset(os.path.abspath('images'), data={'names': {0: 'a'}, 'channels': 3})"
    )
    run_offline([sys.executable, "-c", scan], tmp_path, shm="rw")
    run_offline([*ZMQLOADER, "run", PROGRAMS / "with_ultralytics.py"], tmp_path)

    lines = (tmp_path / "mosaics").read_text().splitlines()
    trainer = next(line for line in lines if line.startswith("epoch")).split()[-1]
    closed = lines.index(f"epoch 1 in {trainer}")
    makers = {line for line in lines[:closed] if line.isdecimal()}
    assert len(makers - {trainer}) == 2
    assert lines[closed:] == [f"epoch {epoch} in {trainer}" for epoch in (1, 2) for _ in range(4)]
