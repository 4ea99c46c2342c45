"""This module reads and creates key files, which hold the secret of a trainer and its pools."""

import os
import secrets
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from zmqloader._base.errors import ZmqLoaderError
from zmqloader._base.files import open_to_read

_SHORTEST_KEY = 32


@dataclass(frozen=True)
class Key:
    """A key's secret bytes, with where they came from so that an error can name the key."""

    secret: bytes = field(repr=False)
    origin: str  # follows the words "the key", as in "in /home/me/team.key"


def load_key(key_file: str | os.PathLike[str] | None) -> Key:
    """Read the key from `key_file`, or else from $ZMQLOADER_KEY_FILE, or else the default file.

    Only the default file is created if it does not exist.
    """
    named = key_file or os.environ.get("ZMQLOADER_KEY_FILE")
    if named:
        path = Path(named).expanduser()
    else:
        path = Path(
            os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "zmqloader", "key"
        )
        if not os.path.exists(path):
            create_key_file(path)
    try:
        with open(path, "rb", opener=open_to_read) as file:
            secret = file.read().strip()
    except FileNotFoundError:
        raise ZmqLoaderError(
            f"the key file {path} does not exist. Copy the one that the other side uses, "
            f"or make one with `zmqloader keygen {path}`."
        ) from None
    except OSError as error:
        raise ZmqLoaderError(f"cannot read the key file {path}: {error.strerror}") from None
    if len(secret) < _SHORTEST_KEY:
        raise ZmqLoaderError(
            f"the key in {path} is shorter than {_SHORTEST_KEY} characters. "
            "Make one with `zmqloader keygen FILE`."
        )
    return Key(secret, f"in {path}")


def create_key_file(path: Path) -> bool:
    """Write a new key with mode 0600. Return False, and change nothing, if the file exists."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Ranks that start together all try to create the default file. Exactly one of them gives
        # that name to a finished file, and so none can read half a key.
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".key-")
        try:
            with open(descriptor, "wb") as file:
                file.write(secrets.token_hex(32).encode() + b"\n")
                file.flush()
                os.fsync(descriptor)
            return _name_if_free(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise ZmqLoaderError(
            f"cannot write the key file {path}: {error}. "
            "The key can be kept anywhere, and named in ZMQLOADER_KEY_FILE."
        ) from None


def _name_if_free(draft: str, path: Path) -> bool:
    try:
        if sys.platform == "win32":
            os.rename(draft, path)  # There it never replaces a file.
        else:
            _link_or_rename(draft, path)
    except FileExistsError:
        return False
    return True


def _link_or_rename(draft: str, path: Path) -> None:
    try:
        os.link(draft, path)
    except FileExistsError:
        raise
    except OSError:  # The file system has no hard links.
        from filelock import FileLock

        with FileLock(path.with_name(f".{path.name}.lock")):
            if os.path.lexists(path):
                raise FileExistsError from None
            os.rename(draft, path)
