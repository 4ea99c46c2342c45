"""Imports a library that only one of the package's extras installs, and opens files with PyAV."""

import sys
from importlib import import_module
from typing import IO, Any

from zmqloader._base.errors import StoreUnavailable


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Return the module, or raise an error that gives the command to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise StoreUnavailable(install_advice(purpose, extra, error)) from None


def install_advice(purpose: str, extra: str, error: ImportError) -> str:
    return (
        f"{purpose} needs the {extra} extra ({error}). Install it for {sys.executable} with: "
        f"pip install 'zmqloader[{extra}]'"
    )


def open_container(av: Any, file: IO[bytes]) -> Any:
    """Open a sound or a video with any version of PyAV."""
    # Tags need not be UTF-8. From version 19, PyAV accepts such tags and has no argument for it.
    tags = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    # A playlist could make FFmpeg read other files, so no protocol is allowed.
    return av.open(file, container_options={"protocol_whitelist": "none"}, **tags)
