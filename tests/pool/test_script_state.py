"""What the script has set up reaches a pool's workers and spawned ones, as it does forked ones."""

import importlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Pool, environment, run
from test_remote_code import write_project

from zmqloader import ZmqLoader
from zmqloader._ship import process_settings

PROJECT = {
    "config.py": """
        import socket, threading, types
        import numpy as np

        class Node:
            def __init__(self):
                self.values = {"depth": 1}

            def __getattr__(self, name):
                return self.values[name]

        SIZE = BY_NAME = HELD = LATE = LAZY = GONE = EARLY = 1
        cfg, node = types.SimpleNamespace(crop=1), Node()
        SHARED, REGISTRY = [], []
        MISSING, LOCK = object(), threading.Lock()
        RNG = np.random.default_rng(0)
        SOCKET = socket.socket()
        model, step, __mean__ = None, 0, 1
    """,
    "plugin.py": "import config\nconfig.REGISTRY.append(lambda: 'plugin')",
    "hotfix.py": """
        import library
        from config import np

        library.on_import, np.int = (lambda: 21), int

        def apply():
            library.on_call, library.OTHER = (lambda: 22), 23
            setattr(library, "by_name", lambda: 24)
    """,
    "old.py": "import numpy as np\nKIND = np.int.__name__\ndef read(): return KIND, np.int(1.5)",
    "kinds.py": """
        import enum, functools, sys
        import config, library, old

        class Mode(enum.Enum):
            A = {"size": 1}

        class Transform: ...

        @functools.lru_cache
        def get_cfg(name="default"): return {"size": name}

        def imported():
            import __main__
            return getattr(__main__, "FIRST", 1)

        def looked_up(): return getattr(sys.modules["__main__"], "SECOND", 1)

        def read(_):
            return [
                [library.call(), old.read()],
                [get_cfg()["size"], get_cfg("other")["size"], config.__mean__, ADDED],
                [Mode.A.value["size"], Mode.A.extra, imported(), looked_up()],
                [kind.size for kind in Transform.__subclasses__()],
            ]
    """,
    "late.py": "LATE = 1",
    "lazy.py": "import config\ndef read(): return config.LAZY",
    "computed.py": "A = 1\ndef read(name): return globals()[name]",
    "searched.py": "B = 1",
    "held.py": "HELD, model = 1, None",
    "data.py": """
        import abc, dataclasses, enum, functools, logging, textwrap, typing
        from os import environ
        import computed, config, library, searched
        from config import MISSING, SHARED, cfg

        log = logging.getLogger("data")

        class Colour(enum.Enum):
            RED = 1

        class Pair(typing.NamedTuple):
            left: int = 1

        @dataclasses.dataclass(frozen=True)
        class Options:
            scale: int = 1
            tags: list = dataclasses.field(default_factory=list)

        def twice(function):
            @functools.wraps(function)
            def wrapper():
                return 2 * function()
            return wrapper

        @functools.singledispatch
        def dispatched(value): ...

        @dispatched.register
        def _(value: int): return config.BY_NAME

        def replaced(): return 1
        def wrapped(): return 1
        def with_default(value=1, *, other=MISSING): return value, other is MISSING
        def quiet(): ...
        def with_attribute(): return with_attribute.factor

        @twice
        def decorated(): return config.SIZE

        @functools.cache
        def settings(): return {"mode": 1}

        @functools.lru_cache
        def scaled(value): return value * config.SIZE

        class Base(abc.ABC):
            inherited = 1

            @abc.abstractmethod
            def method(self): ...

        class Crops(Base):
            size = removed = 1

            def __init__(self, module):
                self.module, self.shared, self.marker = module, SHARED, MISSING
                self.rng, self.tags = config.RNG, {"a", "b", "c", "d", "e"}
                self.early = config.EARLY

            def __setstate__(self, state):
                vars(self).update(state, early=config.EARLY)

            def method(self): return 1

            @property
            def area(self): return self.size ** 2

            def __len__(self): return 1

            def __getitem__(self, _):
                import lazy
                from late import LATE

                with config.LOCK:
                    log.debug("%s", config.SOCKET, quiet())
                return {
                    "module": config.SIZE,
                    "class": [self.size, self.inherited, self.area, getattr(self, "added", 0)],
                    "deleted": [hasattr(self, "removed"), hasattr(config, "GONE")],
                    "object": [cfg.crop, config.node.depth],
                    "registry": [entry() for entry in config.REGISTRY],
                    "functions": [replaced(), wrapped(), decorated(), self.method()],
                    "function state": [with_default(), with_attribute()],
                    "dispatched": dispatched(1),
                    "cached": [settings()["mode"], scaled(1)],
                    "indirect": [computed.read("A"), getattr(searched, "b".upper())],
                    "held": self.module.HELD,
                    "imported here": [LATE, lazy.read()],
                    "aliases": [self.shared is SHARED is config.SHARED, cfg is config.cfg],
                    "sentinel": self.marker is MISSING,
                    "library's object": environ is __import__("os").environ,
                    "patched library": [textwrap.dedent("x"), library.LIMIT],
                    "made classes": [Colour(1) is Colour.RED, Pair().left, Options().tags],
                    "while unpickling": self.early,
                    "generators": [config.RNG.random(), self.rng.random()],
                }
    """,
    "train.py": """
        import builtins, json, socket, sys, textwrap, warnings
        import hotfix, kinds, torch
        import computed, config, data, held, late, library, plugin, searched
        from zmqloader import ZmqLoader

        config.SIZE, config.LAZY, config.EARLY, late.LATE = 2, 3, 4, 5
        computed.A, searched.B, held.HELD = 6, 7, 8
        del config.GONE, data.Crops.removed
        config.cfg.crop = config.node.values["depth"] = 9
        config.REGISTRY.append(lambda: "script")
        data.Crops.size, data.Base.inherited, data.Crops.added = 10, 11, 12
        data.replaced, data.wrapped = (lambda: 13), data.twice(data.wrapped)
        data.Crops.method = lambda self: 14
        data.with_default.__defaults__, data.with_attribute.factor = (15,), 16
        data.settings()["mode"] = 17
        dedent = textwrap.dedent
        library.LIMIT = 18
        textwrap.dedent = lambda text: dedent(text) + " patched"
        config.model, config.BY_NAME = socket.socket(), 19
        data.quiet = torch.no_grad()(data.quiet)
        hotfix.apply()
        kinds.get_cfg()["size"], config.__mean__, builtins.ADDED = 25, 26, 27
        kinds.Mode.A.value["size"], kinds.Mode.A.extra, FIRST, SECOND = range(28, 32)

        class Resize(kinds.Transform):
            size = 33

        def collate(samples):
            return [sample | {"kinds": kinds.read(0)} for sample in samples]

        results = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for name, where in json.loads(sys.argv[1]).items():
                loader = ZmqLoader(data.Crops(held), collate_fn=collate, **where)
                results[name] = []
                torch.manual_seed(0)
                for config.SIZE in 2, 20:
                    results[name] += next(iter(loader))
        print(json.dumps([results, [str(warning.message) for warning in caught]]))
    """,
}


def placements(pool):
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"}
    return json.dumps(
        {"fork": {"num_workers": 1}, "spawn": workers, "pool": {"pools": pool.address}}
    )


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """The environment variable through which trainers and the pool find two small libraries."""
    folder = tmp_path_factory.mktemp("libraries") / "site-packages"
    library = """
        LIMIT = OTHER = 1
        on_import = on_call = by_name = int
        def call(): return on_import(), on_call(), OTHER, by_name()
    """
    write_project(folder, {"library.py": library, "pillow_plugin.py": ""})
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def pool(tmp_path_factory, libraries):
    folder = tmp_path_factory.mktemp("node")
    variables = {"DELETED": "here", "BOTH": "pool", "RANK": "7", "DATA": "/on/the/pool"}
    running = Pool(folder / "log", env=environment(**libraries, **variables))
    yield running
    running.stop()


def test_the_state_of_the_users_modules_travels(pool, libraries, tmp_path):
    write_project(tmp_path, PROJECT)
    command = [sys.executable, "train.py", placements(pool)]
    done = run(command, cwd=tmp_path, env=environment(**libraries))
    results, warned = json.loads(done.stdout)
    first, second = results["fork"]
    assert (first["module"], second["module"], first["functions"]) == (2, 20, [13, 2, 4, 14])
    assert first["kinds"] == [
        [[21, 22, 23, 24], ["int", 1]],
        [25, "other", 26, 27],
        [28, 29, 30, 31],
        [33],
    ]
    assert first["generators"] != second["generators"]
    assert results["spawn"] == results["pool"] == results["fork"]
    unsent, *others = [text for text in warned if "zmqloader: " in text]
    assert "config.SOCKET cannot be sent" in unsent
    assert others
    assert all("data.quiet was wrapped" in text for text in others), others


SCRIPT_CLASSES = """
    import abc, dataclasses, enum, functools, hashlib, io, os, pickle, socket, sys, typing
    import numpy as np
    import config, data, held
    from zmqloader._ship.job_pickler import dump_job
    from zmqloader._ship.modules.user_code import gather_user_code

    T = typing.TypeVar("T")
    NAMES, WRITER = {"a", "b", "c", "d"}, socket.socket()

    class Mode(enum.Enum):
        TRAIN = 1

    @dataclasses.dataclass
    class Sample(typing.Generic[T], abc.ABC):
        mode: Mode
        tags: list = dataclasses.field(default_factory=list)

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    class Numbers:
        def __init__(self):
            self.example, self.crops = Sample(Mode.TRAIN), data.Crops(held)

        def __len__(self):
            return 1

        def __getitem__(self, _):
            return Sample(Mode.TRAIN, [fibonacci(10), "a" in NAMES, "x" in {"x", "y", "z"}])

        def log(self):
            WRITER.send(b"")

    dataset = Numbers()
"""


def test_equal_jobs_give_equal_bytes_in_every_rank_and_epoch(libraries, tmp_path):
    script = """
    for config.step in range(2):
        config.model = held.model = np.random.default_rng().random(9)
        dump_job(dataset, output := io.BytesIO(), lambda _: True)
        print(hashlib.sha256(output.getvalue() + pickle.dumps(gather_user_code())).hexdigest())
    """
    files = {**PROJECT, "train.py": SCRIPT_CLASSES + script}
    # Code that computes names may read anything in a module that is passed around, as `held` is.
    files["data.py"] = files["data.py"].replace('"b".upper()', '"B"')
    write_project(tmp_path, files)
    digests = [
        run(
            [sys.executable, "train.py"],
            cwd=tmp_path,
            env=environment(**libraries, PYTHONHASHSEED=r, RANK=r),
        )
        for r in "12"
    ]
    digests = [digest for done in digests for digest in done.stdout.split()]
    assert digests == digests[:1] * 4


RANKS = """
    import csv, decimal, json, logging, time, warnings
    import pillow_plugin, torch
    from PIL import Image, ImageFile
    from zmqloader import ZmqLoader

    def describe(sample):
        import startup
        from PIL import Image, ImageFile

        distributed = torch.distributed
        try:
            warnings.warn("", torch.jit.TracerWarning)
            is_error = False
        except Warning:
            is_error = True
        return sample, [
            [distributed.get_rank(), distributed.get_world_size(), distributed.get_backend()],
            [str(torch.zeros(1).dtype), torch.is_grad_enabled(), np.geterr()["divide"]],
            [ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, csv.field_size_limit()],
            [logging.getLogger("data").level, logging.root.level, is_error],
            [os.environ.get(name) for name in ("RANK", "NAMED", "DELETED")],
            [os.environ.get("set".upper()), startup.SEEN, sys.argv[2]],
            [torch.is_inference_mode_enabled(), str((torch.ones(1, 1).float() @ WEIGHT).dtype)],
            [str(decimal.Decimal(1) / 3), str(np.array([1 / 3, 1])), time.localtime(0).tm_hour],
            [os.umask(0o027), torch.utils.data.default_collate([sample]), str(np.array([1]))],
            "pillow_plugin" in sys.modules,
            [os.environ.get("BOTH"), os.environ.get("secret".upper())],
        ]

    torch.distributed.init_process_group(
        "gloo", f"file://{os.getcwd()}/group", rank=int(os.environ["RANK"]), world_size=2
    )
    torch.set_default_dtype(torch.float64)
    np.seterr(divide="raise")
    ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = True, None
    csv.field_size_limit(1234)
    logging.getLogger("data").setLevel(15)
    logging.root.setLevel(25)
    warnings.simplefilter("error", torch.jit.TracerWarning)
    os.environ["SET"], os.environ["TZ"] = "set", "JST-9"
    time.tzset()
    os.umask(0o027)
    decimal.getcontext().prec = 3
    np.set_printoptions(precision=2, formatter={"int": lambda _: "int"})
    torch.utils.data._utils.collate.default_collate_fn_map[Sample] = lambda *_, **__: "rule"
    WEIGHT = torch.ones(1, 1).float()
    del os.environ["DELETED"]
    results = {}
    torch.autocast("cpu").__enter__()
    with warnings.catch_warnings(record=True) as caught, torch.inference_mode():
        for name, where in json.loads(sys.argv[1]).items():
            [(sample, results[name])] = ZmqLoader(dataset, None, collate_fn=describe, **where)
            assert sample == Sample(Mode.TRAIN, [55, True, True])
    assert any("__main__.WRITER cannot be sent" in str(warning.message) for warning in caught)
    print(json.dumps(results))
    torch.distributed.destroy_process_group()
"""


def test_each_rank_has_its_own_settings_and_classes(pool, libraries, tmp_path):

    files = {
        **PROJECT,
        "train.py": SCRIPT_CLASSES + RANKS,
        "startup.py": "import os, sys\nSEEN = os.environ['NAMED'] + sys.argv[2]",
    }
    write_project(tmp_path, files)
    common = {**libraries, "DELETED": "here"}
    common |= {"NAMED": "named", "BOTH": "trainer", "SECRET": "x", "GLOO_SOCKET_IFNAME": "lo"}

    def train(rank):
        command = [sys.executable, "train.py", placements(pool), "argument"]
        done = run(command, cwd=tmp_path, env=environment(**common, RANK=rank))
        return json.loads(done.stdout.splitlines()[-1])  # In torch 2.8, Gloo prints a line too.

    with ThreadPoolExecutor(2) as threads:
        ranks = list(threads.map(train, "01"))
    for rank, results in enumerate(ranks):
        assert results["fork"][:2] == [[rank, 2, "gloo"], ["torch.float64", False, "raise"]]
        assert results["fork"][6:9] == [
            [True, "torch.bfloat16"],
            ["0.333", "[0.33 1.  ]", 9],
            [0o027, "rule", "[int]"],
        ]
        assert results["spawn"] == results["fork"]
        assert results["pool"] == [*results["fork"][:-1], ["pool", None]]


def test_what_a_module_finds_on_the_pools_own_host_is_kept(pool, monkeypatch, tmp_path):
    source = """
        import os
        try:
            import only_here
        except ImportError:
            only_here = None
        IMAGES = MASKS = os.environ["DATA"] + "/images"

        def read(_):
            return IMAGES, MASKS, only_here and only_here.__name__
    """
    write_project(tmp_path, {"mine/hosted.py": source, "site-packages/only_here.py": ""})
    for folder in "mine", "site-packages":
        monkeypatch.syspath_prepend(tmp_path / folder)
    # A variable that a process has set would replace the pool's, so this one counts as inherited.
    monkeypatch.setenv("DATA", "/on/the/trainer")
    monkeypatch.setitem(process_settings._FIRST_ENVIRONMENT, "DATA", "/on/the/trainer")
    hosted = importlib.import_module("hosted")
    try:
        hosted.MASKS = "/chosen/masks"
        loader = ZmqLoader([0], None, collate_fn=hosted.read, pools=pool.address)
        assert list(loader) == [("/on/the/pool/images", "/chosen/masks", None)]
    finally:
        del sys.modules["hosted"], sys.modules["only_here"]
