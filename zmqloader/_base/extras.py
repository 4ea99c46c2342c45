"""Imports a library that only one of the package's extras installs."""

import sys
from importlib import import_module
from typing import Any

from zmqloader._base.errors import StoreUnavailable


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Return the module, or raise an error that gives the command to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise StoreUnavailable(
            f"{purpose} needs the {extra} extra ({error}). Install it for {sys.executable} with: "
            f"pip install 'zmqloader[{extra}]'"
        ) from None
