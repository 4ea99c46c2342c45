"""The interface of release 0.1.0 may grow, but nothing in it may go or change."""

import json
import sys
from pathlib import Path

import pytest
from released_datasets import Draws
from released_interface import (
    describe_python,
    keeps_signature,
    key_paths,
    parameters_of,
)
from released_scenarios import STORE, recorded, run
from support import cli, environment
from support import run as run_command

from zmqloader import ShardSampler, StoreDataset, ZmqLoader

COMMANDS = recorded("commands.json")


def test_public_names_and_signatures_remain():
    released, now = recorded("python.json"), describe_python()
    assert sorted(released.keys() - now.keys()) == []
    for name, old in released.items():
        new = now[name]
        are_functions = isinstance(old, list) and isinstance(new, list)
        assert keeps_signature(old, new) if are_functions else new == old, (name, old, new)


@pytest.mark.parametrize(
    ("function", "is_kept"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, new=0, *, newer=0, c=2, **more: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, new=0, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, new: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
    ],
)
def test_only_optional_parameters_may_be_added(function, is_kept):
    assert (
        keeps_signature(parameters_of(lambda a, b=1, *, c=2: 0), parameters_of(function)) == is_kept
    )


@pytest.fixture(scope="module")
def commands():
    """From a new process: click keeps the help flags of a command's first use, by any test."""
    code = "import json, released_interface as r; print(json.dumps(r.describe_commands()))"
    return json.loads(run_command([sys.executable, "-c", code], cwd=Path(__file__).parent).stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_keep_their_arguments_and_flags(commands, command):
    released, now = COMMANDS[command], commands[command]
    assert sorted(released.keys() - now.keys()) == []
    for name, old in released.items():
        new = now[name]
        if new["choices"]:
            new = {**new, "choices": [one for one in old["choices"] if one in new["choices"]]}
        assert {**new, "required": new["required"] or old["required"]} == old, name
    assert [name for name in now.keys() - released.keys() if now[name]["required"]] == []


def test_instances_keep_their_public_attributes():
    options = {
        "pools": (), "key_file": "key", "device": None, "seeding": "worker", "check_finite": True,
        "encrypt": True, "pool_timeout": 3, "hang_timeout": 4, "on_error": "replace",
        "max_replaced": 0.5,
    }  # fmt: skip
    loader = ZmqLoader(Draws(), **options)
    assert {name: getattr(loader, name) for name in options} == options
    options = {"shuffle": False, "seed": 3, "even": False, "block_size": 4, "open_blocks": 5}
    sampler = ShardSampler(range(9), **options)
    assert {name: getattr(sampler, name) for name in options} == options
    assert (sampler.dataset, sampler.epoch, sampler.drop_last) == (range(9), 0, False)
    assert StoreDataset(STORE, transform=len).transform is len


def test_stats_keep_the_names_of_their_stages_and_sources():
    loader = ZmqLoader(Draws(), 4)
    run(loader)
    stats, released = loader.stats(), recorded("pickles.json")["stats"]
    assert stats.stages.keys() >= released["stages"].keys()
    assert stats.sources.keys() == released["sources"].keys()


def test_info_keeps_its_json_keys():
    report = json.loads(cli("info", STORE, "--json").stdout)
    assert key_paths(report) >= set(recorded("reports.json")["info"])


def test_zmqloader_install_is_set_and_read():
    code = "import os, sys; print(os.getenv('ZMQLOADER_INSTALL'), 'zmqloader' in sys.modules)"
    show = "import os; print(os.environ['ZMQLOADER_INSTALL'], os.environ['PYTHONPATH'])"
    printed = cli("run", "--seeding", "batch", sys.executable, "-c", show).stdout
    seeding, path = printed.strip().split(" ", 1)
    assert seeding == "batch"
    child = environment(PYTHONPATH=path, ZMQLOADER_INSTALL="worker")
    assert run_command([sys.executable, "-c", code], env=child).stdout == "worker True\n"


def test_warnings_go_to_the_logger_named_zmqloader(caplog):
    run(ZmqLoader(Draws(failing=(1,)), 4, on_error="replace"), epochs=1)
    assert [record.name for record in caplog.records] == ["zmqloader"]
