"""benchmarks/streaming.py must not credit a loader for an epoch that it got wrong."""

import importlib

import pytest
from support import ROOT

ROWS = 16


@pytest.fixture
def workload(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("streamers.workload")


def time_epoch(workload, rows):
    batches = [workload.stack_rows(rows[start : start + 4]) for start in range(0, len(rows), 4)]
    return workload.time_epoch(lambda: batches, ROWS, run_length=4)


def test_it_tells_how_well_an_epoch_was_shuffled(workload):
    rows = list(workload.token_rows(ROWS))
    assert time_epoch(workload, rows)["spread"] == 1
    assert time_epoch(workload, [row for n in range(4) for row in rows[n::4]])["spread"] == 4


def test_a_lost_repeated_or_damaged_row_fails_the_run(workload):
    rows = list(workload.token_rows(ROWS))
    for wrong in rows[1:], [*rows[1:], rows[1]]:
        with pytest.raises(AssertionError, match="exactly once"):
            time_epoch(workload, wrong)
    rows[5][500] ^= 1
    with pytest.raises(AssertionError, match=r"rows \[5\] are damaged"):
        time_epoch(workload, rows)
