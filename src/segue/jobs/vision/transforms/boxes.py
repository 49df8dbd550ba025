"""Boxes in a batch of images, one for each sample."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Boxes(NamedTuple):
    """Each field has one number per sample, as a share of the image's height or width."""

    top: Tensor
    left: Tensor
    height: Tensor
    width: Tensor


def random_boxes(draws: Tensor, images: Tensor, scale: tuple[float, float], ratio: tuple[float, float]) -> Boxes:
    """Boxes that lie within the images.

    Args:
        draws: At least four uniform numbers for each sample.
        images: Only their height and width are used.
        scale: The range of a box's area, as a share of the image's.
        ratio: The range of a box's width over its height, in pixels. It is drawn log-uniformly.
    """
    area = scale[0] + (scale[1] - scale[0]) * draws[:, 0]
    ratio_in_pixels = ratio[0] * torch.exp(math.log(ratio[1] / ratio[0]) * draws[:, 1])
    image_height, image_width = images.shape[-2:]
    ratio_in_shares = ratio_in_pixels * image_height / image_width
    height = (area / ratio_in_shares).sqrt().clamp(max=1)
    width = (area * ratio_in_shares).sqrt().clamp(max=1)
    top = draws[:, 2] * (1 - height)
    left = draws[:, 3] * (1 - width)
    return Boxes(top, left, height, width)


def box_mask(images: Tensor, boxes: Boxes) -> Tensor:
    """Which pixels have their centre in each sample's box, shaped to broadcast over the images."""
    height, width = images.shape[-2:]
    rows = _span_mask(boxes.top, boxes.height, height, images.device)
    columns = _span_mask(boxes.left, boxes.width, width, images.device)
    mask = rows[:, :, None] & columns[:, None, :]
    inner_axes = [1] * (images.ndim - 3)
    return mask.view(len(mask), *inner_axes, height, width)


def _span_mask(start: Tensor, length: Tensor, pixels: int, device: torch.device) -> Tensor:
    """Which pixels along one axis have their centre in each sample's span."""
    centres = (torch.arange(pixels, device=device) + 0.5) / pixels
    end = start + length
    return (centres >= start[:, None]) & (centres < end[:, None])
