"""Opens and deletes files so that a reader does not stand in a writer's way, even on Windows."""

import os
import secrets
import sys
from pathlib import Path

if sys.platform == "win32":
    import _winapi
    import ctypes
    import msvcrt
    from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

    # `_winapi.CreateFile` of older Pythons cannot open a path that is not ASCII.
    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
    _create_file.restype = HANDLE

_SHARE_ALL = 7  # Others may read, write, and rename or delete.
_OPEN_EXISTING = 3


def open_to_read(path: str | Path, flags: int = os.O_RDONLY) -> int:
    """Return a descriptor of a file, which others may rename or delete while it is open."""
    if sys.platform == "win32":
        path = os.fspath(path)
        handle = _create_file(path, _winapi.GENERIC_READ, _SHARE_ALL, None, _OPEN_EXISTING, 0, None)
        if handle == HANDLE(-1).value:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code).strip(), path, code)
        try:
            return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
        except OSError:
            _winapi.CloseHandle(handle)
            raise
    return os.open(path, flags)


def delete(path: Path, bin_folder: Path) -> None:
    """Delete a file if it exists, so that its name can be used again at once.

    Windows may keep the name until the last reader closes the file. So there the file first gets a
    hidden name in `bin_folder`.
    """
    try:
        if sys.platform == "win32":
            path = path.replace(bin_folder / f".{secrets.token_hex(4)}.removed")
        path.unlink()
    except FileNotFoundError:
        pass
