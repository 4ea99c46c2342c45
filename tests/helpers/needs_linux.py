"""The tests that are left out on Windows, with the reasons. This module is a pytest plugin.

A name is a folder or a file in tests/, or a file's test. It may have wildcards.
"""

import sys
from fnmatch import fnmatchcase
from pathlib import Path

TESTS = Path(__file__).parent.parent

LEFT_OUT = {
    "URLs do not work on Windows": """
        cloud
    """,
}


def _is_left_out(path, test=None):
    if sys.platform != "win32" or not path.is_relative_to(TESTS):
        return False
    name = path.relative_to(TESTS).as_posix() + (f"::{test}" if test else "")
    return any(fnmatchcase(name, one) for names in LEFT_OUT.values() for one in names.split())


def pytest_ignore_collect(collection_path):
    return _is_left_out(collection_path) or None


def pytest_collection_modifyitems(config, items):
    left_out = {
        item
        for item in items
        if any(_is_left_out(item.path, test) for test in (None, item.originalname, item.name))
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
