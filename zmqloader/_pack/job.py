"""This module has `PackJob`, which is all that one `zmqloader pack` command is to write."""

from dataclasses import dataclass
from pathlib import Path

from zmqloader._pack.recode import Recoder
from zmqloader._pack.source import PackOptions, PackSource
from zmqloader._store.manifest import Manifest


@dataclass(frozen=True)
class PackJob:
    """A PackJob is an opened input and its options. It can be sent to the nodes of a cluster."""

    src: Path
    layout: str
    source: PackSource
    options: PackOptions
    skip_bad: bool
    compress: bool
    existing: Manifest | None  # that of the store to which the samples are appended

    def recoder(self) -> Recoder:
        options = self.options
        return Recoder(options.tile, options.max_side, options.quality, options.decoded)
