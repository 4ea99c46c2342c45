"""This module tells whether a key of a dict of generators is the id of the process.

Such a key differs between workers, so it cannot be part of a generator's name. The key's value does
not settle it, because a label or an index may equal the id. In a container, both are often 1.
"""

import dis
import functools
import os
import re
import types
from collections.abc import Container

_NAME_OF_AN_ID = re.compile(r"(^|_|get)pid$")
# In `self.rngs.get(mp.current_process().pid)`, the dict is this many names before the id.
_NAMES_BETWEEN = 4
_USES_A_NAME = {*dis.hasname, *dis.haslocal, *dis.hasfree}
# A dict by process id has the keys of one process, and of those that it got the dataset from.
_MOST_PROCESSES = 4
_LARGEST_LIKELY_LABEL = 1000


def is_process_id(key: int, path: str, key_count: int, keyed_by_id: Container[str]) -> bool:
    """`path` is that of the dict, and `keyed_by_id` has results of `names_keyed_by_id`."""
    if key != os.getpid() or key_count > _MOST_PROCESSES:
        return False
    return path.rpartition(".")[2] in keyed_by_id or key > _LARGEST_LIKELY_LABEL


@functools.lru_cache(maxsize=4096)
def names_keyed_by_id(code: types.CodeType) -> set[str]:
    """Return the names that come just before a process id in the code, as `rngs` in `rngs[pid]`."""
    if not any(map(_NAME_OF_AN_ID.search, code.co_names + code.co_varnames)):
        return set()
    uses = [
        (name, step.opname.startswith("STORE"))
        for step in dis.get_instructions(code)
        if step.opcode in _USES_A_NAME
        for name in (step.argval if type(step.argval) is tuple else [step.argval])
    ]
    found: set[str] = set()
    copies: set[str] = set()  # the variables that an id has been assigned to
    for at, (name, _) in enumerate(uses):
        if name in copies or _NAME_OF_AN_ID.search(name):
            found.update(before for before, _ in uses[max(0, at - _NAMES_BETWEEN) : at])
            copies.update(after for after, is_store in uses[at + 1 : at + 2] if is_store)
    return found
