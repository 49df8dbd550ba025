"""Images with their masks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

from segue.errors import InputError
from segue.jobs.vision.images import Size, as_pair, images_in, read_image, to_bytes


class ImageMasks(Dataset[tuple[Tensor, Tensor]]):
    """Each image in `images`, with the file of the same name but for its extension in `masks`.

    A mask's pixels, or its palette's indices, are class numbers. With two classes, black and white will do. `size`
    stretches both. torchvision's transforms and the built-in batch transforms move the two together.
    """

    def __init__(
        self,
        images: Path,
        masks: Path,
        classes: list[str] | PositiveInt,
        size: Size | None = None,
        mode: Literal["RGB", "L"] = "RGB",
    ) -> None:
        self.classes = [str(number) for number in range(classes)] if isinstance(classes, int) else classes
        self.files, self.size, self.mode = images_in(Path(images)), as_pair(size), mode
        if not self.files:
            raise InputError(f"there are no images in {images}")
        by_name = {Path(file).relative_to(masks).with_suffix(""): file for file in images_in(Path(masks))}
        self.masks = [by_name.get(Path(file).relative_to(images).with_suffix(""), "") for file in self.files]
        if lacking := [file for file, mask in zip(self.files, self.masks, strict=True) if not mask]:
            raise InputError(f"{masks} has no mask for {len(lacking)} of the images, such as {lacking[0]}")

        probed = self.masks[:: max(len(self.masks) // 32, 1)] if len(self.classes) == 2 else []
        self._black_and_white = bool(probed) and not any(_has_class_one(_mask_values(file)) for file in probed)

    @staticmethod
    def reader(size: Size | None = None, mode: str = "RGB") -> Callable[[Any], Tensor]:
        return partial(_read, size=as_pair(size), mode=mode)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        from torchvision.tv_tensors import Mask

        image, values = read_image(self.files[index], self.mode), _mask_values(self.masks[index])
        if values.shape[::-1] != image.size:
            raise InputError(f"its mask {self.masks[index]} is {values.shape[::-1]}, and the image is {image.size}")
        if self._black_and_white:
            if _has_class_one(values):
                raise InputError(f"the mask {self.masks[index]} has class numbers, and others are black and white")
            values = values > 127
        if self.size:
            rows, columns = (
                (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(self.size, values.shape, strict=True)
            )
            values = values[rows[:, None], columns]
        return _read(image, self.size, self.mode), Mask(torch.from_numpy(values.astype(np.int64)))


def _mask_values(file: str) -> np.ndarray:
    with Image.open(file) as mask:
        values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(mask)))
    if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
        raise InputError(f"the mask {file} holds colours, and not class numbers")
    return values[..., 0]


def _has_class_one(values: np.ndarray) -> bool:
    """As opposed to the greys at the edges of a white shape."""
    return bool((values == 1).any() and np.isin(values, (0, 1, 255)).all())


def _read(source: Any, size: tuple[int, int] | None, mode: str) -> Tensor:
    image = read_image(source, mode)
    return to_bytes(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image) / 255
