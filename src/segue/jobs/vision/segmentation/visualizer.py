"""Predicted masks beside the true ones."""

from typing import Any

from PIL import Image
from pydantic import PositiveInt

from segue._utils import pictures
from segue.engine.context import Context
from segue.parts.visualizers import _images


def masks(batch: Any, outputs: Any, ctx: Context, count: PositiveInt = 8) -> Image.Image | None:
    """Rows of images, true masks and predicted masks."""
    images, (scores, targets) = _images(batch, count), outputs
    if not images or targets.ndim != 3:
        return None
    drawn = [pictures.mask_to_image(mask) for mask in (*targets[:count], *scores[:count].argmax(1))]
    return pictures.grid([*images, *drawn], len(images))
