"""The user's code, on a pool that has never seen it."""

import socket
import sys
import textwrap
import types

import pytest
from samples import Computed
from support import environment, run

from zmqloader import ZmqLoader
from zmqloader._pool.user_code import gather_user_code

PROJECT = {
    "data/__init__.py": "from .things import Things",
    "data/things.py": """
        import threading
        from typing import NamedTuple
        from loose.factor import FACTOR

        LOCK = threading.Lock()

        class Thing(NamedTuple):
            value: int

        class Things:
            def __len__(self):
                return 3

            def __getitem__(self, index):
                from . import late
                from lazy.deep import inner

                with LOCK:
                    return Thing(FACTOR * index + late.ONE + inner.TEN)
    """,
    "data/late.py": "ONE = 1",
    "loose/factor.py": "FACTOR = 100",
    "lazy/deep/__init__.py": "",
    "lazy/deep/inner.py": "import last\nTEN = last.TEN",
    "last.py": "# coding: latin-1\nTEN = 10",
    "secret.py": "PASSWORD = 'never imported'",
    "train.py": """
        import shutil, sys
        import data, zmqloader
        from zmqloader._pool.user_code import gather_user_code

        def check(thing):
            import from_script
            return thing

        print(*(name for name in gather_user_code().modules if name != "samples"))
        for name in "data", "loose", "lazy":  # or the pool would find them by their paths
            shutil.move(name, f"{name}.gone")
        loader = zmqloader.ZmqLoader(data.Things(), None, collate_fn=check, pools=sys.argv[1])
        print(*(type(thing) is data.things.Thing and thing.value for thing in loader))
    """,
    "from_script.py": "",
}


def write_project(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


@pytest.fixture
def import_mine(tmp_path, monkeypatch):
    """Imports a module `mine` with that source, as if in another program."""

    def load(name, source):
        write_project(tmp_path / name, {"mine.py": source})
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.syspath_prepend(tmp_path / name)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        sys.modules.pop("mine", None)
        return __import__("mine")

    yield load
    sys.modules.pop("mine", None)


def test_modules_beside_the_script_travel_with_the_dataset(pool, tmp_path):
    write_project(tmp_path, PROJECT)
    shipped, values = run(
        [sys.executable, "train.py", pool.address], cwd=tmp_path
    ).stdout.splitlines()
    assert values == "11 111 211"
    assert shipped.split() == [
        "data", "data.late", "data.things", "from_script", "last", "lazy", "lazy.deep",
        "lazy.deep.inner", "loose", "loose.factor",
    ]  # fmt: skip


def test_libraries_do_not_travel():
    assert not {name.partition(".")[0] for name in gather_user_code().modules} & {
        "numpy", "torch", "pytest", "zmqloader", "json", "cv2",
    }  # fmt: skip


def test_jobs_with_different_modules_of_one_name_share_a_worker(start_pool, import_mine):
    pool, jobs = start_pool(workers=1), []
    source = "FACTOR = {}\ndef scale(x):\n    import mine\n    return mine.FACTOR * x"
    for name, factor in ("a", 2), ("b", 30), ("b", 400):  # the last is an edit
        scale = import_mine(name, source.format(factor)).scale
        jobs.append(iter(ZmqLoader(range(20), None, collate_fn=scale, pools=pool.address)))
    assert list(zip(*jobs, strict=True)) == [(2 * i, 30 * i, 400 * i) for i in range(20)]


def test_a_module_runs_once_though_the_dataset_changes(start_pool, import_mine, tmp_path):
    mine = import_mine("a", f"open('{tmp_path}/runs', 'a').write('.')\ndef same(x): return x")
    dataset = []
    loader = ZmqLoader(dataset, None, collate_fn=mine.same, pools=start_pool(workers=1).address)
    for epoch in range(3):
        dataset.append(epoch)
        assert list(loader) == dataset
    assert (tmp_path / "runs").read_text() == ".."  # here and there


def test_a_traceback_shows_the_shipped_source(pool, import_mine, tmp_path):
    mine = import_mine("a", "def fail(x):\n    return 1 / x  # as it was")
    gather_user_code()
    (tmp_path / "a/mine.py").write_text("# edited\n# since\n")
    with pytest.raises(ZeroDivisionError, match=r"(?s)mine.py\", line 2.*# as it was"):
        list(ZmqLoader([0], None, collate_fn=mine.fail, pools=pool.address))


def test_files_beside_the_pools_own_copy_are_found(start_pool, import_mine, tmp_path):
    source = "import pathlib\ndef read(_): return pathlib.Path(__file__).with_name('x').read_text()"
    write_project(tmp_path / "node", {"mine.py": source, "x": "the node's"})
    pool = start_pool(workers=1, env=environment(PYTHONPATH=str(tmp_path / "node")))
    loader = ZmqLoader([0], None, collate_fn=import_mine("a", source).read, pools=pool.address)
    assert list(loader) == ["the node's"]


def test_a_missing_library_is_named_with_its_host_and_the_remedy(pool, monkeypatch):
    module = types.ModuleType("only_here")
    module.__file__ = "/nowhere/site-packages/only_here.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    remedy = f"Install 'only_here' for .*python.* on {socket.gethostname()}"
    with pytest.raises(ModuleNotFoundError, match=remedy):
        list(ZmqLoader(Computed(2, lambda _: module.__name__), pools=pool.address))
