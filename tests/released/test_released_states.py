"""States that release 0.1.0 saved still resume, with the same batches and without a warning."""

import base64

import pytest
from released_datasets import Draws
from released_scenarios import RESUMED_OTHERWISE, SAVED, loader_of, recorded, resume

from zmqloader import ZmqLoaderError
from zmqloader._store.records import deserialize

STATES = recorded("states.json.gz")

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


@pytest.mark.parametrize("name", STATES["saved"])
def test_a_state_resumes(name):
    case = STATES["saved"][name]
    assert resume(SAVED[name](), case["state"]) == case["batches"]


@pytest.mark.parametrize("name", STATES["otherwise"])
def test_a_state_resumes_with_other_ranks_or_workers(name):
    saved, make = RESUMED_OTHERWISE[name]
    assert resume(make(), STATES["saved"][saved]["state"]) == STATES["otherwise"][name]


def test_a_state_that_cannot_be_exact_is_still_refused():
    with pytest.raises(ZmqLoaderError, match="cannot resume epoch 1 exactly"):
        loader_of(Draws(), seeding="worker").load_state_dict(STATES["refused"])


def assert_holds(new, old, path):
    """Dicts may have gained keys, and tuples may have grown at their end."""
    if isinstance(old, dict):
        assert sorted(old.keys() - new.keys()) == [], path
        for key in old:
            assert_holds(new[key], old[key], f"{path}.{key}")
    elif isinstance(old, list | tuple):
        assert len(new) >= len(old), path
        for position, item in enumerate(old):
            assert_holds(new[position], item, f"{path}[{position}]")
    else:
        assert repr(new) == repr(old), path


@pytest.mark.parametrize("name", STATES["saved"])
def test_no_field_is_dropped_on_loading(name):
    """A loader ignores a field that it does not know, and some fields matter only rarely."""
    loader, state = SAVED[name](), STATES["saved"][name]["state"]
    loader.load_state_dict(state)
    again = loader.state_dict()
    assert (again["epoch"], again["batches"]) == (state["epoch"], state["batches"])
    assert_holds(
        *(deserialize(base64.b64decode(one["details"])) for one in (again, state)), "details"
    )
