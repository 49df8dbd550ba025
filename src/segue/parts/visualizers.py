"""Predictions beside the truth. A batch that does not hold pictures is not drawn."""

from typing import Any

from PIL import Image
from pydantic import PositiveInt
from torch import Tensor

from segue._utils import pictures, trees
from segue.engine.context import Context


def labels(batch: Any, outputs: Any, ctx: Context, count: PositiveInt = 16) -> Image.Image | None:
    """Images, or the middle frames of clips, each with its predicted class and, where that is wrong, the true one."""
    images, (scores, targets) = _images(batch, count), outputs
    if not images or scores.ndim != 2 or scores.shape[1] < 2 or targets.ndim != 1:
        return None
    names = dict(enumerate(ctx.classes or ()))
    captions = [
        (f"{names.get(guess, guess)}", "darkgreen")
        if guess == truth
        else (f"{names.get(guess, guess)}\ntrue: {names.get(truth, truth)}", "firebrick")
        for guess, truth in zip(scores.argmax(1).tolist(), targets.tolist(), strict=True)
    ]
    return pictures.grid(images, min(len(images), 8), captions[:count])


def _images(batch: Any, count: int) -> list[Image.Image]:
    inputs: Tensor | None = next((each for each in trees.tensors(batch) if each.ndim in (4, 5)), None)
    if inputs is None or inputs.shape[1] not in (1, 3):
        return []
    return pictures.to_images(list(inputs[:count] if inputs.ndim == 4 else inputs[:count, :, inputs.shape[2] // 2]))
