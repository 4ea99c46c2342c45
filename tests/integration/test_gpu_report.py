"""A rehearsal of `make gpu-report` on the CPU, and the parts of it that only a GPU would reach."""

import importlib
import re
import sys
import types

import pytest
import torch
from PIL import Image
from support import ROOT, environment, need, run

PAGE = ROOT / "docs/performance-gpu.md"
SECONDS = 600


def gpu_report(*options, photos="", **variables):
    need("make")
    need("jpegtran")
    settings = [f"PYTHON={sys.executable}", f"PHOTOS={photos}", f"GPU_OPTIONS={' '.join(options)}"]
    before = PAGE.read_bytes()
    command = ["make", "gpu-report", *settings]
    done = run(command, check=False, seconds=SECONDS, cwd=ROOT, env=environment(**variables))
    assert PAGE.read_bytes() == before
    return done


@pytest.fixture
def training(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_training")


@pytest.mark.timeout(SECONDS + 30)
def test_a_rehearsal_runs_every_benchmark(tmp_path):
    done = gpu_report("--quick", "--minutes=9.5", f"--output={tmp_path / 'page.md'}")
    assert "Wrote" in done.stderr, done.stderr  # The CPU may well miss the target for waiting.
    page = (tmp_path / "page.md").read_text(encoding="utf-8")
    assert re.findall(r"^## (.+)", page, re.MULTILINE) == [
        "The GPU tests",
        "Every byte under load",
        "Training ResNet-50",
        "Delivering batches to the GPU",
        "More workers",
    ]
    # Two workers were asked for, and it adds the half by itself.
    waits = re.findall(r"^\| (\d+) \|.*\| \S+% / \S+% / \S+% \|$", page, re.MULTILINE)
    assert waits == ["1", "2"]
    text = " ".join(page.split())
    for words in (
        "This page is a rehearsal",
        "No test may fail. This target was met",
        "No byte may be wrong. This target was met",
        "**made-up pictures**",
    ):
        assert words in text
    assert str(ROOT) not in text and "no time" not in text


def test_a_rehearsal_may_not_replace_the_page(tmp_path):
    Image.new("RGB", (64, 48)).save(tmp_path / "photo.jpg")
    done = gpu_report("--quick", f"--output={PAGE}", photos=tmp_path)
    assert "only the real page" in done.stderr and "made-up" not in done.stderr


def test_a_folder_without_photographs_is_refused(tmp_path):
    assert "not a folder that holds JPEG files" in gpu_report("--quick", photos=tmp_path).stderr


def test_a_missing_gpu_is_reported_before_anything_runs():
    done = gpu_report(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    assert "sees no CUDA device" in done.stderr and "Running" not in done.stderr


@pytest.mark.parametrize(
    ("images_per_second", "most", "size"), [(4000, 256, 256), (4000, 100, 64), (300, 256, 32)]
)
def test_the_batch_shrinks_only_for_a_small_or_slow_gpu(
    training, monkeypatch, images_per_second, most, size
):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(training, "time", clock)

    def step(batch):
        if len(batch) > most:
            raise torch.OutOfMemoryError
        clock.now += len(batch) / images_per_second

    assert len(training.fitting_batch(step, 256, "cpu")) == size


@pytest.mark.parametrize(
    ("shares", "needed"), [((0.6, 0.3, 0.012), 14), ((0.3, 0.0, 0.0), 7), ((0.8, 0.6, 0.3), 14)]
)
def test_the_workers_that_dataloader_needs(training, shares, needed):
    waits = {
        count: {training.PIL: 0.9, training.V2: share}
        for count, share in zip((4, 7, 14), shares, strict=True)
    }
    assert training.needed_by_dataloader(waits) == needed


@pytest.mark.parametrize(("capability", "dtype"), [(7, torch.float16), (9, torch.bfloat16)])
def test_what_is_asked_of_a_real_gpu(training, monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (capability, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H100")
    monkeypatch.setattr(torch.version, "hip", None)
    assert training.autocast_dtype("cuda") is dtype
    assert training.describe_device("cuda").startswith("The GPU is an NVIDIA H100, with CUDA")
