import re
import shutil
import sys
import sysconfig
import venv
from collections import Counter

import numpy as np
import pytest
from support import ROOT, environment, need, run

import zmqloader

PACKAGE = ROOT / "zmqloader"


def test_the_public_names():
    assert zmqloader.__all__ == [
        "LengthBatchSampler", "PoolError", "ShardSampler", "StoreDataset", "StoreError",
        "StoreWriter", "ZmqLoader", "ZmqLoaderError", "install", "pack",
    ]  # fmt: skip
    assert zmqloader.vision.__all__ == [
        "CenterCrop", "Decode", "ImageFolder", "RandomCrop", "RandomResizedCrop", "Raw",
        "normalize",
    ]  # fmt: skip
    assert zmqloader.audio.__all__ == ["Decode", "RandomCrop"]
    assert zmqloader.video.__all__ == ["Decode", "RandomClip"]
    assert all(getattr(zmqloader, name) for name in zmqloader.__all__)


def test_only_the_trainer_imports_torch():
    """`make lint` holds the other rules about imports."""
    paths = [path.relative_to(ROOT).with_suffix("") for path in PACKAGE.rglob("*.py")]
    modules = [
        ".".join(path.parts).removesuffix(".__init__")
        for path in paths
        if path.parts[1] not in ("_trainer", "_startup")
    ]
    code = f"import sys, {', '.join(modules)}; print('torch' in sys.modules)"
    assert run([sys.executable, "-c", code]).stdout == "False\n"


def test_one_module_names_the_private_parts_of_torch():
    private = re.compile(
        r"\b(torch(\.\w+)*|dataloader|DataLoader|loader)\._(?!_)\w+|from torch\S* import .*\b_\w+"
    )
    naming = {path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())}
    assert naming == {"torch_private.py"}


def test_no_folder_of_source_has_over_15_files():
    counts = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert max(counts.values()) <= 15, counts.most_common(1)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_packs_and_loads(tmp_path, origin):
    project, prefix = tmp_path / "project", tmp_path / "venv"
    shutil.copytree(PACKAGE, project / "zmqloader", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, project)
    if origin == "wheel":
        run([sys.executable, "-m", "build", "--no-isolation", project])
        (requirement,) = project.glob("dist/*.whl")
    else:
        need("git")
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]:
            run(git + arguments)
        requirement = f"git+{project.as_uri()}"

    # A new environment that borrows this one's libraries, but not its link to the checkout.
    venv.create(prefix, symlinks=True)
    (site_packages,) = prefix.glob("lib/*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python, outside = prefix / "bin/python", {"cwd": tmp_path, "env": environment(PYTHONPATH="")}
    pip = [
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
    ]
    run([*pip, requirement], **outside)
    shutil.rmtree(project)

    np.savez(tmp_path / "data.npz", x=np.arange(4))
    run([prefix / "bin/zmqloader", "pack", "data.npz", "store"], **outside)
    code = (
        "import zmqloader as z; print(z.__file__); "
        "print([b['x'].tolist() for b in z.ZmqLoader(z.StoreDataset('store'), 2, num_workers=2)])"
    )
    location, batches = run([python, "-c", code], **outside).stdout.splitlines()
    assert location.startswith(str(site_packages))
    assert batches == "[[0, 1], [2, 3]]"
