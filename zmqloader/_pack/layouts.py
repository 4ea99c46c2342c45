"""Tells which layout a path holds."""

from pathlib import Path

from zmqloader._errors import StoreError
from zmqloader._pack.class_folders import class_folders, is_image
from zmqloader._pack.files import list_files
from zmqloader._pack.npz_folder import is_npz, npz_folder
from zmqloader._pack.npz_members import Keys
from zmqloader._pack.npz_rows import npz_rows
from zmqloader._pack.source import Source

_LAYOUTS = "class folders of images, a folder of npz files, or one npz file"


def detect_source(path: Path, keys: Keys | None) -> Source:
    if not path.exists():
        raise StoreError(f"{path} does not exist")
    if not path.is_dir():
        if not is_npz(path.name):
            raise StoreError(f"cannot pack {path}: the source must be {_LAYOUTS}")
        return npz_rows(path, keys)
    files = list_files(path)
    images = sum(map(is_image, files))
    archives = sum(map(is_npz, files))
    if archives > images or (archives and keys):
        return npz_folder(path, files, keys)
    if not images:
        raise StoreError(f"found nothing to pack in {path}: the source must be {_LAYOUTS}")
    if keys:
        raise StoreError(f"--keys chooses arrays from npz files, and {path} holds none")
    if archives == images:
        raise StoreError(
            f"{path} holds as many images as npz files. Pass --keys to pack the npz files, "
            "or move them away to pack the images."
        )
    return class_folders(path, files)
