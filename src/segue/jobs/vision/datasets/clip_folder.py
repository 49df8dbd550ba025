"""Video clips, as folders of frames."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from segue.errors import InputError
from segue.jobs.vision.datasets.image_folder import ImageFolder
from segue.jobs.vision.images import Size, as_pair, images_in, read_bytes


class ClipFolder(ImageFolder):
    """`root/<class>/<clip>/<frame>`, as (channels, `frames` evenly spaced frames, height, width) and class number."""

    def __init__(self, root: Path, frames: PositiveInt = 8, size: Size | None = None) -> None:
        super().__init__(root, size)
        clips = {str(Path(file).parent): name for file, name in zip(self.files, self._names, strict=True)}
        self.files, self._names, self.frames = list(clips), list(clips.values()), frames
        self.use_classes(self.classes)

    @staticmethod
    def reader(frames: int = 8, size: Size | None = None) -> Callable[[Any], Tensor]:  # type: ignore[override]
        return partial(_read, frames=frames, size=as_pair(size))

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return _read(self.files[index], self.frames, self.size), int(self.targets[index])


def _read(folder: Any, frames: int, size: tuple[int, int] | None) -> Tensor:
    # frame10 comes after frame9.
    files = sorted(images_in(Path(folder)), key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file))
    if not files:
        raise InputError(f"{folder} is not a folder of frames")
    chosen = [files[(2 * index + 1) * len(files) // (2 * frames)] for index in range(frames)]
    return torch.stack([read_bytes(file, size, "RGB") for file in chosen], 1) / 255
