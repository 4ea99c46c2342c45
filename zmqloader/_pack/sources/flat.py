"""Images without labels."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from zmqloader._pack.files.images import checked_image
from zmqloader._pack.files.tree import Tree, read_file
from zmqloader._pack.source import PackOptions, PackSource, PendingSample


def flat(tree: Tree, names: list[str], options: PackOptions) -> PackSource:
    def samples(_scratch: object) -> Iterator[PendingSample]:
        return (PendingSample(name, partial(_load, tree.path(name), options)) for name in names)

    return PackSource("images without labels", len(names), samples)


def _load(path: str, options: PackOptions) -> dict[str, Any]:
    return {"image": checked_image(read_file(path), options)}
