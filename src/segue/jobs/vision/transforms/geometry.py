"""Batch transforms that move pixels, with a draw for each sample. Masks and maps of the image's size move with it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from segue._utils import trees
from segue.data.transforms import Rows
from segue.errors import InputError

Probability = Annotated[float, Field(ge=0, le=1)]
Size = PositiveInt | tuple[PositiveInt, PositiveInt]


@dataclass
class RandomFlip:
    """Mirrors each image with probability `p`."""

    p: Probability = 0.5
    direction: Literal["horizontal", "vertical"] = "horizontal"

    def __call__(self, batch: Any, rows: Rows) -> Any:
        chosen, axis = rows.rand() < self.p, -1 if self.direction == "horizontal" else -2
        return _each_map(batch, lambda maps: torch.where(chosen.view(-1, 1, 1, 1), maps.flip(axis), maps))


@dataclass
class RandomCrop:
    """Pads, then cuts out `size`, which by default is the image's own. Masks are padded with `mask_fill`."""

    size: Size | None = None
    padding: NonNegativeInt = 0
    fill: float = 0.0
    mask_fill: int = -100

    def __call__(self, batch: Any, rows: Rows) -> Any:
        place = rows.rand(2)

        def crop(maps: Tensor) -> Tensor:
            height, width = _pair(self.size or (maps.shape[2], maps.shape[3]))
            fill = self.fill if maps.is_floating_point() or maps.dtype in (torch.uint8, torch.bool) else self.mask_fill
            padded = functional.pad(maps, [self.padding] * 4, value=fill)
            if height > padded.shape[2] or width > padded.shape[3]:
                raise InputError(f"random_crop cannot cut {height} x {width} out of {tuple(padded.shape[2:])}")
            windows = padded.unfold(2, height, 1).unfold(3, width, 1)
            top, left = ((place[:, axis] * windows.shape[2 + axis]).long() for axis in (0, 1))
            return windows[torch.arange(len(maps), device=maps.device), :, top, left]

        return _each_map(batch, crop)


@dataclass
class RandomResizedCrop:
    """Cuts out a share `scale` of the area, with an aspect `ratio`, and resizes it to `size` without antialiasing."""

    size: Size | None = None
    scale: tuple[Probability, Probability] = (0.08, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)

    def __call__(self, batch: Any, rows: Rows) -> Any:
        draws = rows.rand(4)

        def crop(maps: Tensor) -> Tensor:
            top, left, height, width = random_boxes(draws, maps, self.scale, self.ratio)
            zero = torch.zeros_like(top)
            affine = torch.stack([width, zero, 2 * left + width - 1, zero, height, 2 * top + height - 1], 1)
            shape = [*maps.shape[:2], *_pair(self.size or (maps.shape[2], maps.shape[3]))]
            grid = functional.affine_grid(affine.view(-1, 2, 3), shape, align_corners=False)
            mode = "bilinear" if maps.is_floating_point() else "nearest"
            return functional.grid_sample(maps.float(), grid, mode, "border", align_corners=False).to(maps.dtype)

        return _each_map(batch, crop)


def random_boxes(draws: Tensor, images: Tensor, scale: tuple[float, float], ratio: tuple[float, float]) -> list[Tensor]:
    """Top, left, height and width as shares of the image, from four uniform draws per sample."""
    area = scale[0] + (scale[1] - scale[0]) * draws[:, 0]
    aspect = ratio[0] * torch.exp(math.log(ratio[1] / ratio[0]) * draws[:, 1]) * images.shape[-2] / images.shape[-1]
    height, width = (area / aspect).sqrt().clamp(max=1), (area * aspect).sqrt().clamp(max=1)
    return [draws[:, 2] * (1 - height), draws[:, 3] * (1 - width), height, width]


def inside(images: Tensor, top: Tensor, left: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Which pixels have their centre in each sample's box, shaped to broadcast over the images."""

    def span(start: Tensor, length: Tensor, pixels: int) -> Tensor:
        centres = (torch.arange(pixels, device=images.device) + 0.5) / pixels
        return (centres >= start[:, None]) & (centres < (start + length)[:, None])

    mask = span(top, height, images.shape[-2])[:, :, None] & span(left, width, images.shape[-1])[:, None, :]
    return mask.view(len(mask), *[1] * (images.ndim - 3), *mask.shape[1:])


def _pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _each_map(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`change` sees (samples, channels, height, width), whatever lies between the first and the last two axes."""
    size = next((tensor.shape[-2:] for tensor in trees.tensors(batch) if tensor.ndim >= 3), None)
    if size is None:
        raise InputError("this batch transform needs images, and the batch has no tensor with a height and a width")

    def apply(tensor: Tensor) -> Tensor:
        if tensor.ndim < 3 or tensor.shape[-2:] != size:
            return tensor
        changed = change(tensor.reshape(len(tensor), -1, *size))
        return changed.reshape(*tensor.shape[:-2], *changed.shape[-2:])

    return trees.map_tensors(apply, batch)
