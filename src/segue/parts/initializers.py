"""Each fills one parameter in place. Those that need a fan-in leave one-dimensional parameters as they are."""

import math
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import init

Distribution = Literal["uniform", "normal"]


def constant(parameter: Tensor, value: float = 0.0) -> None:
    """One value everywhere."""
    init.constant_(parameter, value)


def normal(parameter: Tensor, std: PositiveFloat = 0.02, mean: float = 0.0) -> None:
    """A normal distribution."""
    init.normal_(parameter, mean, std)


def truncated_normal(
    parameter: Tensor, std: PositiveFloat = 0.02, mean: float = 0.0, limit: PositiveFloat = 2.0
) -> None:
    """A normal distribution, cut off `limit` standard deviations from its mean."""
    init.trunc_normal_(parameter, mean, std, mean - limit * std, mean + limit * std)


def uniform(parameter: Tensor, low: float = 0.0, high: float = 1.0) -> None:
    """A uniform distribution."""
    init.uniform_(parameter, low, high)


def xavier(parameter: Tensor, distribution: Distribution = "uniform", gain: float = 1.0) -> None:
    """Glorot's scaling by fan-in and fan-out."""
    if parameter.ndim > 1:
        getattr(init, f"xavier_{distribution}_")(parameter, gain)


def kaiming(
    parameter: Tensor,
    distribution: Distribution = "normal",
    mode: Literal["fan_in", "fan_out"] = "fan_in",
    negative_slope: float = 0.0,
) -> None:
    """He's scaling for rectifiers."""
    if parameter.ndim > 1:
        getattr(init, f"kaiming_{distribution}_")(parameter, negative_slope, mode)


def orthogonal(parameter: Tensor, gain: float = 1.0) -> None:
    """A random orthogonal matrix."""
    if parameter.ndim > 1:
        init.orthogonal_(parameter, gain)


def prior_bias(parameter: Tensor, probability: Annotated[float, Field(gt=0, lt=1)] = 0.01) -> None:
    """The bias at which a sigmoid gives this probability. Weights are left as they are."""
    if parameter.ndim <= 1:
        init.constant_(parameter, math.log(probability / (1 - probability)))
