"""Volume rendering."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from segue.jobs.radiance.geometry import contract

_FAINT = 5e-4
"""A sample of less weight gets no colour, which is most of them."""


@dataclass
class Rendered:
    colours: Tensor
    depths: Tensor
    weights: Tensor
    """Of each ray's samples, which are evenly spaced in the field's own space."""


def composite(thickness: Tensor) -> Tensor:
    """Each sample's share of its ray, from the optical thickness of its stretch."""
    return -torch.expm1(-thickness) * torch.exp(thickness - thickness.cumsum(-1))


def distortion(weights: Tensor) -> Tensor:
    """mip-NeRF 360's loss against weight that is spread along a ray, with the ray's length as 1."""
    count = weights.shape[-1]
    places = torch.arange(count, device=weights.device) / count
    between = weights * (places * weights.cumsum(-1) - (weights * places).cumsum(-1))
    return (2 * between + weights.square() / (3 * count)).sum(-1).mean()


def march(origins: Tensor, directions: Tensor, offsets: Tensor, unbounded: bool) -> tuple[Tensor, Tensor, float]:
    """Distances and points for `offsets` in (0, 1), with the path's length in the field, all in units of the radius.

    The samples centre on where a ray passes the origin. Unbounded, they spread out as the contraction draws them in.
    """
    nearest = -(origins * directions).sum(-1, keepdim=True)
    if unbounded:
        even = 3.9 * offsets - 1.95
        reach = (origins + nearest * directions).norm(dim=-1, keepdim=True).clamp(min=1)
        distances = nearest + reach * even.where(even.abs() < 1, even.sign() / (2 - even.abs()))
    else:
        distances = nearest + 3**0.5 * (2 * offsets - 1)
    points = torch.addcmul(origins[:, None], distances[..., None], directions[:, None])
    return (distances, contract(points) / 2, 1.95) if unbounded else (distances, points, 2 * 3**0.5)


def render(field: Any, origins: Tensor, directions: Tensor, offsets: Tensor, near: float, unbounded: bool) -> Rendered:
    """On white. `field` has `density`, `colour` and `is_occupied`, over the cube from -1 to 1."""
    distances, points, length = march(origins, directions, offsets, unbounded)
    wanted = field.is_occupied(points) & (distances > near)
    taken = (wanted if unbounded else wanted & (points.abs().amax(-1) <= 1)).flatten().nonzero()[:, 0]
    count, points = distances.shape[1], points.flatten(0, 1)
    thickness = field.density(points[taken]).float() * (length / count)
    weights = composite(thickness.new_zeros(distances.numel()).index_copy(0, taken, thickness).view_as(distances))
    seen = taken[weights.detach().flatten()[taken] > _FAINT * 64 / count]
    shades = (field.colour(points[seen], directions[seen // count]) - 1) * weights.flatten()[seen, None]
    colours = torch.ones_like(origins).index_add(0, seen // count, shades)
    return Rendered(colours, (weights.detach() * distances).sum(-1), weights)
