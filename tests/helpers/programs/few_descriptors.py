"""Runs loaders and packs with more and more free descriptors, until each works.

Each try is a fork, so that an abort shows as that try's exit status. The argument is a pool.
"""

import contextlib
import io
import os
import resource
import signal
import sys
import tarfile
import traceback
import warnings
from pathlib import Path

import numpy as np
from packing import png, write_files
from samples import filled

import zmqloader
from zmqloader import pack as pack_samples
from zmqloader._cli.pack import pack

LIMIT, REFUSED = 150, 3


def leave_free(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, LIMIT))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for descriptor in taken[:count]:
        os.close(descriptor)


def loading(after_iter=False, **options):
    def load(free):
        after_iter or leave_free(free)
        batches = iter(zmqloader.ZmqLoader(filled(6, 200_000), **options))
        after_iter and leave_free(free)
        assert [int(batch[0, 0]) for batch in batches] == [7919 * index for index in range(6)]

    return load


def packing(source):
    def run(free):
        leave_free(free)
        arguments = [source, f"{source}{free}.store", "--skip-bad", "--workers=3"]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            pack.main(arguments, standalone_mode=False)
        assert "Wrote 6 samples" in output.getvalue(), output.getvalue()

    return run


def pack_from_python(free):
    leave_free(free)
    samples = [{"image": path} for path in paths]
    pack_samples(samples, f"python{free}.store", images=["image"], workers=2)


def works(action, free):
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, REFUSED), f"exit status {code} with {free} free descriptors"
        return code == 0
    signal.alarm(60)
    try:
        action(free)
    except zmqloader.ZmqLoaderError as error:
        if f"(RLIMIT_NOFILE) is {LIMIT}" in str(error) and "ulimit -n" in str(error):
            os._exit(REFUSED)
        os.write(2, traceback.format_exc().encode())
        os._exit(1)
    except BaseException:
        os.write(2, traceback.format_exc().encode())
        os._exit(1)
    os._exit(0)


# Some images have no extension, so they are recognised only by opening them.
write_files(
    Path("images"), [f"{label}/{name}" for label in "ab" for name in ("0.png", "1.png", "2")]
)
paths = sorted(Path("images").glob("*/*"))
Path("shards").mkdir()
for number in range(6):
    write_files(Path("parts"), {f"{number}.png": png(number)})
    with tarfile.open(f"shards/{number}.tar.gz", "w:gz") as tar:
        tar.add(f"parts/{number}.png", f"{number}.png")
Path("arrays").mkdir()
for number in range(6):
    np.savez(f"arrays/{number}.npz", x=np.arange(3))
Path("table.csv").write_text("image,label\n" + "".join(f"{path},1\n" for path in paths))

warnings.simplefilter("ignore")
list(zmqloader.ZmqLoader(range(1)))  # Each try would otherwise import torch.
for name, action in {
    "forked": loading(num_workers=3),
    "forked, after iter()": loading(after_iter=True, num_workers=3),
    "spawned": loading(num_workers=2, multiprocessing_context="spawn"),
    "pool": loading(pools=sys.argv[1]),
    "pool and forked": loading(pools=sys.argv[1], num_workers=1),
    "images": packing("images"),
    "shards": packing("shards"),
    "arrays": packing("arrays"),
    "table": packing("table.csv"),
    "python": pack_from_python,
}.items():
    print(name, next(free for free in range(100) if works(action, free)), flush=True)
