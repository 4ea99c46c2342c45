import errno
import json
import logging
import os
import signal
import sys
import threading
import traceback

import numpy as np
import pytest
import torch
from samples import Computed, block_until, draws, first_time
from support import assert_same
from torch.utils.data import Subset

from zmqloader import PoolError, ZmqLoader, ZmqLoaderError
from zmqloader._trainer.engine import engine
from zmqloader._workers.worker import Worker


class Particular(Exception):
    def __init__(self, path, *, line):
        super().__init__(f"bad {path}")
        self.line = line


def failing_at_five(make_error):
    def read_sample(index):
        if index == 5:
            raise make_error()
        return index

    return Computed(8, read_sample)


def error_of_third_batch(dataset, kind, **arguments):
    batches = iter(ZmqLoader(dataset, 2, **arguments))
    assert [next(batches).tolist(), next(batches).tolist()] == [[0, 1], [2, 3]]
    with pytest.raises(kind) as caught:
        next(batches)
    assert [batch.tolist() for batch in batches] == [[6, 7]]
    assert type(caught.value) is kind
    return caught.value


def printed(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    ("kind", "make_error"),
    [
        (ValueError, lambda: ValueError("no good")),
        (KeyError, lambda: KeyError("no good")),
        (AssertionError, AssertionError),
        (FileNotFoundError, lambda: OSError(errno.ENOENT, "no good", "x.jpg")),
        (UnicodeDecodeError, lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "no good")),
        (json.JSONDecodeError, lambda: json.JSONDecodeError("no good", "{", 1)),
        (LookupError, lambda: LookupError(threading.Lock())),
    ],
)
def test_an_error_keeps_its_type_place_traceback_and_index(anywhere, kind, make_error):
    text = printed(error_of_third_batch(failing_at_five(make_error), kind, **anywhere))
    assert "the sample at index 5" in text
    assert "in read_sample\n" in text


def test_the_message_itself_tells_the_whole_story(workers):
    error = error_of_third_batch(failing_at_five(lambda: ValueError("bad")), ValueError, **workers)
    assert str(error).startswith("bad\n\nRaised while loading the sample at index 5 for batch 2")
    assert "raise make_error()" in str(error)


def test_an_error_in_a_subset_names_both_indices(anywhere):
    dataset = Subset(Subset(failing_at_five(ValueError), [7, 6, 5]), [0, 2])
    with pytest.raises(ValueError, match=r"index 1 of a Subset \(index 5 of its Computed\)"):
        list(ZmqLoader(dataset, 2, **anywhere))


def test_the_message_of_sys_exit_is_printed(capfd):
    with pytest.raises(PoolError, match="exited with code 1"):
        list(ZmqLoader(Computed(1, lambda _: sys.exit("cannot read x.jpg")), num_workers=1))
    assert "cannot read x.jpg" in capfd.readouterr().err


def test_an_error_keeps_its_attributes():
    dataset = failing_at_five(lambda: Particular("x.csv", line=7))
    error = error_of_third_batch(dataset, Particular, num_workers=1)
    assert (str(error).splitlines()[0], error.line) == ("bad x.csv", 7)
    dataset = failing_at_five(lambda: OSError(errno.EACCES, "denied", "x.jpg"))
    error = error_of_third_batch(dataset, PermissionError, num_workers=1)
    assert (error.errno, error.filename) == (errno.EACCES, "x.jpg")


def test_an_error_class_need_not_be_importable(workers):
    class Local(Exception):
        pass

    error_of_third_batch(failing_at_five(Local), Local, **workers)


def test_an_error_class_that_only_the_worker_has_arrives_as_its_base(workers):
    dataset = failing_at_five(lambda: type("WorkersOwn", (ValueError,), {})("no good"))
    assert "WorkersOwn: no good" in str(error_of_third_batch(dataset, ValueError, **workers))


def test_stop_iteration_does_not_end_the_epoch_silently(anywhere):
    error = error_of_third_batch(failing_at_five(StopIteration), RuntimeError, **anywhere)
    assert "raised StopIteration" in str(error)


def test_a_collation_error_names_the_samples(anywhere):
    dataset = Computed(8, lambda index: np.zeros(2) if index == 5 else np.array(index))
    error = error_of_third_batch(dataset, RuntimeError, **anywhere)
    assert "stack expects" in str(error)
    assert "collating the samples at indices [4, 5]" in str(error)


def test_a_batch_that_cannot_be_sent_is_an_error(workers):
    with pytest.raises(TypeError, match="sending the samples at indices"):
        list(ZmqLoader(range(2), collate_fn=lambda _: threading.Lock(), **workers))


def test_an_error_in_worker_init_fn_is_reported(workers):
    with pytest.raises(ZeroDivisionError, match="running worker_init_fn"):
        list(ZmqLoader(range(2), worker_init_fn=lambda _: 1 / 0, **workers))


def test_a_samplers_error_comes_in_its_place(anywhere):
    def sampler():
        yield 0
        raise ValueError("sampler broke")

    batches = iter(ZmqLoader(range(2), None, sampler=sampler(), **anywhere))
    assert next(batches) == 0
    with pytest.raises(ValueError, match="sampler broke"):
        next(batches)


def test_a_worker_that_dies_once_changes_no_batch(workers, tmp_path):
    steady = draws(20)

    def die_once(index):
        if index == 9 and first_time(tmp_path / "died"):
            os.kill(os.getpid(), signal.SIGKILL)
        return steady[index]

    def epoch(dataset, **arguments):
        return list(ZmqLoader(dataset, 2, generator=torch.Generator().manual_seed(0), **arguments))

    assert_same(epoch(Computed(20, die_once), **workers), epoch(steady))
    assert (tmp_path / "died").exists()


def test_a_sample_that_kills_every_worker_is_reported(workers):
    dataset = Computed(8, lambda index: os._exit(3) if index == 5 else index)
    message = str(error_of_third_batch(dataset, PoolError, **workers))
    assert "indices [4, 5]" in message
    assert "exited with code 3 while loading the sample at index 5" in message


def test_workers_that_cannot_start_are_reported(monkeypatch):
    monkeypatch.setattr(Worker, "run", lambda _: os._exit(9))
    with pytest.raises(PoolError, match="exited with code 9"):
        list(ZmqLoader(range(4), num_workers=1))


def test_a_timeout_says_what_it_waited_for_and_the_epoch_can_go_on(workers, tmp_path):
    dataset = Computed(3, lambda index: block_until(tmp_path / "gate") or index)
    batches = iter(ZmqLoader(dataset, timeout=0.2, **workers))
    with pytest.raises(ZmqLoaderError, match=r"timed out after 0.2 seconds, waiting for batch 0"):
        next(batches)
    (tmp_path / "gate").touch()
    batches._epoch._timeout = 60
    assert [int(batch) for batch in batches] == [0, 1, 2]


def test_a_long_wait_is_logged(tmp_path, monkeypatch, caplog):
    def open_gate(_record):
        (tmp_path / "gate").touch()
        return True

    monkeypatch.setattr(engine, "LONG_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(engine, "LOG_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(logging.getLogger("zmqloader"), "filters", [open_gate])
    list(ZmqLoader(Computed(1, lambda i: block_until(tmp_path / "gate") or i), num_workers=1))
    assert "for batch 0 (the samples at indices [0]) from a local worker" in caplog.text
