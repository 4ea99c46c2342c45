"""A handle that the trainer has opened gives workers the right data, or an error that names it."""

# ruff: noqa: SIM115
import csv
import fcntl
import functools
import gzip
import http.client
import http.server
import logging
import multiprocessing
import os
import select
import socket
import sqlite3
import subprocess
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import h5py
import lmdb
import numpy as np
import pytest
from PIL import Image
from support import DEADLINE
from torch.utils.data import get_worker_info

from zmqloader import PoolError, ZmqLoader, ZmqLoaderError

COUNT = 12
LINES = [f"{number:02} é{'x' * 9000}\n" for number in range(COUNT)]  # longer than a buffer
SIZE, DATA = len(LINES[0].encode()), "".join(LINES).encode()


class Lazy:
    """Opens its handle on first use, which is the trainer's look at a sample."""

    def __init__(self, opener, read):
        self.read, self.handle = read, opener()
        assert self[0] == 0

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.read(self.handle, index)


class Raw(Lazy):
    def __getitem__(self, index):
        os.lseek(self.handle, index * SIZE, os.SEEK_SET)
        time.sleep(0.002)
        return int(os.read(self.handle, 2))


def load(dataset, **options):
    return [int(sample) for sample in ZmqLoader(dataset, None, timeout=DEADLINE, **options)]


def seek_and_read(file, index):
    file.seek(index * SIZE)
    time.sleep(0.002)  # Another worker seeks meanwhile.
    return int(file.readline()[:2])


def written(file, data):
    file.write(data)
    return file


@pytest.fixture
def keep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lines").write_bytes(DATA)
    with ExitStack() as stack:
        yield stack.enter_context


def readers(keep):
    """Return datasets whose handles can be sent, and then those whose handles only a fork keeps."""
    Path("lines.gz").write_bytes(gzip.compress(DATA))
    Path("deleted").write_bytes(DATA)
    deleted = keep(open("deleted", encoding="utf-8"))
    os.remove("deleted")
    frames = [Image.new("L", (9, 9), shade) for shade in range(COUNT)]
    frames[0].save("frames.tif", save_all=True, append_images=frames[1:])
    with h5py.File("rows.h5", "w") as file:
        file["rows"] = range(COUNT)
    archive, table = keep(zipfile.ZipFile("a.zip", "a")), keep(closing(sqlite3.connect("a.db")))
    table.execute("create table lines (line)")
    environment = keep(lmdb.open("lmdb"))
    with environment.begin(write=True) as transaction, table:
        for number, line in enumerate(LINES):
            archive.writestr(str(number), line)
            table.execute("insert into lines values (?)", [line])
            transaction.put(bytes([number]), line.encode())
    rows = csv.reader(rows_file := keep(open("lines", encoding="utf-8")))

    def from_file(file):
        return Lazy(lambda: keep(file), seek_and_read)

    def from_lmdb(environment, index):
        with environment.begin() as transaction:
            return int(transaction.get(bytes([index]))[:2])

    def from_frames(image, index):
        image.seek(index)
        return image.getpixel((0, 0))

    def from_csv(handle, index):
        handle.file.seek(index * SIZE)
        return int(next(handle.rows)[0][:2])

    query = "select substr(line, 1, 2) + 0 from lines where rowid = ? + 1"
    return [
        from_file(open("lines", encoding="utf-8")),
        from_file(open("lines", "r+", encoding="utf-8")),
        from_file(deleted),
        from_file(gzip.open("lines.gz", "rt", encoding="utf-8")),
        Raw(keep(open("lines", "r+b")).fileno, None),
        Lazy(lambda: keep(Image.open("frames.tif")), from_frames),
        Lazy(lambda: keep(h5py.File("rows.h5")), lambda file, index: file["rows"][index]),
        Lazy(lambda: environment, from_lmdb),
    ], [
        from_file(open("lines", "r+b")),
        from_file(open("lines", "r+b", buffering=0)),
        from_file(open("lines", "a+b")),
        from_file(written(open("new", "w+", encoding="utf-8"), "".join(LINES))),
        from_file(written(tempfile.TemporaryFile(), DATA)),
        Raw(written(keep(tempfile.TemporaryFile(buffering=0)), DATA).fileno, None),
        Lazy(lambda: SimpleNamespace(file=rows_file, rows=rows), from_csv),
        Lazy(lambda: archive, lambda archive, index: int(archive.read(str(index))[:2])),
        Lazy(lambda: table, lambda table, index: table.execute(query, [index]).fetchone()[0]),
        Lazy(lambda: keep(ThreadPoolExecutor(2)), lambda pool, i: pool.submit(int, i).result()),
    ]  # fmt: skip


def all_agreeing(datasets):
    def read(datasets, index):
        (number,) = {int(dataset[index]) for dataset in datasets}
        return number

    return Lazy(lambda: datasets, read)


def test_forked_workers_read_every_kind_of_file(keep):
    sent, forked = readers(keep)
    dataset = all_agreeing(sent + forked)
    assert load(dataset, num_workers=3) == list(range(COUNT))
    assert load(dataset) == list(range(COUNT))


@pytest.mark.filterwarnings("ignore:.*is open for writing")
def test_other_workers_read_a_file_or_name_it(keep, pool):
    sent, forked = readers(keep)
    dataset = all_agreeing(sent)
    assert load(dataset, pools=pool.address) == list(range(COUNT))
    assert load(dataset, num_workers=1, multiprocessing_context="spawn") == list(range(COUNT))
    for dataset in forked:
        with pytest.raises(PoolError, match=r"dataset\.handle\S* cannot be (pickled|sent)"):
            load(dataset, pools=pool.address)


@pytest.mark.parametrize("mode", ["w", "a", "w+", "a+"])
def test_a_log_gets_each_line_once(keep, mode):
    def read(log, index):
        print(index, file=log, flush=index < 3)
        return index

    dataset = Lazy(lambda: keep(open("log", mode)), read)
    dataset.handle.write("100\n")
    load(dataset, num_workers=3)
    dataset[101]
    dataset.handle.flush()
    assert sorted(map(int, Path("log").read_text().split())) == [0, *range(COUNT), 100, 101]


def test_so_does_a_log_that_the_dataset_does_not_hold(keep):
    def read(_, index):
        logging.getLogger("samples").warning("%d", index)
        return index

    logging.getLogger("samples").addHandler(
        handler := keep(closing(logging.FileHandler("log", "w+")))
    )
    try:
        load(Lazy(list, read), num_workers=3)
    finally:
        logging.getLogger("samples").removeHandler(handler)
    assert sorted(map(int, Path("log").read_text().split())) == [0, *range(COUNT)]


def test_a_scratch_file_that_another_worker_has_overwritten_is_named(keep):
    def read(file, index):
        file.seek(0)
        file.write(bytes(70_000) + b"%02d" % index)
        if os.getpid() != trainer:
            both_have_written.wait(DEADLINE)
        file.seek(0)
        return int(file.read()[-2:])

    trainer, both_have_written = os.getpid(), multiprocessing.Barrier(2)
    dataset = Lazy(lambda: keep(open("scratch", "w+b", buffering=0)), read)
    with pytest.raises(RuntimeError, match=r"dataset\.handle is one file for all the workers"):
        list(ZmqLoader(dataset, None, sampler=[0, 1], num_workers=2, timeout=DEADLINE))


def overlapping(dataset):
    """Load two samples, of which the second is read while the first waits in its `pause`."""
    paused, done, read = multiprocessing.Event(), multiprocessing.Event(), dataset.read

    def read_in_order(handle, index):
        if index == 0:
            return read(handle, index, lambda: paused.set() or done.wait(DEADLINE))
        try:
            assert paused.wait(DEADLINE)
            return read(handle, index)
        finally:
            done.set()

    dataset.read = read_in_order
    return ZmqLoader(dataset, None, sampler=[0, 1], num_workers=2, seeding="worker")


@pytest.mark.parametrize("opener", [tempfile.NamedTemporaryFile, lambda: open("scratch", "w+b")])
def test_a_scratch_file_is_rewritten_by_one_worker_at_a_time(keep, opener):
    def read(file, index, pause=list):
        file.seek(0)
        file.truncate()
        np.save(file, np.full(3000, index))
        file.flush()
        pause()
        return np.load(file.name)[-1]

    def read_with_a_lock(file, index):
        with lock:
            return read(file, index)

    lock = multiprocessing.Lock()
    dataset = Lazy(lambda: keep(opener()), read_with_a_lock)
    assert load(dataset, num_workers=2) == list(range(COUNT))
    dataset.read = read
    batches = iter(overlapping(dataset))
    assert next(batches) == 0
    with pytest.raises(ZmqLoaderError, match=r"dataset\.handle\S* is one file for all the workers"):
        next(batches)


def start_cat(keep, *arguments, **options):
    process = keep(subprocess.Popen(["cat", *arguments], stdin=-1, stdout=-1, **options))
    keep(closing(SimpleNamespace(close=process.kill)))
    return process


def ask_cat(process, index, pause=list):
    process.stdin.write(b"%02d" % index)
    process.stdin.flush()
    pause()
    return int(process.stdout.read(2))


@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_a_pipe_is_read_by_one_worker_or_named(keep, encoding):
    def read(process, _):
        line = next(process.stdout)
        assert len(line) == (1010 if encoding else 2017)
        return int(line[:2])

    # The trainer reads ahead, up to the middle of a character.
    lines = "".join(f"{number:02} {'é' * 1006}\r\n" for number in [0, *range(COUNT)])
    Path("numbers").write_bytes(lines.encode())
    dataset = Lazy(lambda: start_cat(keep, "numbers", encoding=encoding), read)
    dataset.read = lambda _, index: index
    assert load(dataset, num_workers=2) == list(range(COUNT))
    dataset.read = read
    assert load(dataset, num_workers=1) == list(range(COUNT))
    with pytest.raises(ZmqLoaderError, match=r"dataset\.handle\.stdout was opened before"):
        list(ZmqLoader(dataset, None, sampler=[0, 1], num_workers=2, seeding="worker"))


def test_so_is_a_compressed_pipe(keep):
    def opener():
        return keep(gzip.open(start_cat(keep, "numbers.gz").stdout, "rt"))

    numbers = "".join(f"{number}\n" for number in [0, *range(COUNT)])
    Path("numbers.gz").write_bytes(gzip.compress(numbers.encode()))
    dataset = Lazy(opener, lambda file, _: int(next(file)))
    assert load(dataset, num_workers=1) == list(range(COUNT))
    with pytest.raises(ZmqLoaderError, match=r"dataset\.handle was opened before"):
        load(dataset, num_workers=2, seeding="worker")


def test_no_worker_gets_the_reply_to_anothers_request(keep):
    dataset = Lazy(lambda: start_cat(keep), ask_cat)
    dataset.unrelated = multiprocessing.Lock()
    batches = iter(overlapping(dataset))
    for _ in range(2):
        with pytest.raises(ZmqLoaderError, match=r"dataset\.handle\.stdout was opened before"):
            next(batches)


def test_nor_does_the_worker_of_another_loader(keep):
    paused, done = multiprocessing.Event(), multiprocessing.Event()

    def read(process, index):
        return ask_cat(process, index, lambda: index == 1 and (paused.set() or done.wait(DEADLINE)))

    dataset = Lazy(lambda: start_cat(keep), read)
    first = iter(ZmqLoader(dataset, None, sampler=[1], num_workers=1))
    assert paused.wait(DEADLINE)
    for batches in ZmqLoader(dataset, None, sampler=[2], num_workers=1), first:
        with pytest.raises(ZmqLoaderError, match="without taking turns"):
            list(batches)
        done.set()


def test_pipes_that_are_used_in_turn_work_in_each_epoch(keep):
    def read(processes, index):
        worker = get_worker_info().id if get_worker_info() else 0
        with open("lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            shared = ask_cat(processes[2], index)
            taken = processes[3].stdout.read(1)
        processes[4 + worker].stdout.read(1)
        assert shared == index and taken
        return ask_cat(processes[worker], index)

    processes = [start_cat(keep, stderr=-1) for _ in range(3)]
    processes += [start_cat(keep, "lines", bufsize=0) for _ in range(3)]
    # This thread holds the lock of the file's buffer during each fork.
    threading.Thread(target=processes[0].stderr.read, daemon=True).start()
    dataset = Lazy(lambda: processes, read)
    for _ in range(2):
        assert load(dataset, num_workers=2) == list(range(COUNT))


def test_a_connection_is_made_anew_or_named(keep):
    class Echo(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.wfile.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n%02d" % int(self.path[1:])
            )

    def ask(connection, index, pause=list):
        connection.request("GET", f"/{index}")
        pause()
        return int(connection.getresponse().read())

    def ask_as_a_pool_of_connections_does(connection, index):
        if select.select([connection.sock], [], [], 0)[0]:
            connection.close()
        return ask(connection, index)

    server = keep(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo))
    server.handle_error = lambda *_: None  # A reply that nobody reads resets the connection.
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    dataset = Lazy(lambda: keep(closing(http.client.HTTPConnection(*server.server_address))), ask)
    assert load(dataset, num_workers=1) == list(range(COUNT))
    dataset.read = ask_as_a_pool_of_connections_does
    assert load(dataset, num_workers=2) == list(range(COUNT))
    local = threading.local()

    def connect(_):
        return keep(closing(http.client.HTTPConnection(*server.server_address)))

    def ask_hidden(caches, index):
        for connection in local.connection, *(cache(0) for cache in caches):
            if get_worker_info():
                assert ask_as_a_pool_of_connections_does(connection, index) == index
                assert connection.sock.getsockname() not in inherited
            else:
                ask(connection, index)
                inherited.append(connection.sock.getsockname())
        return index

    local.connection, inherited = connect(0), []
    hidden = Lazy(lambda: [functools.lru_cache(connect), functools.cache(connect)], ask_hidden)
    assert load(hidden, num_workers=2) == list(range(COUNT))
    dataset.read = ask
    with pytest.raises(ConnectionError, match=r"dataset\.handle\.sock was opened before"):
        list(overlapping(dataset))
    server.shutdown()


def test_a_connection_can_be_written_to_but_not_read_through_a_file(keep):
    def send(file, index):
        file.write(bytes([index]))
        file.flush()
        return index

    ours, peer = map(keep, socket.socketpair())
    dataset = Lazy(lambda: keep(ours.makefile("rwb")), send)
    assert load(dataset, num_workers=2) == list(range(COUNT))
    assert sorted(peer.recv(100)) == [0, *range(COUNT)]
    dataset.read = lambda file, _: file.read(1)
    with pytest.raises(ConnectionError, match="was opened before"):
        load(dataset, num_workers=2)


def test_workers_with_a_lock_may_share_a_connection(keep):
    def ask(handle, index):
        with handle.lock:
            handle.peer.send(bytes([index]))
            return handle.ours.recv(1)[0]

    ours, peer = map(keep, socket.socketpair())
    dataset = Lazy(lambda: SimpleNamespace(ours=ours, peer=peer, lock=multiprocessing.Lock()), ask)
    assert load(dataset, num_workers=2) == list(range(COUNT))
