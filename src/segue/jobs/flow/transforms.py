"""Transforms of one sample that change the flow along with the images, so that it stays true."""

from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch.nn import functional

from segue.jobs.flow.sample import Sample

Probability = Annotated[float, Field(ge=0, le=1)]


def crop(sample: Sample, size: PositiveInt | tuple[PositiveInt, PositiveInt]) -> Sample:
    """Crops a random window. Where it reaches beyond the images, they are black and the flow is unknown.

    Args:
        sample: The images, the flow and the mask of known pixels, which Segue passes.
        size: The window's side, or its height and width.

    Example:
        data:
          train:
            transforms: [{type: flow/crop, size: [320, 448]}]
    """
    images, flow, known = sample
    height, width = (size, size) if isinstance(size, int) else size
    spare_rows = known.shape[0] - height
    spare_columns = known.shape[1] - width
    top = int(torch.randint(max(spare_rows, 0) + 1, ()))
    left = int(torch.randint(max(spare_columns, 0) + 1, ()))
    padding = (-left, left - spare_columns, -top, top - spare_rows)  # Negative padding crops.
    return functional.pad(images, padding), functional.pad(flow, padding), functional.pad(known, padding)


def flip(sample: Sample, horizontal: Probability = 0.5, vertical: Probability = 0.1) -> Sample:
    """Mirrors the images and their flow at random.

    Args:
        sample: The images, the flow and the mask of known pixels, which Segue passes.
        horizontal: The probability of swapping left and right. For disparity, set it to 0.
        vertical: The probability of swapping top and bottom.

    Example:
        data:
          train:
            transforms: [{type: flow/flip, vertical: 0}]
    """
    images, flow, known = sample
    for axis, probability, signs in ((-1, horizontal, [-1, 1]), (-2, vertical, [1, -1])):
        if torch.rand(()) < probability:
            images = images.flip(axis)
            flow = flow.flip(axis) * flow.new_tensor(signs)[:, None, None]
            known = known.flip(axis)
    return images, flow, known


def scale(sample: Sample, low: PositiveFloat = 0.8, high: PositiveFloat = 1.4) -> Sample:
    """Resizes the images and their flow by a random factor, which is uniform on a log scale.

    The flow is taken from the nearest pixel, so that no two motions are blended.

    Args:
        sample: The images, the flow and the mask of known pixels, which Segue passes.
        low: The smallest factor.
        high: The largest factor.

    Example:
        data:
          train:
            transforms: [{type: flow/scale, low: 0.9, high: 1.2}, {type: flow/crop, size: 64}]
    """
    images, flow, known = sample
    factor = low * (high / low) ** float(torch.rand(()))
    size = [max(round(factor * side), 1) for side in known.shape]
    ratios = flow.new_tensor([size[1] / known.shape[1], size[0] / known.shape[0]])
    images = functional.interpolate(images[None], size, mode="bilinear", antialias=True)[0]
    flow_and_mask = torch.cat([flow, known[None]])
    flow_and_mask = functional.interpolate(flow_and_mask[None], size, mode="nearest-exact")[0]
    flow = flow_and_mask[:2] * ratios[:, None, None]
    known = flow_and_mask[2] > 0
    return images, flow, known
