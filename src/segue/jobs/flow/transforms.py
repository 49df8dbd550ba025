"""Per-sample transforms of (images, flow, known) that keep the flow true."""

from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

Sample = tuple[Tensor, Tensor, Tensor]
Probability = Annotated[float, Field(ge=0, le=1)]


def crop(sample: Sample, size: PositiveInt | tuple[PositiveInt, PositiveInt]) -> Sample:
    """A random window of (height, width). What it has beyond the images is black and unknown."""
    height, width = (size, size) if isinstance(size, int) else size
    spare = sample[2].shape[0] - height, sample[2].shape[1] - width
    top, left = (int(torch.randint(max(each, 0) + 1, ())) for each in spare)
    images, flow, known = (functional.pad(each, (-left, left - spare[1], -top, top - spare[0])) for each in sample)
    return images, flow, known


def flip(sample: Sample, horizontal: Probability = 0.5, vertical: Probability = 0.1) -> Sample:
    """Mirrors with these probabilities. For disparity, set `horizontal` to 0."""
    images, flow, known = sample
    for axis, chance, signs in ((-1, horizontal, [-1, 1]), (-2, vertical, [1, -1])):
        if torch.rand(()) < chance:
            images, flow, known = (
                images.flip(axis),
                flow.flip(axis) * flow.new_tensor(signs)[:, None, None],
                known.flip(axis),
            )
    return images, flow, known


def scale(sample: Sample, low: PositiveFloat = 0.8, high: PositiveFloat = 1.4) -> Sample:
    """Resizes by a random factor. The flow is taken from the nearest pixel, so that no two motions are blended."""
    images, flow, known = sample
    factor = low * (high / low) ** float(torch.rand(()))
    size = [max(round(factor * side), 1) for side in known.shape]
    nearest = functional.interpolate(torch.cat([flow, known[None]])[None], size, mode="nearest-exact")[0]
    ratios = flow.new_tensor([size[1] / known.shape[1], size[0] / known.shape[0]])[:, None, None]
    return (
        functional.interpolate(images[None], size, mode="bilinear", antialias=True)[0],
        nearest[:2] * ratios,
        nearest[2] > 0,
    )
