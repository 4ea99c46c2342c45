"""This module tells sound and video files by their names, and checks that they can be decoded."""

from collections.abc import Callable, Sequence

from zmqloader._base.errors import StoreError
from zmqloader._base.extras import import_extra
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.source import BadFile
from zmqloader._store.media import Media
from zmqloader.audio import _files as audio_files
from zmqloader.video import _files as video_files

SUFFIXES = {
    "audio": "wav flac mp3 ogg opus m4a aac aif aiff au caf oga sph".split(),
    "video": "mp4 avi mkv webm mov m4v mpg mpeg ts m2ts mts flv wmv 3gp ogv y4m".split(),
}
_KINDS = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes}


def media_kind(name: str) -> str | None:
    """Return "audio" or "video" if the file's extension is that of either."""
    return _KINDS.get(suffix_of(name))


def require_library(kind: str) -> None:
    """Raise the error for a missing extra, before anything is written."""
    if kind in SUFFIXES:
        import_extra("soundfile" if kind == "audio" else "av", kind, f"packing {kind}")


def checked_media(data: bytes, kind: str) -> Media:
    """Decode the file once to check it, and return it with what a decoder needs to know."""
    if not data:
        raise BadFile("it is empty")
    examine = audio_files.examine if kind == "audio" else video_files.examine
    return _checked(lambda: examine(data), f"not readable as {kind}: ")


def checked_frames(files: Sequence[bytes]) -> Media:
    """Return the video whose frames are these images, which have been checked."""
    return _checked(lambda: video_files.join_frames(files), "")


def _checked(make: Callable[[], Media], prefix: str) -> Media:
    try:
        return make()
    except (StoreError, MemoryError):
        raise
    except Exception as error:  # The libraries fail with many types.
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        raise BadFile(f"{prefix}{reason}") from None
