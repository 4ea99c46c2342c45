"""The Dockerfile and the Compose and Kubernetes files of examples/clusters, without an engine."""

import json
import re
import shutil
import sys
import zipfile

import kubernetes_validate
import pytest
import yaml
from containers import (
    CLUSTERS,
    SHM_BYTES,
    build_context,
    copy_image,
    from_compose,
    from_kubernetes,
    plan,
)
from packing import jpeg, write_files
from support import PROGRAMS, ROOT, cli, in_container, need, run

from zmqloader._wire.keys import create_key_file

SECONDS = 250
# What a user may have in the clone. The first two are where the examples say to put them.
PRIVATE = [
    "examples/clusters/cluster.key",
    "examples/clusters/train.lmdb/data.mdb",
    "examples/clusters/key",
    "examples/secret",
    "examples/photos/cat/1.jpg",
    "zmqloader/team.key",
    "zmqloader/train.lmdb/data.mdb",
    "zmqloader/_base/__pycache__/clock.cpython-311.pyc",
    "key",
    "train.lmdb/parts/1.mdb",
    ".env",
    ".git/config",
    ".venv/bin/python",
]


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A copy of the project, with a user's own files in it."""
    folder = tmp_path_factory.mktemp("clone")
    for name in "zmqloader", "examples":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.iterdir():
        if path.is_file():
            shutil.copy(path, folder)
    write_files(folder, dict.fromkeys(PRIVATE, "private"))
    return folder


@pytest.fixture(scope="module")
def image(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("build") / "image"
    copy_image(clone, build_context(clone), folder)
    return folder


def test_the_build_context_holds_no_key_and_no_data(clone):
    others = {name for name in build_context(clone) if not name.endswith(".py")}
    assert others == {
        ".dockerignore",
        "README.md",
        "pyproject.toml",
        "zmqloader/py.typed",
        "examples/clusters/Dockerfile",
    }


def test_the_dockerfile_copies_no_key_from_the_examples_even_without_that_list(clone, tmp_path):
    copy_image(clone, files_in(clone), tmp_path / "image")
    copied = files_in(tmp_path / "image/examples")
    assert "train_ddp.py" in copied
    assert [name for name in copied if not name.endswith(".py")] == []


def test_the_whole_package_can_be_built_from_the_image(clone, image, tmp_path):
    run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=image)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        built = {name for name in wheel.namelist() if name.startswith("zmqloader/")}
    assert built == {f"zmqloader/{name}" for name in files_in(clone / "zmqloader")} - set(PRIVATE)


def test_compose_builds_that_dockerfile_from_the_projects_root():
    for service in yaml.safe_load((CLUSTERS / "compose.yaml").read_text())["services"].values():
        assert (CLUSTERS / service["build"]["context"]).resolve() == ROOT.resolve()
        assert (ROOT / service["build"]["dockerfile"]).samefile(CLUSTERS / "Dockerfile")


def test_the_compose_file_follows_its_schema(tmp_path):
    text = (CLUSTERS / "compose.yaml").read_text()
    files = {
        "real.yaml": text,
        "wrong-name.yaml": text.replace("read_only:", "readonly:"),
        "wrong-type.yaml": text.replace("depends_on: [pool]", "depends_on: pool"),
    }
    write_files(tmp_path, files)
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec"]
    done = run([*command, "--output-format=json", *files], cwd=tmp_path, check=False)
    report = json.loads(done.stdout)
    assert {error["filename"] for error in report["errors"]} == set(files) - {"real.yaml"}
    assert report["parse_errors"] == []


def validate_kubernetes(text, version):
    documents = list(yaml.safe_load_all(text))
    return [kubernetes_validate.validate(each, version, strict=True) for each in documents]


@pytest.mark.parametrize("version", ["1.28", kubernetes_validate.utils.latest_version()[:-2]])
def test_the_kubernetes_file_follows_its_schema(version):
    text = (CLUSTERS / "kubernetes.yaml").read_text()
    assert validate_kubernetes(text, version) == [version] * 3
    for right, wrong in ("RootFilesystem", "RootFileSystem"), ("replicas: 4", "replicas: four"):
        with pytest.raises(kubernetes_validate.ValidationError, match=wrong.split()[-1]):
            validate_kubernetes(text.replace(right, wrong), version)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A folder with the store and the key that the files ask for."""
    folder = tmp_path_factory.mktemp("data")
    write_files(folder, {f"photos/{'ab'[n % 2]}/{n}.jpg": jpeg(160, 120, n) for n in range(8)})
    cli("pack", "photos", "train.lmdb", cwd=folder)
    create_key_file(folder / "cluster.key")
    write_files(folder, {"secret/key": (folder / "cluster.key").read_text()})
    return folder


def train(services, image, folder):
    need("bwrap")
    (folder / "plan.json").write_text(json.dumps(plan(services, image, folder)))
    command = in_container([sys.executable, PROGRAMS / "run_containers.py", folder], alone=True)
    done = run(command, seconds=SECONDS, check=False)
    logs = {path.stem: path.read_text() for path in folder.glob("*.log")}
    everything = "\n".join([done.stderr, *logs.values()])
    assert done.returncode == 0, everything
    seen = json.loads(done.stdout)
    assert seen.pop("trainer-0") == {"exit_code": 0}, everything
    assert re.findall(r"epoch (\d)  loss", logs["trainer-0"]) == list("012345")
    assert len(seen) == services["pool"].replicas
    for host, pool in seen.items():
        assert pool == {"shm_bytes": SHM_BYTES, "is_read_only": True, "zombies": 0, "exit_code": 0}
        assert "on trainer-0 joined" in logs[host]
    assert services["trainer"].is_read_only
    assert not re.search("Traceback|refused|Read-only", everything)


@pytest.mark.timeout(SECONDS + 30)
def test_the_commands_of_the_compose_file_train(image, data, tmp_path):
    train(from_compose(data), image, tmp_path)


@pytest.mark.timeout(SECONDS + 30)
def test_the_commands_of_the_kubernetes_file_train(image, data, tmp_path):
    services = from_kubernetes({"zmqloader": data / "secret"}, {"data": data})
    services["pool"].replicas = 1  # Each imports torch, and the other test has several.
    train(services, image, tmp_path)
