"""A radiance field over the cube from -1 to 1: a dense grid for the density, and factorised grids for the colour."""

from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

_SHIFT, _UNIT = -6.0, 32.0
"""Space starts nearly clear, and a density of 1 in the grid's own terms is that of a thirty-second of the radius."""
_PLANES, _LINES = [[0, 1], [0, 2], [1, 2]], [2, 1, 0]


class Grid(nn.Module):
    """Density on `resolution` cubed points. Colour from products of three planes and lines, through a small network.

    A later stage with another `resolution` starts from the earlier grids, resampled.
    """

    occupied: Tensor

    def __init__(
        self, resolution: Annotated[int, Field(ge=4)] = 128, components: PositiveInt = 12, hidden: PositiveInt = 64
    ) -> None:
        super().__init__()
        self.resolution = resolution
        self.densities = nn.Parameter(torch.zeros(resolution, resolution, resolution))
        self.planes = nn.Parameter(0.1 * torch.randn(3, components, resolution, resolution))
        self.lines = nn.Parameter(0.1 * torch.randn(3, components, resolution, 1))
        self.network = nn.Sequential(
            nn.Linear(3 * components + 3, hidden), nn.ReLU(), nn.Linear(hidden, 3), nn.Sigmoid()
        )
        self.register_buffer("occupied", torch.ones(resolution, resolution, resolution, dtype=torch.bool))

    def param_groups(self) -> list[dict[str, Any]]:
        return [
            {"name": "densities", "params": [self.densities], "lr_scale": 15},
            {"name": "network", "params": self.network.parameters(), "lr_scale": 0.1},
        ]

    def carry(self, saved: dict[str, Tensor]) -> dict[str, Tensor]:
        size = self.resolution
        shapes = {"densities": (size, size, size), "planes": (size, size), "lines": (size, 1)}
        for name in shapes.keys() & saved.keys():
            old, mode = (saved[name][None, None], "trilinear") if name == "densities" else (saved[name], "bilinear")
            new = functional.interpolate(old, shapes[name], mode=mode, align_corners=True)
            saved = saved | {name: new[0, 0] if name == "densities" else new}
        return saved | {"occupied": self.occupied}

    @torch.no_grad()
    def prune(self) -> None:
        """Note where there is enough to be worth sampling, with a margin into which it can grow."""
        dense = self.densities >= self.densities.mean().add(1e-6).clamp(max=2.0) if self.densities.any() else None
        self.occupied.fill_(True) if dense is None else self.occupied.copy_(dense)
        for axis in range(3):
            before, last = self.occupied.clone(), self.resolution - 1
            self.occupied.narrow(axis, 1, last).logical_or_(before.narrow(axis, 0, last))
            self.occupied.narrow(axis, 0, last).logical_or_(before.narrow(axis, 1, last))

    def is_occupied(self, points: Tensor) -> Tensor:
        x, y, z = ((points + 1) * ((self.resolution - 1) / 2) + 0.5).int().clamp_(0, self.resolution - 1).unbind(-1)
        return self.occupied.view(-1)[(z * self.resolution + y) * self.resolution + x]

    def density(self, points: Tensor) -> Tensor:
        raw = functional.grid_sample(self.densities[None, None], points[None, None, None], align_corners=True)
        return _UNIT * functional.softplus(raw.flatten() + _SHIFT)

    def colour(self, points: Tensor, directions: Tensor) -> Tensor:
        on_planes = points[:, _PLANES].transpose(0, 1)[:, None]
        on_lines = functional.pad(points[:, _LINES].T[:, None, :, None], (1, 0))
        planes = functional.grid_sample(self.planes, on_planes, align_corners=True)
        features = planes * functional.grid_sample(self.lines, on_lines, align_corners=True)
        return self.network(torch.cat([features.flatten(0, 2).T, directions], 1))

    def roughness(self) -> Tensor:
        """The mean squared step between neighbours in the colour planes, and in a random slab of the densities."""
        slab = self.densities.narrow(0, int(torch.randint(self.resolution - 3, ())), 4) / 10
        steps = [*(slab.diff(dim=axis) for axis in range(3)), *(self.planes.diff(dim=axis) for axis in (2, 3))]
        return torch.stack([each.square().mean() for each in steps]).sum()
