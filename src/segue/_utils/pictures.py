"""Tensors as pictures."""

import colorsys
import math
from collections.abc import Sequence

from PIL import Image, ImageDraw
from torch import Tensor

from segue._utils import trees

PALETTE = [
    (0, 0, 0),
    *(tuple(round(255 * part) for part in colorsys.hsv_to_rgb(0.618034 * index % 1, 0.75, 1)) for index in range(254)),
    (255, 255, 255),
]
"""A colour for each class number. The first is black and the last white, as background and ignored pixels often are."""


def to_images(tensors: Sequence[Tensor]) -> list[Image.Image]:
    """From (channels, height, width). Normalised images are brought to the screen's range, all by the same amount."""
    values = [tensor.detach().cpu().float().nan_to_num(0, 0, 0) for tensor in tensors]
    low = min(0.0, *(float(each.min()) for each in values))
    high = max(1.0, *(float(each.max()) for each in values))
    scaled = [((each - low) / (high - low) * 255).round().byte().expand(3, -1, -1) for each in values]
    return [Image.fromarray(each.permute(1, 2, 0).contiguous().numpy()) for each in scaled]


def batch_to_images(batch: object, count: int) -> list[Image.Image]:
    """The first images of a batch, or the middle frames of its clips. Empty if the batch holds neither.

    Args:
        batch: Its first tensor of four or five dimensions is drawn, if that has one or three channels.
        count: At most this many.

    Example:
        >>> import torch
        >>> [image.size for image in batch_to_images((torch.rand(4, 3, 8, 6), torch.zeros(4)), 2)]
        [(6, 8), (6, 8)]
    """
    inputs = next((tensor for tensor in trees.tensors(batch) if tensor.ndim in (4, 5)), None)
    if inputs is None or inputs.shape[1] not in (1, 3):
        return []
    if inputs.ndim == 5:
        inputs = inputs[:, :, inputs.shape[2] // 2]
    return to_images(list(inputs[:count]))


def mask_to_image(mask: Tensor) -> Image.Image:
    """Its pixels are the class numbers. Up to 256 classes, a palette colours them."""
    if mask.max() > 255:
        return Image.fromarray(mask.cpu().numpy().astype("uint16"))
    image = Image.fromarray(mask.where(mask >= 0, 255).byte().cpu().numpy())
    image.putpalette([part for colour in PALETTE for part in colour])
    return image


def grid(
    images: Sequence[Image.Image], columns: int | None = None, captions: Sequence[tuple[str, str]] = (), side: int = 96
) -> Image.Image:
    """Each image is scaled to a longer side of `side`. A caption is a text and its colour."""
    columns = columns or math.ceil(math.sqrt(len(images)))
    zoom = side / max(max(image.size) for image in images)
    how = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX
    images = [image.convert("RGB").resize([max(round(zoom * n), 1) for n in image.size], how) for image in images]
    below = 13 * max((text.count("\n") + 1 for text, _ in captions), default=0)
    width, height = max(each.width for each in images) + 4, max(each.height for each in images) + 4 + below
    sheet = Image.new("RGB", (columns * width, math.ceil(len(images) / columns) * height), "#f4f4f4")
    for index, image in enumerate(images):
        cell = Image.new("RGB", (width, height), "#f4f4f4")
        cell.paste(image, (2, 2))
        if captions:
            ImageDraw.Draw(cell).text((2, height - below - 2), *captions[index], spacing=2)
        sheet.paste(cell, (index % columns * width, index // columns * height))
    return sheet
