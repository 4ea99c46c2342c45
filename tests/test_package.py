import ast
import shutil
import sys
import sysconfig
import venv

import numpy as np
import pytest
from support import ROOT, environment, need, run

import zmqloader

PACKAGE = ROOT / "zmqloader"
LAYERS = {
    "_cli": 3,
    "ray": 3,
    "_trainer": 2,
    "_pack": 2,
    "_dataset": 2,
    "_ray_actors": 2,
    "_pool": 1,
    "_link": 1,
    "vision": 1,
    "_wire": 0,
    "_store": 0,
    "_install": 0,
    "_cpus": -1,
    "_errors": -1,
    "_imports": -1,
}


def test_the_public_names():
    assert zmqloader.__all__ == [
        "PoolError", "ShardSampler", "StoreDataset", "StoreError", "StoreWriter", "ZmqLoader",
        "ZmqLoaderError", "install", "pack",
    ]  # fmt: skip
    assert zmqloader.vision.__all__ == [
        "CenterCrop", "Decode", "RandomCrop", "RandomResizedCrop", "Raw", "normalize",
    ]  # fmt: skip
    assert all(getattr(zmqloader, name) for name in zmqloader.__all__)


def test_imports_run_one_way():
    for path in *PACKAGE.glob("*/*.py"), *PACKAGE.glob("_dataset.py"), *PACKAGE.glob("*ray*.py"):
        importer = path.stem if path.parent == PACKAGE else path.parent.name
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("zmqloader."):
                imported = node.module.split(".")[1]
                assert imported == importer or LAYERS[imported] < LAYERS[importer], path


def test_only_the_trainer_imports_torch():
    modules = [
        f"zmqloader.{path.parent.name}.{path.stem}".removesuffix(".__init__")
        for path in PACKAGE.glob("*/*.py")
        if path.parent.name not in ("_trainer", "_startup")
    ]
    code = f"import sys, zmqloader._dataset, {', '.join(modules)}; print('torch' in sys.modules)"
    assert run([sys.executable, "-c", code]).stdout == "False\n"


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
