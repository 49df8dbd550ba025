"""Cameras and scenes, batched and differentiable.

A pose is `[..., 3, 4]` = [R | t], from the world to a camera that looks along z, with x to the right and y down.
"""

import torch
from torch import Tensor

_UNDISTORT_STEPS = 10


def cross_matrix(vector: Tensor) -> Tensor:
    """The matrix that multiplies as `vector` x does."""
    x, y, z = vector.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))


def invert(pose: Tensor) -> Tensor:
    back = pose[..., :3].mT
    return torch.cat([back, -back @ pose[..., 3:]], -1)


def compose(second: Tensor, first: Tensor) -> Tensor:
    """The pose that applies `first`, then `second`."""
    moved = second[..., :3] @ first
    return torch.cat([moved[..., :3], moved[..., 3:] + second[..., 3:]], -1)


def essential(relative: Tensor) -> Tensor:
    """E with x2' E x1 = 0, where `relative` takes the first camera's coordinates to the second's."""
    return cross_matrix(relative[..., 3]) @ relative[..., :3]


def fundamental(relative: Tensor, first_intrinsics: Tensor, second_intrinsics: Tensor) -> Tensor:
    """The same for pixels."""
    return second_intrinsics.inverse().mT @ essential(relative) @ first_intrinsics.inverse()


def distort(points: Tensor, coefficients: Tensor) -> Tensor:
    """OpenCV's lens model with (k1, k2, p1, p2, k3), on points of the plane z = 1."""
    radial, tangential = _lens(points, coefficients)
    return points * radial + tangential


def undistort(points: Tensor, coefficients: Tensor) -> Tensor:
    guess = points
    for _ in range(_UNDISTORT_STEPS):
        radial, tangential = _lens(guess, coefficients)
        guess = (points - tangential) / radial
    return guess


def _lens(points: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    (x, y), (k1, k2, p1, p2, k3) = points.unbind(-1), coefficients.unbind(-1)
    squared = x * x + y * y
    tangential = [2 * p1 * x * y + p2 * (squared + 2 * x * x), 2 * p2 * x * y + p1 * (squared + 2 * y * y)]
    return (1 + squared * (k1 + squared * (k2 + squared * k3)))[..., None], torch.stack(tangential, -1)


def rays(pose: Tensor, intrinsics: Tensor, pixels: Tensor, distortion: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Origins and unit directions through `pixels` = (x, y), where the first pixel's centre is (0.5, 0.5)."""
    y = (pixels[..., 1] - intrinsics[..., 1, 2]) / intrinsics[..., 1, 1]
    x = (pixels[..., 0] - intrinsics[..., 0, 2] - intrinsics[..., 0, 1] * y) / intrinsics[..., 0, 0]
    plane = torch.stack([x, y], -1) if distortion is None else undistort(torch.stack([x, y], -1), distortion)
    back = invert(pose)
    directions = (back[..., :2] * plane[..., None, :]).sum(-1) + back[..., 2]
    return back[..., 3].expand_as(directions), directions / directions.norm(dim=-1, keepdim=True)


def contract(points: Tensor) -> Tensor:
    """mip-NeRF 360's contraction: the unit ball stays, and all else goes into the shell out to radius 2."""
    radius = _radius_or_one(points)
    return points * ((2 - 1 / radius) / radius)


def contraction_jacobian(points: Tensor) -> Tensor:
    radius = _radius_or_one(points)[..., None]
    along = points[..., :, None] * points[..., None, :] / radius**2
    identity = torch.eye(3, dtype=points.dtype, device=points.device)
    return along / radius**2 + (2 - 1 / radius) / radius * (identity - along)


def contract_gaussian(mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    jacobian = contraction_jacobian(mean)
    return contract(mean), jacobian @ covariance @ jacobian.mT


def _radius_or_one(points: Tensor) -> Tensor:
    """At 1 the outer formulas are the identity. Clamping before the root keeps the origin's gradient finite."""
    return points.square().sum(-1, keepdim=True).clamp(min=1).sqrt()
