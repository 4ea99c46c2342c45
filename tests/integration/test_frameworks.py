"""Real runs of the real packages, with /dev/shm read-only and no network but loopback."""

import io
import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFont
from support import ZMQLOADER, environment, in_container, run, write_script

pytestmark = pytest.mark.timeout(400)

PROGRAMS = Path(__file__).with_name("programs")
TWO_RANKS = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
AUTO = {"LOADER_ARGUMENTS": '{"num_workers": "auto"}'}


def run_offline(command, folder, shm="ro", **variables):
    quiet = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
    folders = {"YOLO_CONFIG_DIR": str(folder), "HF_HOME": str(folder / "huggingface")}
    env = environment(GLOO_SOCKET_IFNAME="lo", **folders, **quiet, **variables)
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


def run_plain(arguments, folder):
    """Run a script with DataLoader's own workers, which need /dev/shm."""
    return run_offline([sys.executable, *arguments], folder, shm="rw")


def run_on_a_pool(arguments, folder, batches, **options):
    """Run a script through `zmqloader run --pools`. The pool must make that many batches."""
    done = run_offline([sys.executable, PROGRAMS / "on_a_pool.py", *arguments], folder, **options)
    assert pool_status(folder)["batches"] >= batches
    return done


def pool_status(folder):
    return json.loads((folder / "status.json").read_text())


def take_reports(folder, name, ranks):
    """Read what each rank wrote, and remove it so that it cannot pass for the next run's."""
    paths = [folder / f"{name}{rank}.json" for rank in range(ranks)]
    reports = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return reports


def take_losses(folder, ranks, steps):
    losses = take_reports(folder, "losses", ranks)
    assert np.isfinite(losses).all()
    assert len(np.unique(losses)) == ranks * steps
    return losses


def assert_sharded(folder):
    first, second = take_reports(folder, "rank", 2)
    assert len(first) == 2
    assert first[0] != first[1]
    for ours, theirs in zip(first, second, strict=True):
        assert len(ours) == len(theirs)
        assert sorted(ours + theirs) == list(range(32))


@pytest.mark.parametrize(
    ("given_as", "pool"), [("argument", False), ("hook", True), ("argument", True)]
)
def test_lightning_ddp(tmp_path, given_as, pool):
    command = [sys.executable, PROGRAMS / "with_lightning.py", given_as]
    run_offline(
        with_a_pool(tmp_path, command) if pool else command, tmp_path, **{} if pool else AUTO
    )
    assert_sharded(tmp_path)


def test_unchanged_lightning_has_its_losses_on_a_pool(tmp_path):
    script = [PROGRAMS / "with_lightning.py", "unmodified"]  # Lightning starts the second rank
    run_plain(script, tmp_path)
    theirs = take_losses(tmp_path, ranks=2, steps=8)
    run_on_a_pool(script, tmp_path, batches=16)
    assert take_losses(tmp_path, ranks=2, steps=8) == theirs


@pytest.mark.parametrize("pool", [False, True])
def test_accelerate_with_two_processes(tmp_path, pool):
    command = [sys.executable, *TWO_RANKS, PROGRAMS / "with_accelerate.py"]
    run_offline(
        with_a_pool(tmp_path, command) if pool else command, tmp_path, **{} if pool else AUTO
    )
    assert_sharded(tmp_path)


@pytest.mark.parametrize("launcher", [[], TWO_RANKS], ids=["one", "two"])
def test_a_loader_that_accelerate_prepares_keeps_its_methods_and_resumes(tmp_path, launcher):
    run_offline([sys.executable, *launcher, PROGRAMS / "resume_accelerate.py"], tmp_path)


def test_torchdatas_loader_has_its_batches_and_resumes_without_shared_memory(tmp_path):
    theirs = run_plain([script := PROGRAMS / "with_torchdata.py", "plain"], tmp_path).stdout
    assert len(theirs.splitlines()) == 5
    assert run_offline([*ZMQLOADER, "run", script, "served"], tmp_path).stdout == theirs


def test_a_subclass_of_transformers_trainer(tmp_path):
    script = [*TWO_RANKS, PROGRAMS / "with_transformers.py", "subclass"]
    run_offline([sys.executable, *script], tmp_path)
    assert_sharded(tmp_path)


def test_unchanged_transformers_has_its_losses_locally_and_on_a_pool(tmp_path):
    script = [*TWO_RANKS, PROGRAMS / "with_transformers.py", "unmodified"]
    run_plain(script, tmp_path)
    assert_sharded(tmp_path)
    theirs = take_losses(tmp_path, ranks=2, steps=8)
    run_offline([*ZMQLOADER, "run", *script], tmp_path)
    assert take_losses(tmp_path, ranks=2, steps=8) == theirs
    run_on_a_pool(script, tmp_path, batches=16)
    assert take_losses(tmp_path, ranks=2, steps=8) == theirs


def save_noise(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (96, 96, 3), np.uint8)).save(path)


def test_unchanged_timm_has_its_batches_and_losses_locally_and_on_a_pool(tmp_path):
    for number in range(16):
        save_noise(tmp_path / f"images/{number % 2}/{number}.jpg", number)
    theirs = run_plain([PROGRAMS / "with_timm.py"], tmp_path).stdout
    assert len(set(theirs.splitlines())) == 16
    assert run_offline([*ZMQLOADER, "run", PROGRAMS / "with_timm.py"], tmp_path).stdout == theirs
    assert run_on_a_pool([PROGRAMS / "with_timm.py"], tmp_path, batches=16).stdout == theirs


def test_unchanged_ultralytics_has_its_losses_and_closes_its_mosaic(tmp_path):
    (tmp_path / "labels").mkdir()
    for number in range(16):
        save_noise(tmp_path / f"images/{number}.jpg", number)
        (tmp_path / f"labels/{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [a]")
    (tmp_path / "Ultralytics").mkdir()  # with a font, or it would try to download one
    (tmp_path / "Ultralytics/Arial.ttf").write_bytes(ImageFont.load_default(10).font_bytes)
    # Its first scan of the labels uses a ThreadPool, which needs /dev/shm. Later runs use a cache.
    run_plain([script := PROGRAMS / "with_ultralytics.py"], tmp_path)
    theirs = take_losses(tmp_path, ranks=1, steps=12)
    (tmp_path / "mosaics").unlink()
    run_offline([*ZMQLOADER, "run", script], tmp_path)
    assert take_losses(tmp_path, ranks=1, steps=12) == theirs

    lines = (tmp_path / "mosaics").read_text().splitlines()
    trainer = next(line for line in lines if line.startswith("epoch")).split()[-1]
    closed = lines.index(f"epoch 1 in {trainer}")
    makers = {line for line in lines[:closed] if line.isdecimal()}
    assert len(makers - {trainer}) == 2
    assert lines[closed:] == [f"epoch {epoch} in {trainer}" for epoch in (1, 2) for _ in range(4)]

    run_on_a_pool([script], tmp_path, batches=12)
    assert take_losses(tmp_path, ranks=1, steps=12) == theirs


def write_shards(folder):
    """Write the same uneven shards as tar files and as JSON Lines."""
    for shard, length in enumerate([9, 14, 8, 11, 16, 10, 12, 13]):
        numbers = range(100 * shard, 100 * shard + length)
        (folder / f"{shard}.jsonl").write_text("".join(f'{{"number": {n}}}\n' for n in numbers))
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number in numbers:
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = len(text := b"%d" % number)
                archive.addfile(member, io.BytesIO(text))


def test_webdataset_and_hugging_face_streams_on_a_pool_that_loses_a_worker(tmp_path):
    write_shards(tmp_path)
    script = [*TWO_RANKS, PROGRAMS / "with_streams.py"]
    run_plain(script, tmp_path)
    theirs = take_reports(tmp_path, "streams", 2)
    batches = 0
    for name in "webdataset", "shuffled", "in order":
        for epoch in 0, 1:  # Between them, the ranks get each of the 93 samples once.
            both = [batch for rank in theirs for batch in rank[name][epoch]]
            numbers = [number for batch in both for number in batch["number"]]
            assert len(numbers) == len(set(numbers)) == 93
            batches += len(both)
    # Hugging Face keeps a stream's epoch in a shared tensor, which needs /dev/shm.
    run_on_a_pool([*script, "kill"], tmp_path, batches, shm="rw")
    assert take_reports(tmp_path, "streams", 2) == theirs
