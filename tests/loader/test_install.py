"""Plain DataLoaders on our backend: `zmqloader run`, install(), and rebuilt ZmqLoaders."""

import copy
import os
import pickle
import sys

import pytest
from samples import Computed
from support import ZMQLOADER, cli, cli_error, environment, in_container, run, write_script
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader
from zmqloader._trainer.iterator import BatchIterator
from zmqloader._trainer.loader import as_zmqloader

UNMODIFIED = """
    import random, sys
    import torch
    from torch.utils.data import DataLoader

    class Noisy:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return index, random.random(), torch.rand(())

    def train(rank, num_workers=2):
        torch.manual_seed(0)
        loader = DataLoader(Noisy(), 2, shuffle=True, num_workers=num_workers)
        sys.stdout.write(f"{[[t.tolist() for t in batch] for batch in loader]}\\n")

    if __name__ == "__main__":
        if sys.argv[1] == "spawn":
            torch.multiprocessing.spawn(train, nprocs=2)
        else:
            train(0, int(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the script, and the line that it prints with torch's own DataLoader."""
    folder = tmp_path_factory.mktemp("project")
    return folder, run([*write_script(folder, UNMODIFIED, "train.py"), 2]).stdout


@pytest.mark.parametrize(
    ("program", "ranks"),
    [
        (["train.py", 2], 1),
        (["-m", "train", 2, "--help"], 1),
        (["train.py", "spawn"], 2),
        (["torchrun", "--master-addr=127.0.0.1", "--nproc-per-node=2", "train.py", 2], 2),
    ],
)
def test_run_changes_the_transport_and_nothing_else(project, program, ranks):
    folder, expected = project
    assert run(in_container([*ZMQLOADER, "run", *program]), cwd=folder).stdout == expected * ranks


def test_run_with_batch_seeding(project):
    folder, torchs = project
    outputs = {cli("run", "--seeding", "batch", "train.py", n, cwd=folder).stdout for n in (0, 2)}
    assert len(outputs - {torchs}) == len(outputs) == 1


def test_install_reaches_this_process_and_its_children(project):
    folder, expected = project
    code = (
        "import subprocess, sys, zmqloader; zmqloader.install(); assert 'torch' not in sys.modules;"
        "import train; train.train(0); sys.stdout.flush();"
        "subprocess.run([sys.executable, 'train.py', '2'], check=True)"
    )
    assert run(in_container([sys.executable, "-c", code]), cwd=folder).stdout == expected * 2


def test_run_keeps_the_exit_code_and_another_sitecustomize(tmp_path):
    write_script(tmp_path, "print('customized')", "sitecustomize.py")
    write_script(tmp_path, "import sys; print(sys.argv[1:]); sys.exit(7)")
    theirs = environment(PYTHONPATH=str(tmp_path))
    done = cli("run", "script.py", "-m", "--seeding", check=False, cwd=tmp_path, env=theirs)
    assert done.returncode == 7
    assert done.stdout.endswith("customized\n['-m', '--seeding']\n")
    assert "neither a script nor a command" in cli_error("run", tmp_path / "missing.py")


FRAMEWORK = """
def rebuilt(loader, kind=DataLoader, names=("num_workers", "timeout", "prefetch_factor")):
    return kind(loader.dataset, 2, **{name: getattr(loader, name) for name in names})

def call_hook(loader, hook):
    return hook()
"""
framework = {"__name__": "framework", "DataLoader": DataLoader}
exec(compile(FRAMEWORK, "/site-packages/framework.py", "exec"), framework)
rebuilt = framework["rebuilt"]
NAN_AT_3 = Computed(4, lambda index: (os.getpid(), float("nan") if index == 3 else 0.0))


class TakesKeywords(ZmqLoader):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)


@pytest.mark.parametrize("kind", [DataLoader, TakesKeywords])
def test_a_loader_that_a_framework_rebuilds_keeps_its_backend_and_options(anywhere, kind):
    batches = iter(rebuilt(ZmqLoader(NAN_AT_3, check_finite=True, timeout=60, **anywhere), kind))
    assert (next(batches)[0][0] == os.getpid()) == (anywhere == {"num_workers": 0})
    with pytest.raises(ValueError, match="not finite"):
        next(batches)


def test_the_tag_survives_pickle_and_other_loaders_are_left_alone():
    loader = rebuilt(ZmqLoader(range(4), num_workers=1))
    loader.timeout = 30
    clone = pickle.loads(pickle.dumps(loader))
    assert (clone.timeout, isinstance(iter(clone), BatchIterator)) == (30, True)
    assert not isinstance(iter(DataLoader(range(4), num_workers=1)), BatchIterator)


@pytest.mark.parametrize("kind", [DataLoader, ZmqLoader])
def test_a_copied_timeout_brings_no_options(kind):
    train = ZmqLoader(range(4), check_finite=True, timeout=60)

    def given():
        return kind(NAN_AT_3, 2, num_workers=1, timeout=train.timeout)

    assigned = kind(NAN_AT_3, 2, num_workers=1)
    assigned.timeout = train.timeout
    for loader in given(), assigned, framework["call_hook"](train, given):
        assert (loader.timeout, len(list(loader))) == (60, 2)


def test_a_copied_timeout_does_not_make_a_pools_workers_persistent(pool):
    train = ZmqLoader(range(4), pools=pool.address, persistent_workers=True)
    loader = ZmqLoader(dataset := [0], None, pools=pool.address, timeout=train.timeout)
    assert list(loader) == [0]
    dataset[0] = 1
    assert list(loader) == [1]


def test_a_loader_that_the_user_rebuilds_keeps_only_the_transport():
    train = ZmqLoader(NAN_AT_3, check_finite=True)
    with pytest.warns(UserWarning, match="takes none of its options"):
        loader = DataLoader(NAN_AT_3, 2, num_workers=1, timeout=train.timeout)
    assert [pids.is_shared() for pids, _ in loader] == [False, False]


def test_a_rebuild_that_drops_a_loaded_state_is_pointed_out():
    loader = ZmqLoader(range(4))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="does not have the state"):
        rebuilt(loader, ZmqLoader)


def test_a_copy_has_options_and_resources_of_its_own():
    original = ZmqLoader(NAN_AT_3)
    copy.copy(original).check_finite = True
    assert len(list(original)) == 4

    original = rebuilt(original)
    list(original)
    list(clone := copy.copy(original))
    assert [as_zmqloader(one).stats().batches for one in (original, clone)] == [2, 2]


def test_a_subclass_that_brings_shared_memory_back_is_pointed_out():
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

    class Stubborn(DataLoader):
        def _get_iterator(self):
            return _MultiProcessingDataLoaderIter(self)

    with pytest.warns(UserWarning, match="Stubborn starts workers of its own"):
        list(rebuilt(ZmqLoader(range(4), num_workers=1), Stubborn))
