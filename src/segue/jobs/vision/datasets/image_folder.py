"""Images in one folder per class."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from segue.errors import InputError, suggest
from segue.jobs.vision.images import CLUTTER, Size, as_pair, images_in, normal, read_bytes


class ImageFolder(Dataset[tuple[Tensor, int]]):
    """`root/<class>/**/<image>`, as (image from 0 to 1, class number).

    `size` scales each image to cover that size, and crops the middle. `cache` keeps the decoded images, which must
    then be of one size, in memory that the workers share.
    """

    incidental = ("cache",)

    def __init__(
        self,
        root: Path,
        size: Size | None = None,
        mode: Literal["RGB", "L"] = "RGB",
        cache: bool = False,
    ) -> None:
        root = Path(root)
        if not root.is_dir():
            beside = [each.name for each in root.parent.glob("*") if each.is_dir()]
            raise InputError(f"{root} is not a folder.{suggest(root.name, beside)}")
        self.size, self.mode = as_pair(size), mode
        folders = sorted((normal(each.name), each) for each in root.iterdir() if each.is_dir())
        found = [(name, images_in(folder)) for name, folder in folders if not name.startswith(CLUTTER)]
        self.files = [file for _, files in found for file in files]
        if not self.files:
            raise InputError(f"{root} has no images in class folders, as in {root / 'cat' / '1.jpg'}")
        self._names = [name for name, files in found for _ in files]
        self.use_classes(sorted(set(self._names)))
        self._cache: Tensor | None = None
        if cache:
            shape = (len(mode), *self.size) if self.size else self._decode(0).shape
            self._cache = torch.empty((len(self.files), *shape), dtype=torch.uint8).share_memory_()
            self._cached = torch.zeros(len(self.files), dtype=torch.bool).share_memory_()

    @staticmethod
    def reader(size: Size | None = None, mode: str = "RGB") -> Callable[[Any], Tensor]:
        return lambda source: read_bytes(source, as_pair(size), mode) / 255

    def use_classes(self, classes: list[str]) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        self.classes, self.targets = classes, np.array([numbers[name] for name in self._names])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        pixels = self._decode(index) if self._cache is None else self._from_cache(np.array([index]))[0]
        return pixels / 255, int(self.targets[index])

    def get_batch(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        if self._cache is None:
            pixels = torch.from_numpy(np.stack([self._decode(index) for index in indices]))
        else:
            pixels = self._from_cache(indices)
        return pixels.contiguous() / 255, torch.from_numpy(self.targets[indices])

    def _from_cache(self, indices: np.ndarray) -> Tensor:
        assert self._cache is not None
        for index in indices[~self._cached.numpy()[indices]]:
            pixels = self._decode(index)
            if pixels.shape != self._cache.shape[1:]:
                raise InputError("the images differ in size, so `cache` needs a `size`")
            self._cache[index], self._cached[index] = pixels, True
        return self._cache.index_select(0, torch.from_numpy(indices))

    def _decode(self, index: int) -> Tensor:
        return read_bytes(self.files[index], self.size, self.mode)
