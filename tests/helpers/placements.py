"""The fixtures that say where a loader's workers run.

`make gpu-report` loads them in place of conftest.py, so they need no package of the dev extra but
pytest.
"""

import pytest
from support import Pool


@pytest.fixture(scope="session", autouse=True)
def private_default_key(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.delenv("ZMQLOADER_KEY_FILE", raising=False)
        patch.delenv("RANK", raising=False)
        yield


@pytest.fixture(scope="session")
def pool(tmp_path_factory, private_default_key):
    """Shared by the tests that do it no harm."""
    running = Pool(tmp_path_factory.mktemp("pool") / "log")
    yield running
    running.stop()


def _placement(request):
    arguments = {"num_workers": 2 if request.param in ("local", "both") else 0}
    if request.param == "spawn":
        arguments.update(num_workers=2, multiprocessing_context="spawn")
    if request.param in ("pool", "both"):
        arguments["pools"] = [request.getfixturevalue("pool").address]
    return arguments


@pytest.fixture(params=["local", "pool"])
def workers(request):
    """ZmqLoader arguments for two workers."""
    return _placement(request)


@pytest.fixture(params=["in-process", "local", "pool", "both"])
def anywhere(request):
    return _placement(request)


@pytest.fixture(params=["in-process", "local", "spawn", "pool"])
def any_copy(request):
    """Each way in which a dataset can get to where it is read. Spawning torch takes seconds."""
    return _placement(request)
