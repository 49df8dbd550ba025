"""Generated data, for trying segmentation and video without a download. A sample is a function of its index."""

from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.utils.data import Dataset


class _Generated(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, split: Literal["train", "test"], samples: int, size: int) -> None:
        self.split, self.samples, self.size = split, samples, size

    def __len__(self) -> int:
        return self.samples

    def _chance(self, index: int) -> np.random.Generator:
        return np.random.default_rng([self.split == "test", range(self.samples)[index]])

    def _covered(self, shape: int, centre: np.ndarray, radius: float) -> np.ndarray:
        """The image wraps around, so that where a shape is says nothing of where it goes."""
        down, across = (np.indices((self.size, self.size)) / self.size - centre[:, None, None] + 0.5) % 1 - 0.5
        disc, square = np.hypot(down, across) < radius, np.maximum(abs(down), abs(across)) < 0.85 * radius
        return (disc, square, (down < radius) & (2 * abs(across) < down + radius))[shape]


class Shapes(_Generated):
    """Discs, squares and triangles of any colour on noise, with their masks."""

    classes = ["background", "disc", "square", "triangle"]

    def __init__(self, split: Literal["train", "test"] = "train", samples: PositiveInt = 1000, size: PositiveInt = 48):
        super().__init__(split, samples, size)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        chance = self._chance(index)
        image, mask = 0.3 * chance.random((self.size, self.size, 3)), np.zeros((self.size, self.size), np.int64)
        for shape in chance.integers(3, size=3):
            covered = self._covered(shape, chance.uniform(0.2, 0.8, 2), chance.uniform(0.12, 0.2))
            image[covered], mask[covered] = chance.uniform(0.3, 1, 3), shape + 1
        return torch.from_numpy(image).float().permute(2, 0, 1), torch.from_numpy(mask)


class MovingShapes(_Generated):
    """Clips of one shape on noise, labelled with its direction, which no single frame gives away."""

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
        chance = self._chance(index)
        direction, shape, start = chance.integers(4), chance.integers(3), chance.random(2)
        stride = np.array([(1, 0), (0, -1), (0, 1), (-1, 0)][direction]) * chance.uniform(0.03, 0.08)
        clip, colour = 0.3 * chance.random((self.frames, self.size, self.size, 3)), chance.uniform(0.4, 1, 3)
        for moment, frame in enumerate(clip):
            frame[self._covered(int(shape), start + moment * stride, 0.18)] = colour
        return torch.from_numpy(clip).float().permute(3, 0, 1, 2), torch.tensor(direction)
