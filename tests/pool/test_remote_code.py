"""The user's code, on a pool that has never seen it."""

import importlib
import socket
import sys
import textwrap
import types

import pytest
from samples import Computed
from support import environment, run, wait_until

from zmqloader import ZmqLoader
from zmqloader._ship.modules.user_code import gather_user_code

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
        import sys
        import data, zmqloader
        from zmqloader._ship.modules.user_code import gather_user_code

        def check(thing):
            import from_script
            return thing

        print(*(name for name in gather_user_code().modules if name != "samples"))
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


def test_modules_beside_the_script_travel_with_the_dataset(start_pool, tmp_path):
    pool = start_pool(hide=tmp_path)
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


def train_twice(pool, folder, files, between):
    """What a script that loads `mine.value` prints, before and after `between`."""
    script = f"""
        import mine, zmqloader
        print(*zmqloader.ZmqLoader([0], None, collate_fn=mine.value, pools="{pool.address}"))
    """
    outputs = []
    for number, changes in enumerate([{**files, "train.py": script}, between], 1):
        write_project(folder, changes)
        outputs.append(run([sys.executable, "-B", "train.py"], cwd=folder).stdout.strip())
        wait_until(lambda n=number: pool.log().count("released") == n, "the job is released")
    return outputs


def test_a_new_run_imports_afresh_even_what_registers_itself_once(start_pool, tmp_path):
    source = """
        import json, os
        assert not hasattr(json, "registered")
        json.registered = SETTING = open(os.path.dirname(__file__) + "/setting").read()
        def value(_): return SETTING
    """
    files = {"mine.py": source, "setting": "old"}
    assert train_twice(start_pool(workers=1), tmp_path, files, {"setting": "new"}) == ["old", "new"]


def test_modules_that_act_on_those_in_use_are_imported_too(start_pool, tmp_path):
    pool = start_pool(hide=tmp_path)
    files = {
        "hooks.py": "HOOKS = []\nregister = HOOKS.append",
        "plugin.py": "from hooks import register\n@register\ndef double(x): return 2 * x",
        "found/__init__.py": """
            import importlib, pkgutil
            listed = pkgutil.iter_modules(__path__)
            ALL = [importlib.import_module(f"found.{module.name}") for module in listed]
        """,
        "found/three.py": "N = 3",
        "util/__init__.py": "",
        "util/io.py": "N = 7",
        "model.py": "import hooks, sys\nassert 'zmqloader._workers.worker' not in sys.modules",
        "mine.py": """
            import found, hooks, util
            def value(_): return [hook(m.N * util.io.N) for hook in hooks.HOOKS for m in found.ALL]
        """,
        "train.py": """
            import mine, model, plugin, util.io, sys, zmqloader
            loader = zmqloader.ZmqLoader([0], None, collate_fn=mine.value, pools=sys.argv[1])
            print(*loader)
        """,
    }
    write_project(tmp_path / "ml-packages", files)
    done = run([sys.executable, "train.py", pool.address], cwd=tmp_path / "ml-packages")
    assert done.stdout == "[42]\n"
    assert "module model" not in pool.log()


def test_package_data_on_a_shared_disk_is_found(pool, tmp_path):
    files = {
        "tabnanny/__init__.py": """
            import importlib.resources, pkgutil
            def read(_):
                text = importlib.resources.files(__name__).joinpath("x").read_text()
                return text + pkgutil.get_data(__name__, "x").decode()
        """,  # which hides a module of the standard library
        "tabnanny/x": "x",
    }
    write_project(tmp_path, files)
    loader = f"zmqloader.ZmqLoader([0], None, collate_fn=tabnanny.read, pools='{pool.address}')"
    code = f"import tabnanny, zmqloader; print(*{loader})"
    assert run([sys.executable, "-c", code], cwd=tmp_path).stdout == "xx\n"


def test_an_edit_since_the_import_is_warned_of(import_mine, monkeypatch, tmp_path, caplog):
    mine = import_mine("a", "N = 1")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    importlib.reload(mine)
    (tmp_path / "a/mine.py").write_text("N = 22")
    gather_user_code()
    assert "mine.py has changed since it was imported" in caplog.text


def test_a_missing_library_is_named_with_its_host_and_the_remedy(pool, monkeypatch):
    module = types.ModuleType("only_here")
    module.__file__ = "/nowhere/site-packages/only_here.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    remedy = f"Install 'only_here' for .*python.* on {socket.gethostname()}"
    with pytest.raises(ModuleNotFoundError, match=remedy):
        list(ZmqLoader(Computed(2, lambda _: module.__name__), pools=pool.address))


def test_importing_a_module_again_destroys_none_of_the_runs_files(pool, tmp_path):
    files = {
        "logs.py": """
            import logging, shutil, tempfile
            logging.getLogger("run").addHandler(logging.FileHandler("run.log", mode="w"))
            shutil.rmtree(tempfile.mkdtemp())
            def same(x): return x
        """,
        "fresh.py": """
            import os
            from shutil import rmtree
            rmtree("out", ignore_errors=True)
            os.mkdir("out")
            def same(x): return x
        """,
        "train.py": f"""
            import logging, logs, fresh, pytest, zmqloader
            from torch.utils.data import DataLoader
            logging.getLogger("run").error("kept")
            open("out/checkpoint", "w").close()
            zmqloader.install(pools="{pool.address}")
            print(*DataLoader([7], None, collate_fn=logs.same, num_workers=1))
            with pytest.raises(zmqloader.PoolError, match="module fresh deletes the folder .*out"):
                list(DataLoader([7], None, collate_fn=fresh.same, num_workers=1))
        """,
    }
    write_project(tmp_path, files)
    assert run([sys.executable, "train.py"], cwd=tmp_path).stdout == "7\n"
    assert (tmp_path / "run.log").read_text() == "kept\n"
    assert (tmp_path / "out/checkpoint").exists()


def test_a_submodule_that_its_library_does_not_import_is_found(pool, import_mine):
    source = "from xml import dom\ndef read(_): return dom.Node.TEXT_NODE"
    loader = ZmqLoader([0], None, collate_fn=import_mine("a", source).read, pools=pool.address)
    assert list(loader) == [3]
