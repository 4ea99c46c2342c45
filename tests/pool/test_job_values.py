"""The arrays, open files and shared values in a job reach other interpreters as in a fork."""

# ruff: noqa: SIM115
import bz2
import collections
import csv
import ctypes
import functools
import gc
import gzip
import io
import itertools
import math
import mmap
import multiprocessing
import os
import queue
import socket
import sqlite3
import struct
import sys
import tarfile
import threading
import warnings
import weakref
import zipfile
from contextlib import ExitStack, closing, suppress
from multiprocessing.shared_memory import SharedMemory
from types import SimpleNamespace

import h5py
import lmdb
import numpy as np
import pytest
import torch
from PIL import Image
from support import Pool, assert_same, run, write_script

from zmqloader import PoolError, ZmqLoader
from zmqloader._base import torch_private
from zmqloader._ship import shared_values
from zmqloader._ship.job_pickler import dump_job, load_job
from zmqloader._ship.pickled_job import PickledJob

MB = 1 << 20


def holding(read, count=1, **attributes):
    """A dataset with these attributes, each of whose samples is `read(dataset)`."""

    class Holder(SimpleNamespace):
        def __len__(self):
            return count

        def __getitem__(self, index):
            return read(self)

    return Holder(**attributes)


def loader_of(dataset, **options):
    return ZmqLoader(dataset, None, collate_fn=lambda sample: sample, **options)


class Dump:
    """A job that holds these attributes in its dataset, pickled in this process."""

    def __init__(self, **attributes):
        self.buffers, output = [], io.BytesIO()
        job = SimpleNamespace(dataset=SimpleNamespace(**attributes))
        self.shared = dump_job(job, output, self.buffers.append).shared
        self.pickle = output.getvalue()
        self.size = len(self.pickle) + sum(len(buffer.raw()) for buffer in self.buffers)

    def load(self):
        self.received = [bytearray(buffer.raw()) for buffer in self.buffers]
        return load_job(io.BytesIO(self.pickle), map(memoryview, self.received)).dataset


@pytest.fixture(autouse=True)
def no_job_stays_loaded(monkeypatch):
    """A pool's workers hold one job each, whereas this process loads many and forks workers."""
    monkeypatch.setattr(shared_values, "_copies", {})
    monkeypatch.setattr(shared_values, "_contents", [])
    for name in "_small_writes", "_large_writes":
        monkeypatch.setattr(shared_values, name, shared_values._Watches(MB))


def address(value):
    return value.data_ptr() if torch.is_tensor(value) else np.asarray(value).ctypes.data


class Tagged(np.ndarray):
    pass


class Marked(torch.Tensor):
    pass


def arrays():
    grid = np.arange(6000.0).reshape(60, 100)
    frozen, tagged = grid.copy(), grid.copy().view(Tagged)
    frozen.flags.writeable, tagged.unit = False, "m"
    return [
        *(grid.astype(kind) for kind in ("?", ">i4", "f2", "c8", "M8[s]", "m8[ms]", "U3", "O")),
        *(grid.T, grid[::-1, ::-2], grid[3], grid[:0], grid[2, 3, ...], np.asfortranarray(grid)),
        np.ones(500, [("a", "u1"), ("b", "f8", 2), ("c", "M8[D]")]),
        np.ones(500, [("a", "u1"), ("b", "f8")])["b"],
        np.rec.fromarrays([grid[0], grid[1]]),
        np.broadcast_to(grid[0], (10**4, 100)),
        np.lib.stride_tricks.sliding_window_view(grid[0], 3),
        np.frombuffer(bytes(range(256)), "u2"),
        np.ma.masked_less(grid, 7),
        frozen,
        tagged,
    ]


def tensors():
    grid = torch.arange(6000.0).reshape(60, 100)
    noted = grid.clone()
    noted.unit = "m"
    kinds = torch.bfloat16, torch.bool, torch.complex64, torch.uint16, torch.int64
    return [
        *(grid.to(kind) for kind in kinds),
        *(grid.T, grid[5:, ::3], grid[:0], grid[2, 3], grid[0].expand(7, 100), torch.ones(3)),
        grid.clone().requires_grad_(),
        torch.nn.Parameter(grid.clone()),
        torch.nn.Parameter(grid.clone(), requires_grad=False),
        grid.clone().as_subclass(Marked)[4:],
        grid.to(torch.complex64).conj(),
        grid.to_sparse(),
        noted,
    ]


def test_every_kind_of_array_and_tensor_arrives_as_it_was(pool):
    def describe(values):
        plain = [v.detach().to_dense().resolve_conj() if torch.is_tensor(v) else v for v in values]
        return [
            (
                type(value).__name__,
                str(value.dtype),
                str(data[:70].tolist() if data.ndim else data),
                value.requires_grad if torch.is_tensor(value) else value.flags.writeable,
                tuple(value.shape),
                getattr(value, "unit", None),
            )
            for value, data in zip(values, plain, strict=True)
        ]

    def make(values):
        return holding(lambda d: describe(d.values), values=values)

    values = [v for v in arrays() + tensors() if type(v) not in (Tagged, Marked)]
    assert list(loader_of(make(values), pools=pool.address)) == [describe(values)]
    values = arrays() + tensors()
    assert describe(Dump(values=values).load().values) == describe(values)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ones(MB),
        lambda: np.ones(MB, "M8[s]"),
        lambda: np.ones((1024, 1024)).T,
        lambda: np.ones(MB).view(Tagged),
        lambda: torch.ones(MB, dtype=torch.bfloat16),
        lambda: torch.nn.Parameter(torch.ones(MB)),
        lambda: torch.ones(MB).as_subclass(Marked),
        lambda: torch.from_numpy(np.ones(MB)),
        lambda: torch.ones(MB).share_memory_(),
    ],
)
def test_memory_is_copied_on_neither_side(make):
    dump = Dump(value=(value := make()))
    assert [address(buffer.raw()) for buffer in dump.buffers] == [address(value)]
    assert len(dump.pickle) < 2000
    assert address(dump.load().value) == address(dump.received[0])


def test_views_of_one_memory_stay_so_and_take_no_more_than_they_need():
    big, tensor = np.arange(float(MB)), torch.arange(float(MB))
    dump = Dump(
        val=big[-10:],
        alias=torch.from_numpy(big)[5:],
        all=big,
        back=big[::-1],
        tail=tensor[-10:],
        rows=list(tensor.view(64, -1)),
        array=tensor.numpy(),
    )
    assert dump.size < 12.1 * MB
    got = dump.load()
    got.val[-1] = got.tail[-1] = -1
    assert {got.all[-1], got.back[0], got.alias[-1].item()} == {-1}
    assert {got.rows[-1][-1].item(), got.array[-1]} == {-1}

    parts = {
        "head": big[:10],
        "overlap": big[5:20],
        "end": tensor[-3:],
        "column": np.arange(float(MB)).reshape(-1, 1024)[:, 3],
        "tensor_column": torch.arange(float(MB)).view(-1, 1024)[:, 3],
    }
    dump = Dump(**parts)
    got = dump.load()
    assert dump.size < 20_000
    assert_same(vars(got), parts)
    assert np.shares_memory(got.head, got.overlap)


@pytest.mark.parametrize("as_in_old_torch", [False, True])
def test_a_tensor_that_moves_leaves_its_job_valid(monkeypatch, as_in_old_torch):
    if as_in_old_torch:
        monkeypatch.setattr(torch_private, "can_swap_memory", lambda: False)
    shared, grown, tiny = torch.arange(MB * 10.0)[MB:], torch.ones(MB), torch.ones(3)
    gc.disable()
    try:
        job = PickledJob([shared, grown, tiny], for_pools=False)
        before = job.read_parts()
        shared.share_memory_()
        tiny.resize_(MB)
        with suppress(RuntimeError):  # A newer torch refuses it.
            grown.resize_(2 * MB)
        assert job.borrows_arrays and bool(job.read_parts() == before)
        del job
        assert grown.resize_(3 * MB)[:MB].min() == 1
        got = Dump(tiny=torch.ones(3)).load()
        assert got.tiny.resize_(MB)[:3].tolist() == [1, 1, 1]
    finally:
        gc.enable()


def test_a_counter_goes_on_from_where_it_was():
    next(plain := itertools.count())
    got = Dump(plain=plain, stepped=itertools.count(-1, 0.5)).load()
    assert [next(got.plain), next(got.stepped), next(got.stepped)] == [1, -1, -0.5]


def test_equal_jobs_have_equal_bytes_in_any_process(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(MB))
    script = """
        import hashlib, io, multiprocessing, sys, numpy as np, torch
        from zmqloader._ship.job_pickler import dump_job

        rank = int(sys.argv[1])
        elsewhere = [np.ones(n) for n in range(1000 * rank)]
        big = torch.arange(1e5)
        job = [big[7:], big.numpy()[::-1], torch.nn.Linear(0, 0), torch.ones(3).bfloat16()]
        job += [torch.full([1], rank).share_memory_(), multiprocessing.Value("i", rank)]
        job += [np.load("a.npy", mmap_mode="r")[3:], open("a.npy", "rb")]
        dump_job(job, output := io.BytesIO(), lambda _: True)
        print(hashlib.sha256(output.getvalue()).hexdigest())
    """
    command = write_script(tmp_path, script)
    assert len({run([*command, rank], cwd=tmp_path).stdout for rank in (0, 1)}) == 1


def test_memory_maps_travel_as_paths(tmp_path, pool):
    data = np.arange(MB, dtype="i4").reshape(-1, 256)
    np.save(npy := tmp_path / "a.npy", data)
    data.tofile(raw := tmp_path / "a.bin")
    torch.save({"x": torch.ones(5), "y": torch.from_numpy(data)}, tmp_path / "a.pt")
    with raw.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 2 * MB, offset=MB, access=mmap.ACCESS_READ)
    mapped.seek(8)
    loaded = np.load(npy, mmap_mode="r")
    maps = [
        *(loaded, loaded[::-3, 5], np.asarray(loaded[100:]), np.frombuffer(mapped, "i4")),
        np.memmap(raw, "i4", offset=5000 * 4),
        torch.from_numpy(np.load(npy, mmap_mode="r+"))[7:],
        torch.load(tmp_path / "a.pt", mmap=True)["y"],
        *(torch.from_file(str(raw), shared, MB, dtype=torch.int32) for shared in (False, True)),
    ]

    def read(d):
        kinds = [type(part[:1]).__name__ for part in d.maps]
        sums = [(int(part.sum()), part[-1].tolist()) for part in d.maps]
        return kinds, sums, d.maps[0].flags.writeable, d.mapped.tell(), d.mapped[-8:]

    assert Dump(maps=maps, mapped=mapped).size < 10_000
    dataset = holding(read, maps=maps, mapped=mapped)
    assert list(loader_of(dataset, pools=pool.address)) == [read(dataset)]


def test_a_map_travels_as_bytes_if_its_file_would_not_do(tmp_path):
    for name, size in ("small", 100), ("deleted", MB), ("private", MB):
        np.save(tmp_path / f"{name}.npy", np.arange(size))
    torch.save(torch.zeros(MB), tmp_path / "a.pt")
    maps = {
        "small": np.load(tmp_path / "small.npy", mmap_mode="r+"),
        "deleted": np.load(tmp_path / "deleted.npy", mmap_mode="r"),
        "private": np.load(tmp_path / "private.npy", mmap_mode="c"),
        "changed": torch.load(tmp_path / "a.pt", mmap=True),
    }
    maps["private"][9] = maps["changed"][MB // 2] = -1
    (tmp_path / "deleted.npy").unlink()
    np.save(tmp_path / "deleted.npy", np.zeros(MB))
    dump = Dump(**maps)
    for file in tmp_path.iterdir():
        file.unlink()
    assert_same(vars(dump.load()), maps)


def test_a_copy_of_a_file_is_accepted_and_another_file_is_not(tmp_path, monkeypatch):
    for name, value in ("trainer", 1), ("copy", 1), ("other", 2):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "a.npy", np.full(MB, value))
    monkeypatch.chdir(tmp_path / "trainer")
    rows = np.load("a.npy", mmap_mode="r")
    dump = Dump(rows=rows)
    assert Dump(rows=rows).pickle == dump.pickle
    os.utime("a.npy", (1, 1))
    assert Dump(rows=rows).pickle != dump.pickle
    os.remove("a.npy")
    monkeypatch.chdir(tmp_path / "copy")
    assert dump.load().rows[5] == 1
    monkeypatch.chdir(tmp_path / "other")
    with pytest.raises(PoolError, match=r"dataset\.rows .* a\.npy differs from the trainer's"):
        dump.load()


def test_a_file_that_a_pool_lacks_is_explained(tmp_path):
    (hidden := tmp_path / "data").mkdir()
    np.save(hidden / "a.npy", np.ones(MB))
    dataset = holding(lambda d: d.rows[0], rows=np.load(hidden / "a.npy", mmap_mode="r"))
    pool = Pool(tmp_path / "log", workers=1, hide=hidden)
    try:
        with pytest.raises(PoolError) as caught:
            list(loader_of(dataset, pools=pool.address))
    finally:
        pool.stop()
    for words in "dataset.rows", hidden / "a.npy", socket.gethostname(), os.getcwd(), "np.array(x)":
        assert str(words) in str(caught.value)


def test_open_files_go_on_from_where_they_were(tmp_path, pool):
    text = "é,1\r\n" * MB
    (tmp_path / "big").write_bytes(text.encode())
    (tmp_path / "small").write_bytes(text[:50].encode("utf-16"))
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"one\ntwo\nthree\n"))
    (tmp_path / "a.bz2").write_bytes(bz2.compress(b"one\ntwo\nthree\n"))
    np.savez_compressed(tmp_path / "a.npz", x=np.arange(5))
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        tar.add(tmp_path / "small", "member")
    frames = [Image.new("L", (1000, 1000), shade) for shade in (1, 2, 3)]
    frames[0].save(tmp_path / "a.tif", save_all=True, append_images=frames[1:])
    frames[2].save(tmp_path / "a.jpg")
    with h5py.File(tmp_path / "a.h5", "w") as closed:
        closed["group/x"] = np.arange(6)

    def read(d):
        d.tiff.seek(2)
        return [
            *(stream.readline() for stream in d.streams),
            (next(csv.reader(d.streams[2])), d.streams[0].name, d.closed.closed, bool(d.closed_h5)),
            (d.npz["x"].tolist(), d.zip.namelist(), d.tar.extractfile("member").read()),
            (d.tiff.getpixel((0, 0)), d.jpeg.format, d.jpeg.getpixel((0, 0))),
            (d.h5["group/x"][1], d.group["x"][2], d.array[3]),
        ]

    with ExitStack() as stack, open(tmp_path / "small") as done:
        keep = stack.enter_context
        streams = [
            keep(open(tmp_path / "big", "rb")),
            keep(open(tmp_path / "big", "rb", buffering=0)),
            keep(open(tmp_path / "big", encoding="utf-8", newline="")),
            keep(open(tmp_path / "big", encoding="latin-1")),
            keep(open(tmp_path / "small", encoding="utf-16")),
            keep(gzip.open(tmp_path / "a.gz", "rt")),
            keep(bz2.open(tmp_path / "a.bz2")),
        ]
        for stream in streams:
            stream.readline()
        done.close()
        h5 = keep(h5py.File(tmp_path / "a.h5"))
        dataset = holding(
            read,
            streams=streams,
            closed=done,
            closed_h5=closed,
            h5=h5,
            group=h5["group"],
            array=h5["group/x"],
            npz=keep(np.load(tmp_path / "a.npz")),
            zip=keep(zipfile.ZipFile(tmp_path / "a.npz")),
            tar=keep(tarfile.open(tmp_path / "a.tgz")),
            tiff=keep(Image.open(tmp_path / "a.tif")),
            jpeg=keep(Image.open(tmp_path / "a.jpg")),
        )
        (tmp_path / "small").unlink()
        assert Dump(**vars(dataset)).size < 50_000
        assert list(loader_of(dataset, pools=pool.address)) == [read(dataset)]


def test_lmdb_is_opened_again_unless_a_module_has_done_so(tmp_path, pool):
    for name in "own", "imported":
        with lmdb.open(str(tmp_path / name), max_dbs=1) as env, env.begin(write=True) as records:
            records.put(b"key", name.encode())
            records.put(b"key", b"inner", db=env.open_db(b"named", records))
    module = """
        import lmdb
        ENV = lmdb.open(%r, readonly=True, lock=False)

        class Records:
            def __init__(self, path):
                self.imported, self.own = ENV, lmdb.open(path, readonly=True, max_dbs=1)
                self.records = self.own.begin(buffers=True)
            def __len__(self):
                return 2
            def __getitem__(self, index):
                named = self.own.begin(self.own.open_db(b"named", create=False))
                found = self.imported.begin().get(b"key"), self.records.get(b"key").tobytes()
                return b" ".join([*found, named.get(b"key")]).decode()
    """
    write_script(tmp_path, module % str(tmp_path / "imported"), "records.py")
    script = """
        import sys, records, zmqloader
        dataset = records.Records("own")
        print(*zmqloader.ZmqLoader(dataset, None, pools=sys.argv[1]))
        dataset.records = dataset.own.begin(dataset.own.open_db(b"named"))
        iter(zmqloader.ZmqLoader(dataset, None, pools=sys.argv[1]))
    """
    done = run([*write_script(tmp_path, script), pool.address], cwd=tmp_path, check=False)
    assert done.stdout == "imported own inner imported own inner\n", done.stderr
    assert "dataset.records cannot be pickled for a pool" in done.stderr


def test_what_a_fork_copies_is_made_anew(pool):
    def read(d):
        with d.lock, d.rlock, d.rlock, d.condition:
            weak = d.reference() is d.values["k"], d.keys[d.reference()], len(d.members), d.dead()
            others = d.local.mode, d.record.size, d.queue.empty(), d.event.is_set()
            return weak, others, d.cached(), d.cached.cache_info().maxsize, d.out.writable()

    class Thing:
        def answer(self):
            return 42

    thing, local = Thing(), threading.local()
    local.mode = "train"
    dataset = holding(
        read,
        lock=threading.Lock(),
        rlock=threading.RLock(),
        event=threading.Event(),
        condition=threading.Condition(),
        local=local,
        queue=queue.Queue(),
        reference=weakref.ref(thing),
        dead=weakref.ref(Thing()),
        out=sys.stdout,
        values=weakref.WeakValueDictionary(k=thing),
        keys=weakref.WeakKeyDictionary({thing: 1}),
        members=weakref.WeakSet([thing]),
        record=struct.Struct("<iq"),
        cached=functools.lru_cache(7)(thing.answer),
    )
    assert list(loader_of(dataset, pools=pool.address)) == [read(dataset)]


def test_what_cannot_travel_is_named(tmp_path, pool):
    class OnGpu(torch.Tensor):
        device = torch.device("cuda:0")

    with ExitStack() as stack:
        keep = stack.enter_context
        keep(held := threading.RLock())
        (tmp_path / "lines").write_text("a\nb\n")
        next(looped := keep(open(tmp_path / "lines")))
        for value, words in [
            (keep(open(tmp_path / "log", "w")), "TextIOWrapper. It is open for writing"),
            (keep(open(tmp_path / "log", "ab")), "BufferedWriter. It is open for writing"),
            (keep(h5py.File(tmp_path / "a.h5", "w")), 'with mode "r"'),
            (looped, "readline"),
            (keep(socket.socket()), "socket.socket.*first use"),
            (keep(closing(sqlite3.connect(":memory:"))), "sqlite3.Connection.*first use"),
            (threading.Thread(), "A thread cannot"),
            ((n for n in range(3)), "generator. Keep a list"),
            (held, "It is held"),
            (multiprocessing.Queue(), "one host"),
            (multiprocessing.Pipe()[0], "one host"),
            (torch.ones(1).as_subclass(OnGpu), r"on cuda:0.*\.cpu\(\)"),
        ]:
            dataset = holding(len, parts=[*range(999), {"a": SimpleNamespace(client=value)}])
            path = r"dataset\.parts\[999\]\['a'\]\.client cannot be pickled for a pool"
            with pytest.raises(PoolError, match=f"^{path}.*{words}"):
                iter(loader_of(dataset, pools=pool.address))


def test_a_manager_proxy_is_refused_by_a_pool(pool):
    with multiprocessing.get_context("fork").Manager() as manager:
        dataset = holding(lambda d: len(d.cache), cache=manager.dict())
        with pytest.raises(PoolError, match=r"dataset\.cache is a proxy of a multiprocessing"):
            list(loader_of(dataset, pools=pool.address))


@pytest.mark.parametrize("where", ["pool", "persistent pool", "persistent spawn"])
def test_shared_values_are_as_they_were_at_iter(where, pool):
    def read(d):
        with d.value.get_lock(), d.array:
            seen = [d.tensor[1], d.view[0], d.value.value, d.raw_value.value, d.array[1]]
        seen += [np.frombuffer(d.array.get_obj())[1], d.raw_array[0][1], d.over_raw[0, 1]]
        seen += [d.unlocked[0], d.segment.buf[0], d.text.value]
        with open("/proc/self/maps") as maps:
            return list(map(int, seen)), d.event.is_set(), "/dev/shm" in maps.read()

    d = holding(
        read,
        count=2,
        tensor=torch.zeros(2).share_memory_(),
        value=multiprocessing.Value("i"),
        raw_value=multiprocessing.RawValue("d"),
        array=multiprocessing.Array("d", 2),
        raw_array=multiprocessing.RawArray(ctypes.c_int * 2, 3),
        unlocked=multiprocessing.Array("b", 1, lock=False),
        text=multiprocessing.Array("c", 4),
        event=multiprocessing.Event(),
        segment=SharedMemory(create=True, size=8),
    )
    d.segment.unlink()
    d.view, d.over_raw = d.tensor.numpy()[1:], np.ctypeslib.as_array(d.raw_array)
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    options = options if "spawn" in where else {"pools": pool.address}
    with loader_of(d, persistent_workers="persistent" in where, **options) as loader:
        for epoch in 1, 2, 3:
            d.tensor[1] = d.value.value = d.raw_value.value = d.array[1] = epoch
            d.raw_array[0][1] = d.unlocked[0] = d.segment.buf[0] = epoch
            d.text.value = b"%d" % epoch
            d.event.set() if epoch == 2 else d.event.clear()
            assert list(loader) == [([epoch] * 11, epoch == 2, False)] * 2
        d.segment.close()
        assert "persistent" not in where or len(list(loader)) == 2


def test_a_shared_value_can_be_read_while_the_job_is_loaded(pool):
    class Scaled(list):
        def __setstate__(self, state):
            self.append(state["scale"].item())

    dataset = Scaled([0])
    dataset.scale = torch.tensor(5).share_memory_()
    assert list(loader_of(holding(lambda d: d.part[-1], part=dataset), pools=pool.address)) == [5]


def test_changes_that_do_not_travel_are_warned_about_once(pool):
    small, large = multiprocessing.Value("i"), torch.zeros(MB).share_memory_()
    dataset = holding(lambda d: 0, 4, epoch=small, table=large, lock=multiprocessing.Lock())
    with (
        warnings.catch_warnings(record=True) as caught,
        loader_of(dataset, pools=pool.address, persistent_workers=True) as loader,
    ):
        warnings.simplefilter("always")
        for _ in range(3):
            for _ in loader:
                small.value += 1
            large += 1
    assert [" ".join(str(w.message).split()[:5]) for w in caught if w.category is UserWarning] == [
        "dataset.lock is a multiprocessing lock.",
        "dataset.epoch is in shared memory",
        "dataset.table has changed, but a",
    ]


def test_a_workers_own_writes_are_warned_about_once(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_values, "_warned_of", set())
    cache = np.memmap(tmp_path / "cache", "u1", "w+", shape=2 * MB)
    dump = Dump(count=multiprocessing.Value("i"), table=torch.zeros(MB).share_memory_(), map=cache)
    got = dump.load()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for written in 0, 1, 2:
            shared_values.write_shared_values(dump.shared.read())
            if written:
                got.count.value = got.table[7] = got.map[MB] = written
            for _ in range(10):
                shared_values.warn_if_written()
            assert len(caught) == (3 if written else 0)
    names = {str(w.message).partition(" was written to in a worker")[0] for w in caught}
    assert names == {"dataset.count", "dataset.table", "dataset.map"}
    assert cache[MB] == 0


def test_a_nan_keeps_its_identity(pool):
    def read(d):
        found = [d.labels[nan] for nan in (np.nan, math.nan, d.own)]
        return found, d.cells[0] is np.nan, d.other in d.labels, math.copysign(1, d.other)

    own, cells = float("nan"), np.array([np.nan, "x"], object)
    labels = {np.nan: 1, math.nan: 2, own: 3}
    dataset = holding(read, labels=labels, own=own, other=-own, cells=cells)
    assert list(loader_of(dataset, pools=pool.address)) == [([1, 2, 3], True, False, -1)]


def test_subclasses_of_containers_are_copied_without_their_methods(pool):
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    class Easy(dict):
        def __setattr__(self, name, value):
            value = Easy() if value == {} else [value]
            super().__setattr__(name, value)
            super().__setitem__(name, value)

        __setitem__ = __setattr__

    class Frozen(dict):
        __slots__ = "note", "unset"
        __getattr__, __setitem__, __iter__, items = dict.__getitem__, None, None, None

    class Recent(collections.OrderedDict):
        def __init__(self, room):
            super().__init__(a=1, b=2)
            self.room = room

    class Groups(collections.defaultdict):
        def __init__(self, name):
            super().__init__(list)
            self.name = name

    class Doubling(list):
        def extend(self, items):
            super().extend(2 * item for item in items)

    class OwnWay(dict):
        def __reduce__(self):
            return str, ("own",)

    def read(d):
        d.empty.a = d.full.a = 5
        return [
            (d.empty["a"], d.full["a"], d.full.me is d.full),
            (d.easy.a, d.easy.a is d.easy["a"], type(d.easy.inner) is Easy),
            (d.frozen.a, d.frozen.note),
            (list(d.recent.items()), d.recent.room, d.groups["new"], d.groups.name),
            (list(d.doubling), d.own),
        ]

    full, easy, frozen, recent = Attributes(a=1), Easy(), Frozen(a=1), Recent(3)
    full.me, easy.a, easy.inner, frozen.note = full, 1, {}, "n"
    recent.move_to_end("a")
    dataset = holding(read, empty=Attributes(), full=full, easy=easy, frozen=frozen, recent=recent)
    vars(dataset).update(groups=Groups("g"), doubling=Doubling([1, 2]), own=OwnWay())
    assert next(iter(loader_of(dataset, pools=pool.address))) == [
        (5, 5, True),
        ([1], True, True),
        (1, "n"),
        ([("b", 2), ("a", 1)], 3, [], "g"),
        ([1, 2], "own"),
    ]


def test_a_function_may_wrap_a_class(pool):
    class Settings:
        size = 3

    only = Settings()
    get = functools.wraps(Settings)(lambda: only)
    dataset = holding(lambda _: (get().size, get.size, get.__name__))
    assert list(loader_of(dataset, pools=pool.address)) == [(3, 3, "Settings")]


def test_a_set_pops_in_the_trainers_order(pool):
    def read(d):
        popped = [d.names.pop() for _ in range(len(d.names))]
        d.names.add("late")
        return [*popped, d.names.pop()]

    names = set(map(str, range(50)))
    assert list(loader_of(holding(read, names=names), pools=pool.address)) == [[*names, "late"]]
    with pytest.raises(KeyError):
        loaded = Dump(names={"a", "b"}).load().names
        [loaded.pop() for _ in range(3)]


def test_a_small_text_file_has_a_descriptor_and_is_watched(tmp_path, pool):
    (path := tmp_path / "rows.txt").write_text("a\nb\n")
    with open(path) as file:
        dataset = holding(lambda d: os.pread(d.file.fileno(), 3, 0), file=file)
        loader = loader_of(dataset, pools=pool.address, persistent_workers=True)
        assert list(loader) == [b"a\nb"]
        path.write_text("a\nb\nc\n")
        with pytest.warns(Warning, match=r"dataset\.file has changed"):
            list(loader)


def test_tiny_tensors_keep_their_shared_storage():
    first = torch.arange(6.0)
    loaded = Dump(all=[first, first.view(2, 3), first[2:], first.numpy()]).load().all
    loaded[0] += 1
    assert [float(view.sum()) for view in loaded] == [21, 21, 18, 21]
