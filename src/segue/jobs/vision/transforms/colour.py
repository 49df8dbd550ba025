"""Batch transforms that change pixel values."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from segue.data.transforms import Rows
from segue.errors import InputError
from segue.jobs.vision.transforms.geometry import Probability, inside, random_boxes

_LUMA = (0.299, 0.587, 0.114)


class Normalize:
    """Subtracts `mean` and divides by `std`: one number each, or one per channel. Also works on single images."""

    draws = False

    def __init__(self, mean: float | list[float], std: PositiveFloat | list[PositiveFloat]) -> None:
        self.mean, self.std = (torch.tensor(values, dtype=torch.float32).flatten() for values in (mean, std))

    def __call__(self, images: Tensor) -> Tensor:
        if self.mean.device != images.device:
            self.mean, self.std = self.mean.to(images.device), self.std.to(images.device)
        channels = max(len(self.mean), len(self.std))
        if channels == 1:
            return (images - self.mean).div_(self.std)
        trailing = 0 if images.ndim < 3 else max(images.ndim - 2, 2)
        if images.shape[-1 - trailing] != channels:
            raise InputError(f"normalize has {channels} channels, and its input has the shape {tuple(images.shape)}")
        shape = (-1, *[1] * trailing)
        return (images - self.mean.view(shape)).div_(self.std.view(shape))


@dataclass
class ColorJitter:
    """Scales brightness, contrast and saturation by up to these shares, then turns the hue. For images in [0, 1]."""

    brightness: NonNegativeFloat = 0.0
    contrast: NonNegativeFloat = 0.0
    saturation: NonNegativeFloat = 0.0
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0

    def __call__(self, images: Tensor, rows: Rows) -> Tensor:
        draws = (2 * rows.rand(4) - 1).view(len(images), 4, *[1] * (images.ndim - 1)).unbind(1)

        def blend(centre: Tensor | float, amount: float, draw: Tensor) -> Tensor:
            return (centre + (images - centre) * (1 + amount * draw).clamp(min=0)).clamp(0, 1)

        if self.brightness:
            images = blend(0.0, self.brightness, draws[0])
        if self.contrast:
            images = blend(_grey(images).mean(tuple(range(1, images.ndim)), keepdim=True), self.contrast, draws[1])
        if self.saturation:
            images = blend(_grey(images), self.saturation, draws[2])
        if self.hue and images.shape[1] == 3:
            # A rotation about the grey axis of the colour cube.
            angle, mean = 2 * math.pi * self.hue * draws[3], images.mean(1, keepdim=True)
            across = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
            images = (mean + (images - mean) * angle.cos() + across * angle.sin()).clamp(0, 1)
        return images


@dataclass
class RandomErasing:
    """With probability `p`, fills a box that covers a share `scale` of the image with `value`."""

    p: Probability = 0.5
    scale: tuple[Probability, Probability] = (0.02, 0.33)
    ratio: tuple[PositiveFloat, PositiveFloat] = (0.3, 3.3)
    value: float = 0.0

    def __call__(self, images: Tensor, rows: Rows) -> Tensor:
        draws = rows.rand(5)
        top, left, height, width = random_boxes(draws, images, self.scale, self.ratio)
        return images.masked_fill(inside(images, top, left, height * (draws[:, 4] < self.p), width), self.value)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, 1)
    return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue
