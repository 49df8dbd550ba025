"""Volume rendering. Distances are in units of the scene's radius."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from segue.jobs.radiance.geometry import contract

_FAINT_WEIGHT = 5e-4
"""With 64 samples to a ray, the colour of a sample of less weight is not computed. That spares most of them."""


class RadianceField(Protocol):
    """What the task needs of its model, whose space is the cube from -1 to 1. `Grid` documents each method."""

    def is_occupied(self, points: Tensor) -> Tensor: ...

    def density(self, points: Tensor) -> Tensor: ...

    def colour(self, points: Tensor, directions: Tensor) -> Tensor: ...

    def prune(self) -> None: ...

    def roughness(self) -> Tensor: ...


@dataclass
class Rendered:
    """The colour and the depth of each ray."""

    colours: Tensor
    depths: Tensor
    weights: Tensor
    """Each sample's share of its ray's colour. The samples are evenly spaced in the field's own space."""


def composite(thickness: Tensor) -> Tensor:
    """Each sample's share of its ray's colour, from the optical thickness of its stretch of the ray."""
    opacity = -torch.expm1(-thickness)
    transmittance = torch.exp(thickness - thickness.cumsum(-1))
    return opacity * transmittance


def distortion(weights: Tensor) -> Tensor:
    """mip-NeRF 360's loss against weight that is spread along a ray, with the ray's length as 1."""
    samples = weights.shape[-1]
    positions = torch.arange(samples, device=weights.device) / samples
    between_samples = weights * (positions * weights.cumsum(-1) - (weights * positions).cumsum(-1))
    return (2 * between_samples + weights.square() / (3 * samples)).sum(-1).mean()


def march(origins: Tensor, directions: Tensor, offsets: Tensor, unbounded: bool) -> tuple[Tensor, Tensor, float]:
    """Places samples along rays, centred on where each ray comes closest to the scene's origin.

    Args:
        origins: `(rays, 3)`.
        directions: `(rays, 3)`, of unit length.
        offsets: How far along the sampled part of its ray each sample is, from 0 to 1.
        unbounded: Whether the field holds all space, contracted. The samples then spread out with the distance, so
            that they are about evenly spaced in the field.

    Returns:
        Each sample's distance along its ray, its point in the field, and the length in the field of the sampled part.
    """
    closest = -(origins * directions).sum(-1, keepdim=True)
    if not unbounded:
        half_diagonal = 3**0.5
        distances = closest + half_diagonal * (2 * offsets - 1)
        return distances, _points_along(origins, directions, distances), 2 * half_diagonal
    contracted = 3.9 * offsets - 1.95  # This stops short of 2, which is infinitely far away.
    expanded = contracted.where(contracted.abs() < 1, contracted.sign() / (2 - contracted.abs()))
    scale = (origins + closest * directions).norm(dim=-1, keepdim=True).clamp(min=1)
    distances = closest + scale * expanded
    points = contract(_points_along(origins, directions, distances)) / 2
    return distances, points, 1.95


def _points_along(origins: Tensor, directions: Tensor, distances: Tensor) -> Tensor:
    return torch.addcmul(origins[:, None], distances[..., None], directions[:, None])


def render(
    field: RadianceField, origins: Tensor, directions: Tensor, offsets: Tensor, near: float, unbounded: bool
) -> Rendered:
    """Renders rays against a white background, from the distance `near` on. The other arguments are as for `march`."""
    distances, points, length = march(origins, directions, offsets, unbounded)
    samples = distances.shape[1]
    is_active = field.is_occupied(points) & (distances > near)
    if not unbounded:
        is_active = is_active & (points.abs().amax(-1) <= 1)

    # Only the active samples get a density. `active` and `visible` index the samples of all rays in one flat list.
    points = points.flatten(0, 1)
    active = is_active.flatten().nonzero()[:, 0]
    active_thickness = field.density(points[active]).float() * (length / samples)
    thickness = active_thickness.new_zeros(distances.numel()).index_copy(0, active, active_thickness)
    weights = composite(thickness.view_as(distances))

    # Only the visible samples get a colour, and each moves its ray's colour away from white.
    visible = active[weights.detach().flatten()[active] > _FAINT_WEIGHT * 64 / samples]
    ray_index = visible // samples
    from_white = field.colour(points[visible], directions[ray_index]) - 1
    contributions = from_white * weights.flatten()[visible, None]
    colours = torch.ones_like(origins).index_add(0, ray_index, contributions)
    depths = (weights.detach() * distances).sum(-1)
    return Rendered(colours, depths, weights)
