"""Defines how a store holds sound, video and instance masks.

A sound or a video is its file, unchanged, with the facts that `pack` found by decoding it once. A
decoder uses those facts to choose its window before it reads any of the file.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from zmqloader._base.slice_file import ReadSlice, SliceFile

MediaKind: TypeAlias = Literal["audio", "video", "frames"]  # "frames" is a row of image files.

_BUFFER_BYTES = 32 << 10


@dataclass(frozen=True)
class Media:
    """A sound or a video. docs/store-format.md lists the `facts` of each kind."""

    kind: MediaKind
    facts: dict[str, Any]
    size: int
    read: ReadSlice

    @classmethod
    def of(cls, kind: MediaKind, facts: dict[str, Any], data: bytes) -> "Media":
        return cls(kind, facts, len(data), data.__getitem__)

    @property
    def data(self) -> bytes:
        return bytes(self.read(slice(0, self.size)))

    @property
    def frames(self) -> int:
        return int(self.facts["frames"])

    def image_file(self, frame: int) -> bytes:
        """Return one frame of the kind "frames"."""
        return bytes(self.read(slice(*self.facts["offsets"][frame : frame + 2])))

    def for_decoder(self) -> bytes | list[bytes]:
        """Return what a user's decoder gets: the file's bytes, or those of each frame."""
        if self.kind == "frames":
            return list(map(self.image_file, range(self.frames)))
        file = MediaFile(self.data)
        file.facts = self.facts
        return file

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield the file. A failed read raises at the end, as C libraries take it for the end."""
        errors: list[BaseException] = []

        def read(span: slice) -> bytes | memoryview:
            try:
                return self.read(span)
            except BaseException as error:
                errors.append(error)
                return b""

        try:
            yield io.BufferedReader(SliceFile(self.size, read), _BUFFER_BYTES)
        finally:
            if errors:
                raise errors[0] from None


class MediaFile(bytes):
    """A file's bytes with its facts, so that our decoders stay quick inside a user's."""

    facts: dict[str, Any]


class MediaDecoder:
    """The base class of the decoders that take a Media, and read only what they need of it."""


@dataclass(frozen=True)
class BitMasks:
    """Masks of 0 and 1, which are stored as compressed bits, and read as an array of uint8."""

    array: NDArray[np.uint8]
