"""Says what gpu_report.py lacks on this machine, and how to get it."""

import importlib.metadata
import importlib.util
import shlex
import shutil
import subprocess
import sys

from pages import ROOT

PIP = f"{shlex.quote(sys.executable)} -m pip install"
REMEDIES = {
    "torch": "Name the Python that has it, as in `make gpu-report PYTHON=path/to/python`.",
    "torchvision": "Install the release that goes with your torch, from where torch came.",
    "pytest": f"Run `{PIP} pytest`.",
}
SHARED_BYTES_PER_WORKER = 3 * 160 << 20  # for DataLoader's batches of 256 float32 images
IMPORT_SECONDS = 120


def missing_software() -> list[str]:
    absent = [name for name in REMEDIES if importlib.util.find_spec(name) is None]
    problems = [f"{sys.executable} has no {name}. {REMEDIES[name]}" for name in absent]
    if "pytest" not in absent and "torch" not in absent and (unmet := unmet_dependencies()):
        problems.append(f"zmqloader needs more packages. Run `{PIP} {shlex.join(unmet)}`.")
    if not shutil.which("jpegtran"):
        problems.append(
            "Tiling the photographs needs the program jpegtran. Run `apt install "
            "libjpeg-turbo-progs` or `conda install -c conda-forge libjpeg-turbo`."
        )
    return problems


def unmet_dependencies() -> list[str]:
    """It reads them with packages that pytest brings along."""
    from packaging.requirements import Requirement

    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    project = toml.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    unmet = []
    for needed in map(Requirement, project["dependencies"]):
        if needed.marker and not needed.marker.evaluate():
            continue
        try:
            version = importlib.metadata.version(needed.name)
        except importlib.metadata.PackageNotFoundError:
            version = None
        if not (version and needed.specifier.contains(version, prereleases=True)):
            unmet.append(f"{needed.name}{needed.specifier}")
    return unmet


def missing_hardware() -> list[str]:
    from photos import worker_counts

    problems = [problem] if (problem := _problem_with_torch()) else []
    needed = max(worker_counts()) * SHARED_BYTES_PER_WORKER
    if (free := shutil.disk_usage("/dev/shm").free) < needed:
        problems.append(
            f"DataLoader, which this compares with, needs {needed / 2**30:.1f} GiB of /dev/shm, "
            f"and {free / 2**30:.1f} GiB is free. "
            f"With Docker, pass --shm-size={(needed >> 30) + 1}g."
        )
    return problems


def _problem_with_torch() -> str | None:
    """Torch is imported in another process, so that this one stays small."""
    command = [sys.executable, "-c", "import torch, torchvision; print(torch.cuda.is_available())"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"torch did not find a GPU within {IMPORT_SECONDS} s. Check that nvidia-smi answers."
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        return f"torch and torchvision do not import together: {last_line}"
    if not done.stdout.endswith("True\n"):
        return (
            f"torch {importlib.metadata.version('torch')} sees no CUDA device. To rehearse without "
            "one, run `make gpu-report GPU_OPTIONS=--quick`."
        )
    return None
