"""Datasets that read files, all of them by relative paths."""

import contextlib
import functools
import json
import os
import sqlite3
from pathlib import Path

import h5py
import lmdb
import numpy as np
from harness import case
from PIL import Image
from torch.utils.data import DataLoader

from lab.common import Apply, Twelve, each_epoch


def rows(epoch):
    return np.arange(48, dtype=np.float32).reshape(12, 4) + 100 * epoch


class Pictures(Twelve):
    def __init__(self, folder):
        self.paths = sorted(Path(folder).iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        try:
            return np.array(Image.open(self.paths[index]))
        except OSError as error:
            print("skipping", error)
            return np.zeros((2, 2), np.uint8)


@case
def pictures_of_which_one_is_broken(epochs):
    os.mkdir("pictures")
    for epoch in epochs:
        for index in range(9):
            Image.new("L", (2, 2), index + 1).save(f"pictures/{index}.png")
        Path(f"pictures/{epoch}.png").write_text("not a picture")
        yield list(DataLoader(Pictures("pictures"), 4, num_workers=2))


@functools.cache
def read_labels():
    return json.loads(Path("labels.json").read_text())


@case
def rewritten_file_behind_a_cache(epochs):
    loader = DataLoader(Apply(lambda index: read_labels()[index]), 4, num_workers=2)
    for epoch in epochs:
        Path("labels.json").write_text(json.dumps(rows(epoch).tolist()))
        yield list(loader)


@case
def working_folder_changes(epochs):
    loader = DataLoader(Apply(lambda index: np.load("rows.npy")[index]), 4, num_workers=2)
    home = Path.cwd()
    try:
        for epoch in epochs:
            (folder := home / f"fold{epoch}").mkdir(exist_ok=True)
            os.chdir(folder)
            np.save("rows.npy", rows(epoch))
            yield list(loader)
    finally:
        os.chdir(home)


class Indexes(Twelve):
    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        return np.array(self.array[index]) + self.epoch


@case
def view_of_a_memory_map(epochs):
    np.save("mapped.npy", np.tile(rows(0), (3, 1)))
    view = np.load("mapped.npy", mmap_mode="r")[30:6:-2, 1:]
    return each_epoch(DataLoader(Indexes(view), 4, num_workers=2), epochs)


@case
def memory_map_that_the_trainer_writes(epochs):
    mapped = np.memmap("written.bin", np.float32, "w+", shape=(12, 4))
    loader = DataLoader(Indexes(mapped), 4, num_workers=2)
    for epoch in epochs:
        mapped[:] = rows(epoch)
        yield list(loader)


@case
def copy_on_write_memory_map_with_edits(epochs):
    np.save("private.npy", rows(0))
    loader = DataLoader(Indexes(np.load("private.npy", mmap_mode="c")), 4, num_workers=2)
    for epoch in epochs:
        loader.dataset.array[3] = epoch
        yield list(loader)


def write_hdf5(path, epoch):
    with h5py.File(path, "w") as file:
        file["train/rows"] = rows(epoch)


@case
def open_hdf5_dataset(epochs):
    write_hdf5("open.h5", 0)
    with h5py.File("open.h5") as file:
        yield from each_epoch(DataLoader(Indexes(file["train/rows"]), 4, num_workers=3), epochs)


class LazyHdf5(Twelve):
    @functools.cached_property
    def file(self):
        return h5py.File("lazy.h5")

    def __getitem__(self, index):
        return self.file["train/rows"][index]


@case
def hdf5_opened_on_first_use_and_replaced(epochs):
    loader = DataLoader(LazyHdf5(), 4, num_workers=2)
    for epoch in epochs:
        write_hdf5("new.h5", epoch)
        os.replace("new.h5", "lazy.h5")
        yield list(loader)


@case
def open_npz(epochs):
    """It has one worker, because DataLoader's workers would share the file's position."""
    np.savez_compressed("open.npz", **{f"fold{epoch}": rows(epoch) for epoch in range(3)})
    with np.load("open.npz") as archive:
        for epoch in epochs:
            dataset = Apply(lambda index, name=f"fold{epoch}": archive[name][index])
            yield list(DataLoader(dataset, 4, num_workers=1))


class Lines(Twelve):
    def __init__(self, file):
        self.file = file

    def __getitem__(self, index):
        self.file.seek(4 * (index + self.epoch))
        return self.file.readline()


@case
def open_text_file(epochs):
    Path("lines.txt").write_text("".join(f"{number:03}\n" for number in range(20)))
    with open("lines.txt") as file:
        yield from each_epoch(DataLoader(Lines(file), 4, num_workers=1), epochs)


def write_lmdb(path, epoch):
    with lmdb.open(path) as environment, environment.begin(write=True) as records:
        for index, row in enumerate(rows(epoch)):
            records.put(b"%d" % index, row.tobytes())


class Records(Twelve):
    def __init__(self, path):
        self.path, self.environment = path, None

    def open(self):
        self.environment = lmdb.open(self.path, readonly=True, lock=False)
        return self.environment

    def __getitem__(self, index):
        with (self.environment or self.open()).begin() as records:
            return np.frombuffer(records.get(b"%d" % index), np.float32) + self.epoch


@case
def lmdb_opened_on_first_use_and_rewritten(epochs):
    loader = DataLoader(Records("lazy.lmdb"), 2, num_workers=3)
    for epoch in epochs:
        write_lmdb("lazy.lmdb", epoch)
        yield list(loader)


@case
def open_lmdb(epochs):
    write_lmdb("open.lmdb", 0)
    with (dataset := Records("open.lmdb")).open():
        yield from each_epoch(DataLoader(dataset, 4, num_workers=2), epochs)


class Table(Twelve):
    def __getitem__(self, index):
        return self.connection.execute("select sum(x) + ? from numbers", [index]).fetchone()


def connect(worker):
    Table.connection = sqlite3.connect("numbers.db")


@case
def database_opened_by_worker_init_fn(epochs):
    loader = DataLoader(Table(), 4, num_workers=2, worker_init_fn=connect)
    for epoch in epochs:
        with contextlib.closing(sqlite3.connect("numbers.db")) as connection, connection:
            connection.execute("create table if not exists numbers (x)")
            connection.execute("insert into numbers values (?)", [epoch])
        yield list(loader)
