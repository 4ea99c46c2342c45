"""Defines ImageFolder, which reads a store as torchvision's class of that name reads a folder."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, SupportsIndex

from zmqloader._dataset import StoreDataset
from zmqloader._store.images import open_image
from zmqloader.vision._decode import Raw


class ImageFolder(StoreDataset):
    """Stands in for torchvision's ImageFolder, on a store that was packed from class folders.

    A sample is an RGB PIL image and its label. As in torchvision, EXIF orientation is ignored.

    Args:
        store: The store's folder, or its URL.
        transform: A function that gets the PIL image, and returns what to use.
        target_transform: A function that gets the label, and returns what to use.
    """

    __module__ = "zmqloader.vision"

    def __init__(
        self,
        store: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(store, fields=("image", "label"), decoders={"image": Raw()})
        self.root, self.transform, self.target_transform = store, transform, target_transform
        self._classes = list(self._manifest.classes)
        self.class_to_idx = {name: label for label, name in enumerate(self._classes)}

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of their labels."""
        return self._classes

    @classes.setter
    def classes(self, names: list[str]) -> None:
        self._classes = names

    @cached_property
    def targets(self) -> list[int]:
        """Each sample's label. As in torchvision, changing this list changes no sample."""
        return list(self.column("label").tolist())  # type: ignore[union-attr]

    @cached_property
    def samples(self) -> list[tuple[str, int]]:
        """Each sample's source and label. As in torchvision, the dataset follows this list."""
        return self.imgs

    @cached_property
    def imgs(self) -> list[tuple[str, int]]:
        return list(zip(self._sources, map(int, self.column("label")), strict=True))

    @cached_property
    def _sources(self) -> list[str]:
        return list(map(self.source, range(self._manifest.count)))

    @cached_property
    def _indices(self) -> dict[str, int | None]:
        """The index of each source, or None if several samples have it."""
        indices: dict[str, int | None] = {}
        for index, source in enumerate(self._sources):
            indices[source] = None if source in indices else index
        return indices

    def __len__(self) -> int:
        return self._manifest.count if self._listed is None else len(self._listed)

    def __getitem__(self, index: SupportsIndex) -> tuple[Any, Any]:
        if self._listed is None:
            data, target = self._read(None, index)
        else:
            source, target = self._listed[index]
            data = self._read(None, self._index_of(source, index.__index__()))[0]
        with open_image(data) as file:
            image = file.convert("RGB")
        return (
            image if self.transform is None else self.transform(image),
            target if self.target_transform is None else self.target_transform(target),
        )

    def __add__(self, other: Any) -> Any:
        from torch.utils.data import ConcatDataset

        return ConcatDataset([self, other])  # type: ignore[list-item]

    @property
    def _listed(self) -> list[tuple[str, int]] | None:
        """The list of samples, once the program has had a chance to change it."""
        listed: list[tuple[str, int]] | None = vars(self).get("samples", vars(self).get("imgs"))
        return listed

    def _index_of(self, source: str, place: int) -> int:
        if self._sources[place : place + 1] == [source]:
            return place
        if (index := self._indices.get(source)) is None:
            raise ValueError(f"`samples` names {source}, which is not one sample of {self._name}")
        return index
