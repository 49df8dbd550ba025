"""Layers of textured shapes in motion, with their exact flow."""

import math
from functools import cache
from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

_TEXTURES, _SIDE = 96, 128


@cache
def _textures() -> Tensor:
    """Noise with the falling spectra of photographs, some of it cut into patches, some of it nearly flat."""
    chance = torch.Generator().manual_seed(0)
    slope, edged, contrast = torch.rand(3, _TEXTURES, 1, 1, 1, generator=chance)
    frequency = torch.hypot(torch.fft.fftfreq(_SIDE)[:, None], torch.fft.rfftfreq(_SIDE)[None]).clamp(min=1 / _SIDE)
    white = torch.randn(_TEXTURES, 4, _SIDE, _SIDE, generator=chance)
    noise = torch.fft.irfft2(torch.fft.rfft2(white) * frequency ** -(0.7 + 1.1 * slope))
    noise = (noise - noise.mean((2, 3), keepdim=True)) / noise.std((2, 3), keepdim=True)
    noise = torch.where(edged < 0.4, 0.3 * noise.flip(1) + (8 * noise).tanh(), noise)
    return (noise[:, :1] + 0.5 * noise[:, 1:]) * (0.02 + 0.2 * contrast)


class FlyingShapes(Dataset[tuple[Tensor, Tensor, Tensor]]):
    """A background and `shapes` shapes, each shifted by up to `motion` pixels, turned and scaled. Small moves abound.

    With `disparity` they move left only, and nearer ones further. A sample is a function of the split and its index.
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
        self.split, self.samples, self.size, self.motion = split, samples, size, motion
        self.shapes, self.noise, self.disparity = shapes, noise, disparity

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        chance = torch.Generator().manual_seed(2 * range(self.samples)[index] + (self.split == "test"))

        def uniform(low: float, high: float, *more: int) -> Tensor:
            return low + (high - low) * torch.rand(*more, self.shapes + 1, 1, 1, generator=chance)

        def turned(length: Tensor) -> Tensor:
            return torch.polar(length, uniform(0, 2 * math.pi))

        # Points are complex numbers, so that turning and scaling is one product.
        axis = torch.arange(self.size, dtype=torch.float32)
        pixels, centre = torch.complex(axis[None], axis[:, None]), torch.complex(*uniform(0, self.size, 2))
        pace = self.motion * uniform(0.1, 1)[0]
        shift = turned(pace * uniform(0, 1) ** 1.5)
        shift, spin = (shift + shift[:1].conj()) * 0.7, 1 + turned(pace / self.size * uniform(0, 1) ** 2)
        if self.disparity:
            shift, spin = -shift.abs().sort(0).values + 0j, torch.ones_like(spin)
        # Where each pixel of either frame lies on each layer.
        places = torch.stack([(pixels - centre), (pixels - centre - shift) / spin])

        corners, radius, stretch = uniform(3, 8).floor(), self.size * uniform(0.08, 0.3), uniform(0.6, 1.6)
        outline = places * turned(torch.ones_like(radius))
        outline = torch.complex(outline.real * stretch, outline.imag / stretch)
        within = (outline.angle() % (2 * math.pi / corners) - math.pi / corners).cos() * outline.abs()
        cover = (radius - within + 0.5).clamp(0, 1)

        lookup = torch.view_as_real(places * turned(uniform(0.4, 1.1) * 2 / _SIDE) + turned(uniform(0, 1)))
        textures = _textures()[uniform(0, _TEXTURES).long().flatten()]
        colours = functional.grid_sample(
            textures, lookup.transpose(0, 1).flatten(1, 2), padding_mode="reflection", align_corners=False
        )
        colours = (
            (colours + (uniform(0.2, 0.8) + uniform(-0.15, 0.15, 3)).transpose(0, 1))
            .unflatten(2, (2, -1))
            .transpose(1, 2)
        )
        moves = shift + (pixels - centre) * (spin - 1)
        frames, flow = colours[0], moves[0]
        for layer in range(1, self.shapes + 1):
            frames = frames.lerp(colours[layer], cover[:, layer, None])
            flow = moves[layer].where(cover[0, layer] >= 0.5, flow)
        grain = self.noise * uniform(0, 1)[0] * torch.randn(frames.shape, generator=chance)
        known = torch.ones(self.size, self.size, dtype=torch.bool)
        return (frames + grain).clamp(0, 1).flatten(0, 1), torch.stack([flow.real, flow.imag]), known
