"""The geometry of cameras and scenes. Every function is differentiable, and takes any leading batch axes.

A pose is `[..., 3, 4]` = [R | t], from the world to a camera that looks along z, with x to the right and y down.
"""

import torch
from torch import Tensor

_UNDISTORT_STEPS = 10


def cross_matrix(vector: Tensor) -> Tensor:
    """The matrix M for which `M @ other` is the cross product of `vector` with `other`.

    Args:
        vector: `[..., 3]`.

    Example:
        >>> cross_matrix(torch.tensor([1, 0, 0])) @ torch.tensor([0, 1, 0])
        tensor([0, 0, 1])
    """
    x, y, z = vector.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))


def invert(pose: Tensor) -> Tensor:
    """The pose that undoes `pose`.

    Args:
        pose: `[..., 3, 4]`.

    Example:
        >>> pose = torch.tensor([[1, 0, 0, 5], [0, 1, 0, 0], [0, 0, 1, 0]])
        >>> invert(pose)[:, 3]
        tensor([-5,  0,  0])
    """
    inverse_rotation = pose[..., :3].mT
    return torch.cat([inverse_rotation, -inverse_rotation @ pose[..., 3:]], -1)


def compose(second: Tensor, first: Tensor) -> Tensor:
    """The pose that applies `first`, then `second`.

    Args:
        second: The pose to apply last, `[..., 3, 4]`.
        first: The pose to apply first, `[..., 3, 4]`.

    Example:
        >>> pose = torch.tensor([[1, 0, 0, 5], [0, 1, 0, 0], [0, 0, 1, 0]])
        >>> compose(pose, pose)[:, 3]
        tensor([10,  0,  0])
    """
    rotated = second[..., :3] @ first
    rotation = rotated[..., :3]
    translation = rotated[..., 3:] + second[..., 3:]
    return torch.cat([rotation, translation], -1)


def essential(relative: Tensor) -> Tensor:
    """The essential matrix E: `x2 @ E @ x1` is 0 for a point that two cameras see in the directions x1 and x2.

    Args:
        relative: The pose from the first camera's coordinates to the second's, `[..., 3, 4]`.

    Example:
        >>> sideways = torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0]])
        >>> essential(sideways).tolist()
        [[0, 0, 0], [0, 0, -1], [0, 1, 0]]
    """
    return cross_matrix(relative[..., 3]) @ relative[..., :3]


def fundamental(relative: Tensor, first_intrinsics: Tensor, second_intrinsics: Tensor) -> Tensor:
    """The fundamental matrix F: `p2 @ F @ p1` is 0 for a point that two cameras see at the pixels p1 and p2.

    Args:
        relative: The pose from the first camera's coordinates to the second's, `[..., 3, 4]`.
        first_intrinsics: The first camera's matrix, `[..., 3, 3]`.
        second_intrinsics: The second camera's matrix, `[..., 3, 3]`.

    Example:
        >>> sideways = torch.tensor([[1.0, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0]])
        >>> matrix = fundamental(sideways, torch.eye(3), torch.eye(3))
        >>> torch.tensor([7.0, 2, 1]) @ matrix @ torch.tensor([3.0, 2, 1])  # Both pixels are in row 2.
        tensor(0.)
    """
    return second_intrinsics.inverse().mT @ essential(relative) @ first_intrinsics.inverse()


def distort(points: Tensor, coefficients: Tensor) -> Tensor:
    """Where a lens shows points of the plane z = 1, by OpenCV's model.

    Args:
        points: (x, y), as `[..., 2]`.
        coefficients: (k1, k2, p1, p2, k3), as `[..., 5]`.

    Example:
        >>> distort(torch.tensor([1.0, 0]), torch.tensor([0.1, 0, 0, 0, 0]))
        tensor([1.1000, 0.0000])
    """
    radial, tangential = _distortion_terms(points, coefficients)
    return points * radial + tangential


def undistort(points: Tensor, coefficients: Tensor) -> Tensor:
    """The inverse of `distort`, by fixed-point iteration.

    Args:
        points: The distorted (x, y), as `[..., 2]`.
        coefficients: (k1, k2, p1, p2, k3), as `[..., 5]`.

    Example:
        >>> undistort(torch.tensor([1.1, 0]), torch.tensor([0.1, 0, 0, 0, 0])).round(decimals=4)
        tensor([1., 0.])
    """
    estimate = points
    for _ in range(_UNDISTORT_STEPS):
        radial, tangential = _distortion_terms(estimate, coefficients)
        estimate = (points - tangential) / radial
    return estimate


def _distortion_terms(points: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """The radial factor and the tangential shift at each point."""
    x, y = points.unbind(-1)
    k1, k2, p1, p2, k3 = coefficients.unbind(-1)
    radius_squared = x * x + y * y
    tangential_x = 2 * p1 * x * y + p2 * (radius_squared + 2 * x * x)
    tangential_y = 2 * p2 * x * y + p1 * (radius_squared + 2 * y * y)
    radial = 1 + radius_squared * (k1 + radius_squared * (k2 + radius_squared * k3))
    return radial[..., None], torch.stack([tangential_x, tangential_y], -1)


def rays(pose: Tensor, intrinsics: Tensor, pixels: Tensor, distortion: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The origins and unit directions, in the world, of the rays through pixels.

    Args:
        pose: The camera's pose, `[..., 3, 4]`.
        intrinsics: The camera's matrix, `[..., 3, 3]`.
        pixels: (x, y), as `[..., 2]`. The first pixel's centre is (0.5, 0.5).
        distortion: The lens's coefficients, as `distort` takes them.

    Example:
        >>> origin, direction = rays(torch.eye(3, 4), torch.eye(3), torch.tensor([0.75, 0]))
        >>> direction
        tensor([0.6000, 0.0000, 0.8000])
    """
    y = (pixels[..., 1] - intrinsics[..., 1, 2]) / intrinsics[..., 1, 1]
    x = (pixels[..., 0] - intrinsics[..., 0, 2] - intrinsics[..., 0, 1] * y) / intrinsics[..., 0, 0]
    on_plane = torch.stack([x, y], -1)
    if distortion is not None:
        on_plane = undistort(on_plane, distortion)
    to_world = invert(pose)
    directions = (to_world[..., :2] * on_plane[..., None, :]).sum(-1) + to_world[..., 2]  # Rotates (x, y, 1).
    origins = to_world[..., 3].expand_as(directions)
    return origins, directions / directions.norm(dim=-1, keepdim=True)


def contract(points: Tensor) -> Tensor:
    """mip-NeRF 360's contraction: the unit ball stays, and all else goes into the shell out to radius 2.

    Args:
        points: `[..., 3]`.

    Example:
        >>> contract(torch.tensor([0.0, 4, 0])).tolist()
        [0.0, 1.75, 0.0]
    """
    radius = _radius_or_one(points)
    return points * ((2 - 1 / radius) / radius)


def contraction_jacobian(points: Tensor) -> Tensor:
    """The Jacobian of `contract` at each point, as `[..., 3, 3]`.

    Args:
        points: `[..., 3]`.

    Example:
        >>> contraction_jacobian(torch.tensor([2.0, 0, 0])).diagonal().tolist()
        [0.25, 0.75, 0.75]
    """
    radius = _radius_or_one(points)[..., None]
    radial_projection = points[..., :, None] * points[..., None, :] / radius**2
    identity = torch.eye(3, dtype=points.dtype, device=points.device)
    radial_part = radial_projection / radius**2
    tangential_part = (2 - 1 / radius) / radius * (identity - radial_projection)
    return radial_part + tangential_part


def contract_gaussian(mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance of a Gaussian after `contract`, linearised at its mean.

    Args:
        mean: `[..., 3]`.
        covariance: `[..., 3, 3]`.

    Example:
        >>> mean, covariance = contract_gaussian(torch.tensor([2.0, 0, 0]), torch.eye(3))
        >>> mean.tolist(), covariance.diagonal().tolist()
        ([1.5, 0.0, 0.0], [0.0625, 0.5625, 0.5625])
    """
    jacobian = contraction_jacobian(mean)
    return contract(mean), jacobian @ covariance @ jacobian.mT


def _radius_or_one(points: Tensor) -> Tensor:
    """Each point's distance from the origin, or 1 inside the unit ball, where that makes the contraction the identity.

    Clamping before the root keeps the gradient finite at the origin.
    """
    return points.square().sum(-1, keepdim=True).clamp(min=1).sqrt()
