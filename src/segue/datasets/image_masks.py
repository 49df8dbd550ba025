"""Images with their masks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

from segue.datasets.images import Size, as_pair, images_in, read_image, to_bytes
from segue.errors import InputError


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

    @staticmethod
    def reader(size: Size | None = None, mode: str = "RGB") -> Callable[[Any], Tensor]:
        return partial(_read, size=as_pair(size), mode=mode)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        from torchvision.tv_tensors import Mask

        image = read_image(self.files[index], self.mode)
        with Image.open(self.masks[index]) as mask:
            if mask.size != image.size:
                raise InputError(f"its mask {self.masks[index]} is {mask.size}, and the image is {image.size}")
            values = np.atleast_3d(
                np.asarray(mask.resize((self.size or mask.size[::-1])[::-1], Image.Resampling.NEAREST))
            )
        if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
            raise InputError(f"the mask {self.masks[index]} holds colours, and not class numbers")
        numbers = torch.from_numpy(values[..., 0].astype(np.int64))
        if len(self.classes) == 2 and mask.mode != "P" and not (numbers == 1).any():
            numbers = numbers.where(numbers != 255, 1)
        return _read(image, self.size, self.mode), Mask(numbers)


def _read(source: Any, size: tuple[int, int] | None, mode: str) -> Tensor:
    image = read_image(source, mode)
    return to_bytes(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image) / 255
