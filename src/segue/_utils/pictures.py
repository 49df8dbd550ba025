"""Tensors as pictures."""

import colorsys
import math
from collections.abc import Sequence
from itertools import chain

from PIL import Image, ImageDraw
from torch import Tensor

from segue._utils import trees

_BACKGROUND = "#f4f4f4"
_MARGIN = 2
_LINE_HEIGHT = 13


def _distinct_colour(index: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep the hues of neighbouring numbers far apart.
    hue = 0.618034 * index % 1
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.75, 1))


PALETTE = [(0, 0, 0), *map(_distinct_colour, range(254)), (255, 255, 255)]
"""A colour for each class number. The first is black and the last white, as background and ignored pixels often are."""


def to_images(tensors: Sequence[Tensor]) -> list[Image.Image]:
    """An RGB image for each tensor of shape (channels, height, width).

    Values outside 0 to 1, as normalised images have, are scaled into that range, by the same amount in all images.
    """
    values = [tensor.detach().cpu().float().nan_to_num(0, 0, 0) for tensor in tensors]
    low = min(0.0, *(float(tensor.min()) for tensor in values))
    high = max(1.0, *(float(tensor.max()) for tensor in values))
    images = []
    for tensor in values:
        scaled = ((tensor - low) / (high - low) * 255).round().byte()
        pixels = scaled.expand(3, -1, -1).permute(1, 2, 0).contiguous()
        images.append(Image.fromarray(pixels.numpy()))
    return images


def batch_to_images(batch: object, count: int) -> list[Image.Image]:
    """The first images of a batch, or the middle frames of its clips. Empty if the batch holds neither.

    Args:
        batch: Its first tensor of four or five dimensions is drawn, if that has one or three channels.
        count: At most this many images are made.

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
    """An image whose pixels are a mask's class numbers.

    With up to 256 classes, a palette gives each class a colour, and negative numbers become 255, which is white. With
    more, the image is 16-bit greyscale.

    Args:
        mask: Class numbers, of shape (height, width).

    Example:
        >>> import torch
        >>> image = mask_to_image(torch.tensor([[0, 7, -1]]))
        >>> [image.getpixel((x, 0)) for x in range(3)]
        [0, 7, 255]
    """
    if mask.max() > 255:
        return Image.fromarray(mask.cpu().numpy().astype("uint16"))
    image = Image.fromarray(mask.where(mask >= 0, 255).byte().cpu().numpy())
    image.putpalette(list(chain.from_iterable(PALETTE)))
    return image


def grid(
    images: Sequence[Image.Image], columns: int | None = None, captions: Sequence[tuple[str, str]] = (), side: int = 96
) -> Image.Image:
    """One picture that shows the images in rows and columns.

    Args:
        images: At least one image.
        columns: How many images go in a row. By default the grid is about square.
        captions: For each image, the text to write below it and that text's colour.
        side: The longest side among the images is scaled to this many pixels, and all others by the same factor.

    Example:
        >>> images = [Image.new("RGB", (8, 8), colour) for colour in ("red", "green", "blue")]
        >>> grid(images, columns=3, side=46).size
        (150, 50)
    """
    columns = columns or math.ceil(math.sqrt(len(images)))
    zoom = side / max(max(image.size) for image in images)
    images = [_zoomed(image, zoom) for image in images]

    caption_lines = max((text.count("\n") + 1 for text, _ in captions), default=0)
    caption_height = _LINE_HEIGHT * caption_lines
    cell_width = max(image.width for image in images) + 2 * _MARGIN
    cell_height = max(image.height for image in images) + 2 * _MARGIN + caption_height
    caption_corner = (_MARGIN, cell_height - caption_height - _MARGIN)

    rows = math.ceil(len(images) / columns)
    sheet = Image.new("RGB", (columns * cell_width, rows * cell_height), _BACKGROUND)
    for index, image in enumerate(images):
        cell = Image.new("RGB", (cell_width, cell_height), _BACKGROUND)
        cell.paste(image, (_MARGIN, _MARGIN))
        if captions:
            ImageDraw.Draw(cell).text(caption_corner, *captions[index], spacing=2)
        row, column = divmod(index, columns)
        sheet.paste(cell, (column * cell_width, row * cell_height))
    return sheet


def _zoomed(image: Image.Image, zoom: float) -> Image.Image:
    resampling = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX
    size = [max(round(zoom * length), 1) for length in image.size]
    return image.convert("RGB").resize(size, resampling)
