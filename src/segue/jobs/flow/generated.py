"""A generated dataset: layers of textured shapes in motion, with their exact flow.

A point (x, y) is the complex number x + iy here, so that turning and scaling it is one product. Layer 0 is the
background, and each later layer is a shape in front of the earlier ones.
"""

import math
from functools import cache
from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from segue.jobs.flow.sample import Sample

_TEXTURE_COUNT = 96
_TEXTURE_SIZE = 128


class _LayerRandom:
    """Draws a random number for each layer, as `(layers, 1, 1)`, which broadcasts over the pixels."""

    def __init__(self, seed: int, layers: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.layers = layers

    def uniform(self, low: float, high: float, *leading_shape: int) -> Tensor:
        return low + (high - low) * torch.rand(*leading_shape, self.layers, 1, 1, generator=self.generator)

    def vector(self, length: Tensor) -> Tensor:
        """Complex numbers of this length, in random directions."""
        return torch.polar(length, self.uniform(0, 2 * math.pi))


class FlyingShapes(Dataset[Sample]):
    """Generated pairs of textured shapes that move over a moving background, with their exact flow.

    Each shape is shifted, turned and scaled, and small moves are the most common. A sample depends only on the split
    and its index.

    Args:
        split: The two splits share no sample.
        samples: The length of the dataset.
        size: The height and width of the images.
        motion: The longest shift, in pixels.
        shapes: The number of shapes in front of the background.
        noise: The largest standard deviation of the noise that is added to the images.
        disparity: Whether to make stereo pairs, in which everything moves left, and nearer shapes move further.

    Example:
        data:
          train:
            dataset: {_delete_: true, type: flow/shapes, size: 80, motion: 8}
    """

    def __init__(
        self,
        split: Literal["train", "test"] = "train",
        samples: PositiveInt = 1_000_000,
        size: PositiveInt = 96,
        motion: NonNegativeFloat = 12.0,
        shapes: NonNegativeInt = 4,
        noise: NonNegativeFloat = 0.015,
        disparity: bool = False,
    ) -> None:
        self.split = split
        self.samples = samples
        self.size = size
        self.motion = motion
        self.shapes = shapes
        self.noise = noise
        self.disparity = disparity

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> Sample:
        index = range(self.samples)[index]  # Like a list, this takes negative indices and raises IndexError.
        seed = 2 * index + 1 if self.split == "test" else 2 * index
        random = _LayerRandom(seed, layers=self.shapes + 1)

        axis = torch.arange(self.size, dtype=torch.float32)
        pixels = torch.complex(axis[None], axis[:, None])
        centre = torch.complex(*random.uniform(0, self.size, 2))
        from_centre = pixels - centre
        shift, spin = self._draw_motion(random)
        layer_flows = shift + from_centre * (spin - 1)
        # Where each pixel of either frame lies on each layer: (frames, layers, height, width).
        positions = torch.stack([from_centre, (from_centre - shift) / spin])
        opacity = self._draw_polygons(positions, random)
        colours = _draw_colours(positions, random)

        frames = colours[0]
        flow = layer_flows[0]
        for layer in range(1, self.shapes + 1):
            frames = frames.lerp(colours[layer], opacity[:, layer, None])
            flow = layer_flows[layer].where(opacity[0, layer] >= 0.5, flow)

        noise_level = self.noise * random.uniform(0, 1)[0]
        noise = noise_level * torch.randn(frames.shape, generator=random.generator)
        images = (frames + noise).clamp(0, 1).flatten(0, 1)
        known = torch.ones(self.size, self.size, dtype=torch.bool)
        return images, torch.stack([flow.real, flow.imag]), known

    def _draw_motion(self, random: _LayerRandom) -> tuple[Tensor, Tensor]:
        """Each layer's shift, and the factor that turns and scales the layer about its centre."""
        speed = self.motion * random.uniform(0.1, 1)[0]
        shift = random.vector(speed * random.uniform(0, 1) ** 1.5)
        common_shift = shift[:1].conj()
        shift = (shift + common_shift) * 0.7
        spin = 1 + random.vector(speed / self.size * random.uniform(0, 1) ** 2)
        if self.disparity:
            leftwards = -shift.abs().sort(0).values
            return leftwards + 0j, torch.ones_like(spin)
        return shift, spin

    def _draw_polygons(self, positions: Tensor, random: _LayerRandom) -> Tensor:
        """The opacity at each position of a regular polygon for each layer, turned and stretched, with a soft edge."""
        corners = random.uniform(3, 8).floor()
        radius = self.size * random.uniform(0.08, 0.3)
        stretch = random.uniform(0.6, 1.6)
        turned = positions * random.vector(torch.ones_like(radius))
        stretched = torch.complex(turned.real * stretch, turned.imag / stretch)
        angle_to_edge_normal = stretched.angle() % (2 * math.pi / corners) - math.pi / corners
        distance = angle_to_edge_normal.cos() * stretched.abs()
        return (radius - distance + 0.5).clamp(0, 1)


def _draw_colours(positions: Tensor, random: _LayerRandom) -> Tensor:
    """The colour at each position of a tinted texture for each layer: `(layers, frames, 3, height, width)`."""
    zoom = random.vector(random.uniform(0.4, 1.1) * 2 / _TEXTURE_SIZE)
    offset = random.vector(random.uniform(0, 1))
    coordinates = torch.view_as_real(positions * zoom + offset)
    grid = coordinates.transpose(0, 1).flatten(1, 2)  # One frame lies above the other, so one call samples both.
    choices = random.uniform(0, _TEXTURE_COUNT).long().flatten()
    patterns = functional.grid_sample(_textures()[choices], grid, padding_mode="reflection", align_corners=False)
    brightness = random.uniform(0.2, 0.8)
    tint = random.uniform(-0.15, 0.15, 3)
    colours = patterns + (brightness + tint).transpose(0, 1)
    return colours.unflatten(2, (2, -1)).transpose(1, 2)


@cache
def _textures() -> Tensor:
    """RGB noise whose spectrum falls as a photograph's does. Some textures have sharp edges, and some are faint."""
    generator = torch.Generator().manual_seed(0)
    slope, smoothness, contrast = torch.rand(3, _TEXTURE_COUNT, 1, 1, 1, generator=generator)
    row_frequency = torch.fft.fftfreq(_TEXTURE_SIZE)[:, None]
    column_frequency = torch.fft.rfftfreq(_TEXTURE_SIZE)[None]
    frequency = torch.hypot(row_frequency, column_frequency).clamp(min=1 / _TEXTURE_SIZE)
    white_noise = torch.randn(_TEXTURE_COUNT, 4, _TEXTURE_SIZE, _TEXTURE_SIZE, generator=generator)
    noise = torch.fft.irfft2(torch.fft.rfft2(white_noise) * frequency ** -(0.7 + 1.1 * slope))
    noise = (noise - noise.mean((2, 3), keepdim=True)) / noise.std((2, 3), keepdim=True)
    patches = 0.3 * noise.flip(1) + (8 * noise).tanh()
    noise = torch.where(smoothness < 0.4, patches, noise)
    grey = noise[:, :1]
    colour = noise[:, 1:]
    return (grey + 0.5 * colour) * (0.02 + 0.2 * contrast)
