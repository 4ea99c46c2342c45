"""What pools' workers and spawned workers print, warn of and log reaches the trainer."""

import ctypes
import io
import logging
import os
import re
import subprocess
import sys
import warnings
from functools import partial

import numpy as np
import pytest
from support import run, wait_until, write_script

from zmqloader import ZmqLoader, ZmqLoaderError
from zmqloader._base import rate_limit
from zmqloader._base.rate_limit import BURST, PER_SECOND, RateLimit

MARK = r"\[\S+ worker \d+\] "


class Calls:
    """A dataset whose every sample calls a function."""

    def __init__(self, function, size=1):
        self.function, self.size = function, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.function()
        return index


def call_on(pool, function, size=1):
    assert list(ZmqLoader(Calls(function, size), None, pools=pool.address)) == list(range(size))


def marked(text):
    return re.findall(f"^{MARK}(.*)$", text, re.MULTILINE)


def count_left_out(caplog, noun):
    return sum(int(n.replace(",", "")) for n in re.findall(rf"([\d,]+) {noun}", caplog.text))


def test_every_way_of_printing_arrives_in_marked_lines(pool, capsys):
    def speak():
        print("from Python é")
        print("to stderr", file=sys.stderr)
        ctypes.CDLL(None).printf(b"from C\n")
        os.write(2, b"not UTF-8 \xff\n")
        subprocess.run(["echo", "from a subprocess"], check=True)
        if (pid := os.fork()) == 0:
            print("from a fork")
            logging.getLogger("data").error("a fork's record")
            os._exit(0)
        os.waitpid(pid, 0)
        os.write(2, b"\r10%\r50%\r100%\x1b[A\r\n")
        print("<" + "x" * 200_000 + ">")
        print("no newline", end="")

    call_on(pool, speak)
    out, err = map(marked, capsys.readouterr())
    assert out[:4] == ["from Python é", "from C", "from a subprocess", "from a fork"]
    assert re.fullmatch(r"<x+ \.\.\. x+>", out[4]) and len(out[4]) <= 4000
    assert out[5:] == ["no newline"]
    assert err == ["to stderr", r"not UTF-8 \xff", "ERROR:data:a fork's record", "100%"]
    assert pool.log().count("from a subprocess") == 1


def test_a_slow_sample_is_heard_before_it_ends(pool, tmp_path, monkeypatch):
    class Answering(io.StringIO):
        def write(self, text):
            (tmp_path / "heard").touch()
            return super().write(text)

    def wait_to_be_heard():
        print("waiting")
        wait_until((tmp_path / "heard").exists, "the trainer shows the line", seconds=20)

    monkeypatch.setattr(sys, "stdout", stdout := Answering())
    call_on(pool, wait_to_be_heard)
    assert marked(stdout.getvalue()) == ["waiting"]


def test_the_trainers_streams_may_be_unfit(pool, monkeypatch):
    def speak():
        print("lost", file=sys.stderr)
        print("café")

    closed, ascii_only = io.StringIO(), io.TextIOWrapper(io.BytesIO(), "ascii")
    closed.close()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", closed)
        patch.setattr(sys, "stdout", ascii_only)
        call_on(pool, speak)
    assert marked(ascii_only.buffer.getvalue().decode()) == [r"caf\xe9"]


def test_a_flood_is_counted_and_crowds_nothing_out(pool, capsys, caplog):
    def flood():
        subprocess.run(["seq", "50000"], check=True)
        for i in range(5000):
            print(f"cannot read photo_{i}.jpg")
            logging.getLogger("data").warning("skipping %d", i)
        print("the disk is full")
        warnings.warn("zeros are used", stacklevel=1)
        logging.getLogger("data").error("giving up")

    with pytest.warns(UserWarning, match="zeros are used"):
        call_on(pool, flood)
    lines = marked(capsys.readouterr().out)
    assert lines[:BURST] == [str(i + 1) for i in range(BURST)] and len(lines) < 1000
    assert "cannot read photo_0.jpg" in lines and lines[-1] == "the disk is full"
    assert len(lines) + count_left_out(caplog, "printed line") == 55_001
    records = [record for record in caplog.records if record.name == "data"]
    assert records[-1].message.endswith("giving up") and len(records) < 1000
    assert len(records) + count_left_out(caplog, "log record") == 5001
    assert "cannot read photo_4999.jpg" in pool.log() and "skipping 4999" in pool.log()


def test_the_limit_lets_a_few_pass_each_second(monkeypatch):
    now = 0.0
    monkeypatch.setattr(rate_limit, "time", type("Clock", (), {"monotonic": lambda: now}))
    limit = RateLimit()

    def count_admitted(size=10):
        return sum(limit.admits("stdout", "same", size) for _ in range(1000))

    assert count_admitted() == BURST
    now += 2
    assert count_admitted() == 2 * PER_SECOND
    assert limit.left_out == {"stdout": 2000 - BURST - 2 * PER_SECOND}
    now += 3600
    assert count_admitted(size=1 << 20) == 1


def test_c_code_that_holds_the_gil_can_flood(pool, capsys):
    def flood():
        lines = b"under the GIL\n" * 30_000
        assert ctypes.PyDLL(None).write(1, lines, len(lines)) == len(lines)

    call_on(pool, flood)
    wait_until(lambda: pool.log().count("under the GIL") > 29_990, "the log has the lines")


def test_the_last_words_of_a_crash_are_in_the_pools_log(start_pool):
    def crash(library):
        libc = library(None)
        print("Python, before", library.__name__)
        libc.printf(b"C, in %s\n", library.__name__.encode())
        libc.kill(os.getpid(), 11)

    pool = start_pool(workers=1)
    for library in ctypes.CDLL, ctypes.PyDLL:  # Only the first lets other threads run.
        with pytest.raises(ZmqLoaderError, match="SIGSEGV"):
            call_on(pool, partial(crash, library))
        assert f"Python, before {library.__name__}\n" in pool.log()
        assert f"C, in {library.__name__}\n" in pool.log()


class Odd(UserWarning):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_a_warning_keeps_its_class_and_place(pool):
    def speak():
        warnings.warn(Odd(1, 2), stacklevel=1)
        warnings.warn("unknown", type("Local", (FutureWarning,), {}), stacklevel=1)

    with pytest.warns(Warning) as caught:
        call_on(pool, speak)
    odd, local = caught
    assert (odd.category, marked(str(odd.message))) == (Odd, ["1 and 2"])
    assert (odd.filename, odd.lineno) == (__file__, speak.__code__.co_firstlineno + 1)
    assert local.category.__name__ == "Local" and isinstance(local.message, FutureWarning)


def test_a_record_keeps_its_fields(pool, caplog, capsys):
    def speak():
        extra = {"index": np.int64(7), "shape": [3, 4], "odd": {1j}, "file": "a\udcffb"}
        try:
            raise OSError("no such photo")
        except OSError:
            logging.getLogger("data.photos").exception("%d%% lost", 100, extra=extra)
        logging.getLogger("data").error("%d", "not a number")

    call_on(pool, speak)
    (record,) = caplog.records
    assert (record.name, record.levelname, record.funcName) == ("data.photos", "ERROR", "speak")
    assert marked(record.getMessage()) == ["100% lost"]
    assert record.exc_text.endswith("OSError: no such photo")
    assert (record.index, record.shape, record.odd, record.file) == (7, [3, 4], "{1j}", "a\udcffb")
    assert "--- Logging error ---" in marked(capsys.readouterr().err)


NOISY = """
    import logging, sys, warnings

    own = logging.getLogger("own")
    own.propagate = False
    own.addHandler(logging.StreamHandler(sys.stdout))

    class Noisy:
        def __init__(self, name):
            self.name = name
        def __len__(self):
            return 1
        def __getitem__(self, index):
            print(self.name, "print", flush=True)
            own.warning("%s own", self.name)
            logging.getLogger("plain").warning("%s plain", self.name)
            logging.getLogger("plain").debug("%s debug", self.name)
            logging.warning("%s root", self.name)  # This adds a handler if there is none.
            warnings.warn(f"{self.name} warning")
            return index
"""
TRAINER = """
    import logging, os, sys
    from noisy import Noisy
    from zmqloader import ZmqLoader

    def load(suffix):
        for name, arguments in {
            "fork": {"num_workers": 1},
            "spawn": {"num_workers": 1, "multiprocessing_context": "spawn"},
            "pool": {"pools": sys.argv[1]},
        }.items():
            next(iter(ZmqLoader(Noisy(name + suffix), **arguments)))

    if __name__ == "__main__":
        load("1")
        logging.basicConfig(filename="log", format="%(name)s %(message)s")
        logging.captureWarnings(True)
        load("2")
        os._exit(0)
"""


def test_each_message_goes_where_a_forked_workers_does(pool, tmp_path):
    write_script(tmp_path, NOISY, "noisy.py")
    done = run([*write_script(tmp_path, TRAINER), pool.address], cwd=tmp_path)
    outputs = done.stdout, done.stderr, (tmp_path / "log").read_text()

    def lines_of(name):
        chosen = [[line for line in text.splitlines() if name in line] for text in outputs]
        return [[re.sub(MARK, "", line).replace(name, "X") for line in c] for c in chosen]

    for suffix, counts in ("1", [2, 3, 0]), ("2", [2, 0, 3]):
        expected = lines_of(f"fork{suffix} ")
        assert list(map(len, expected)) == counts
        assert lines_of(f"spawn{suffix} ") == expected
        assert lines_of(f"pool{suffix} ") == expected
    assert len(re.findall(MARK + r"(?:WARNING:root:)?pool\d ", "".join(outputs))) == 10


def test_only_a_progress_bars_carriage_returns_are_hidden(pool, capsys):
    def speak():
        print("bad file 1/2.jpg\r is missing")
        print("bad row: x.jpg\r")
        print("step 9 of 10\rstep 10 of 10\rdone")
        print("\rreading\rread")

    call_on(pool, speak)
    expected = [r"bad file 1/2.jpg\r is missing", r"bad row: x.jpg\r", "done", "read"]
    assert marked(capsys.readouterr().out) == expected


def test_loggers_that_were_built_directly_get_their_own_records(pool):
    loggers = logging.Logger("direct"), logging.Logger("direct", logging.ERROR)
    streams = io.StringIO(), io.StringIO()
    for logger, stream in zip(loggers, streams, strict=True):
        logger.addHandler(logging.StreamHandler(stream))

    def speak():
        for number, logger in enumerate(loggers):
            logger.info("info %d", number)
            logger.error("error %d", number)

    call_on(pool, speak)
    assert [marked(s.getvalue()) for s in streams] == [["info 0", "error 0"], ["error 1"]]
