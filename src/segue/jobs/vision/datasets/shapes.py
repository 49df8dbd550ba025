"""Generated data, for trying segmentation and video without a download. A sample is a function of its index."""

from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

_SHAPES = ("disc", "square", "triangle")
_DIRECTIONS = ((1, 0), (0, -1), (0, 1), (-1, 0))
"""A step down and across for each class of `MovingShapes`."""


class _Generated(Dataset[tuple[Tensor, Tensor]]):
    """What the two datasets share. Places and lengths are shares of the image's side."""

    def __init__(self, split: Literal["train", "test"], samples: int, size: int) -> None:
        self.split = split
        self.samples = samples
        self.size = size

    def __len__(self) -> int:
        return self.samples

    def _generator_for(self, index: int) -> np.random.Generator:
        index = range(self.samples)[index]  # This resolves a negative index, and refuses one beyond the end.
        return np.random.default_rng([self.split == "test", index])

    def _pixels_covered(self, shape: str, centre: np.ndarray, radius: float) -> np.ndarray:
        """A mask of the shape. The image wraps around, so that where a shape is says nothing of where it goes."""
        places = np.indices((self.size, self.size)) / self.size
        down, across = (places - centre[:, None, None] + 0.5) % 1 - 0.5
        if shape == "disc":
            return np.hypot(down, across) < radius
        if shape == "square":
            return np.maximum(abs(down), abs(across)) < 0.85 * radius
        return (down < radius) & (2 * abs(across) < down + radius)


class Shapes(_Generated):
    """Discs, squares and triangles of any colour on noise, with their masks.

    Args:
        split: `train` and `test` hold different samples.
        samples: The number of samples.
        size: The side of an image, in pixels.

    Example:
        task:
          type: segmentation
          model: {_delete_: true, type: composed, backbone: convnet, decoder: unet, head: segmentation}
        data:
          train:
            dataset: {type: shapes, split: train, samples: 2000}
          val:
            dataset: {type: shapes, split: test, samples: 200}
    """

    classes = ["background", *_SHAPES]

    def __init__(
        self, split: Literal["train", "test"] = "train", samples: PositiveInt = 1000, size: PositiveInt = 48
    ) -> None:
        super().__init__(split, samples, size)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generator = self._generator_for(index)
        image = 0.3 * generator.random((self.size, self.size, 3))
        mask = np.zeros((self.size, self.size), np.int64)
        for shape_number in generator.integers(len(_SHAPES), size=3):
            centre = generator.uniform(0.2, 0.8, 2)
            radius = generator.uniform(0.12, 0.2)
            colour = generator.uniform(0.3, 1, 3)
            covered = self._pixels_covered(_SHAPES[shape_number], centre, radius)
            image[covered] = colour
            mask[covered] = shape_number + 1
        return torch.from_numpy(image).float().permute(2, 0, 1), torch.from_numpy(mask)


class MovingShapes(_Generated):
    """Clips of one shape on noise, labelled with its direction, which no single frame gives away.

    Args:
        split: `train` and `test` hold different samples.
        samples: The number of samples.
        size: The side of a frame, in pixels.
        frames: The number of frames in a clip.

    Example:
        task:
          type: video_classification
          model: {_delete_: true, type: composed, backbone: convnet, head: classification}
        data:
          train:
            dataset: {type: moving_shapes, split: train}
          val:
            dataset: {type: moving_shapes, split: test, samples: 200}
    """

    classes = ["down", "left", "right", "up"]

    def __init__(
        self,
        split: Literal["train", "test"] = "train",
        samples: PositiveInt = 1000,
        size: PositiveInt = 24,
        frames: PositiveInt = 6,
    ) -> None:
        super().__init__(split, samples, size)
        self.frames = frames

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generator = self._generator_for(index)
        direction = generator.integers(len(_DIRECTIONS))
        shape = _SHAPES[generator.integers(len(_SHAPES))]
        start = generator.random(2)
        speed = generator.uniform(0.03, 0.08)
        clip = 0.3 * generator.random((self.frames, self.size, self.size, 3))
        colour = generator.uniform(0.4, 1, 3)

        velocity = np.array(_DIRECTIONS[direction]) * speed
        for time, frame in enumerate(clip):
            covered = self._pixels_covered(shape, start + time * velocity, radius=0.18)
            frame[covered] = colour
        return torch.from_numpy(clip).float().permute(3, 0, 1, 2), torch.tensor(direction)
