"""A project of awkward datasets gets the same batches from DataLoader, local workers and a pool."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from support import PROGRAMS, ZMQLOADER, environment


class Project:
    """A copy of programs/awkward, whose script runs one case for each line that it is sent."""

    def __init__(self, folder, launcher, epochs=(0, 1, 2)):
        shutil.copytree(PROGRAMS / "awkward", folder)
        self.log = folder.with_suffix(".log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*launcher, "train.py", *map(str, epochs)],
                cwd=folder,
                env=environment(PYTHONPATH="", PYTHONWARNINGS="ignore:This DataLoader will create"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()

    def start(self, case):
        print(case, file=self.process.stdin, flush=True)

    def answer(self):
        """The test's timeout is the deadline of this wait."""
        for line in self.process.stdout:
            if line.startswith("answer "):
                return json.loads(line.removeprefix("answer "))
        pytest.fail(f"the script ended early:\n{self.log.read_text()}")


def find_faults(made_by_the_pool, plain, unchanged, **ours):
    """Each run is a list of three epochs, each a list of digests, or else it is a traceback."""
    runs = {"plain": plain, "unchanged": unchanged, **ours}
    if errors := [f"{way}: {run}" for way, run in runs.items() if isinstance(run, str)]:
        return errors
    faults = [f"{way} gave {run}, not {plain}" for way, run in ours.items() if run != plain]
    if [a == b for a, b in zip(plain, unchanged, strict=True)] != [True, False, False]:
        faults.append("its changes between epochs do not show in its batches")
    if made_by_the_pool < (batches := sum(map(len, plain))):
        faults.append(f"the pool made only {made_by_the_pool} of {batches} batches")
    return faults


@pytest.mark.timeout(600)
def test_awkward_datasets_give_the_batches_of_dataloader(tmp_path, start_pool, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    pool = start_pool(workers=2, env=environment(PYTHONPATH=""))  # loaders ask for up to 5
    ways = {
        "plain": ([sys.executable],),
        "unchanged": ([sys.executable], (0, 0, 0)),
        "local": ([*ZMQLOADER, "run"],),
        "pool": ([*ZMQLOADER, "run", "--pools", pool.address],),
    }

    def made():
        status = pool.status()
        return status["batches"] + status["failed_batches"]

    faults = []
    with ExitStack() as stack:
        projects = {way: stack.enter_context(Project(tmp_path / way, *ways[way])) for way in ways}
        cases, *_ = [project.answer() for project in projects.values()]
        assert len(cases) >= 60
        for case in cases:
            before = made()
            for project in projects.values():
                project.start(case)
            runs = {way: project.answer() for way, project in projects.items()}
            faults += [f"{case}: {fault}" for fault in find_faults(made() - before, **runs)]
    assert not faults, "\n".join(faults)
    for way in "local", "pool":  # Nothing here deserves a warning.
        assert projects[way].log.read_text() == ""
