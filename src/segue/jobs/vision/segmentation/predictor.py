"""The predictor of segmentation."""

from pathlib import Path
from typing import Any

from PIL import Image
from torch.nn import functional

from segue._utils import pictures
from segue.jobs.vision.images import SUFFIXES, read_image
from segue.parts.predictors import Results, _named, _probabilities


def masks(run: Any, sources: list[Any]) -> Results:
    """A mask whose pixels are class numbers, at the image's own size unless the run crops, and each class's share."""
    names = dict(enumerate(run.classes or ()))
    for source, chances in run.outputs(sources, _probabilities):
        if (
            isinstance(source, Image.Image) or getattr(source, "suffix", "").lower() in SUFFIXES
        ) and not run.preprocessing.crops:
            size = read_image(source).size[::-1]
            scale = min(1, (2**26 / (len(chances) * size[0] * size[1])) ** 0.5)  # A bound on the memory.
            chances = functional.interpolate(chances[None], [round(scale * n) for n in size], mode="bilinear")[0]
            numbers = functional.interpolate(chances.argmax(0)[None, None].float(), size, mode="nearest-exact")[
                0, 0
            ].long()
        else:
            numbers = chances.argmax(0)
        mask = run.keep(pictures.mask_to_image(numbers), f"{source.stem if isinstance(source, Path) else 'mask'}.png")
        shares = numbers.flatten().bincount() / numbers.numel()
        yield _named(source) | {
            "mask": mask,
            "shares": {names.get(i, i): n for i, n in enumerate(shares.tolist()) if n},
        }
