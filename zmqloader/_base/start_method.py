"""Tells a start method that the user has chosen from multiprocessing's own default.

Any use of multiprocessing, even a lock in tqdm, settles on the default. From Python 3.14 that is
"forkserver" on Linux, and it is recorded just as if the user had asked for it.
"""

import copy
import sys
from typing import Any


def mark_default() -> None:
    """Make the default context an object of its own, which `set_start_method` never gives.

    A choice of "forkserver" that was made before this call is taken for the default.
    """
    if sys.version_info < (3, 14):
        return
    import multiprocessing.context

    holder: Any = multiprocessing.context._default_context
    default = holder._default_context
    if default.get_start_method() == "forkserver":
        holder._default_context = copy.copy(default)
        if holder._actual_context is default:
            holder._actual_context = holder._default_context


def chosen_start_method() -> str | None:
    """Return the method that `multiprocessing.set_start_method` has chosen, if it is known."""
    import multiprocessing.context

    method = multiprocessing.get_start_method(allow_none=True)
    holder: Any = multiprocessing.context._default_context
    is_default = method == "forkserver" and holder._actual_context is holder._default_context
    return None if is_default else method
