"""Initializers. Each fills one parameter in place."""

import math
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import init

Distribution = Literal["uniform", "normal"]


def constant(parameter: Tensor, value: float = 0.0) -> None:
    """One value everywhere.

    Args:
        parameter: The tensor to fill. Segue passes it.
        value: The value of every entry.

    Example:
        init:
          head: {match: [model.head.bias], initializer: {type: constant, value: 0}}
    """
    init.constant_(parameter, value)


def normal(parameter: Tensor, std: PositiveFloat = 0.02, mean: float = 0.0) -> None:
    """A normal distribution.

    Args:
        parameter: The tensor to fill. Segue passes it.
        std: The standard deviation.
        mean: The mean.

    Example:
        init:
          head: {match: [model.head.weight], initializer: {type: normal, std: 0.01}}
    """
    init.normal_(parameter, mean, std)


def truncated_normal(
    parameter: Tensor, std: PositiveFloat = 0.02, mean: float = 0.0, limit: PositiveFloat = 2.0
) -> None:
    """A normal distribution, cut off `limit` standard deviations from its mean.

    Args:
        parameter: The tensor to fill. Segue passes it.
        std: The standard deviation before the cut.
        mean: The mean.
        limit: The greatest distance from the mean, in standard deviations.

    Example:
        init:
          head: {match: [model.head.weight], initializer: {type: truncated_normal, std: 0.01}}
    """
    low = mean - limit * std
    high = mean + limit * std
    init.trunc_normal_(parameter, mean, std, low, high)


def uniform(parameter: Tensor, low: float = 0.0, high: float = 1.0) -> None:
    """A uniform distribution.

    Args:
        parameter: The tensor to fill. Segue passes it.
        low: The lower bound.
        high: The upper bound.

    Example:
        init:
          head: {match: [model.head.weight], initializer: {type: uniform, low: -0.1, high: 0.1}}
    """
    init.uniform_(parameter, low, high)


def xavier(parameter: Tensor, distribution: Distribution = "uniform", gain: float = 1.0) -> None:
    """Glorot's scaling by fan-in and fan-out. One-dimensional parameters are left as they are.

    Args:
        parameter: The tensor to fill. Segue passes it.
        distribution: The distribution to draw from.
        gain: Multiplies the values.

    Example:
        init:
          head: {match: [model.head], initializer: xavier}
    """
    if parameter.ndim > 1:
        fill = getattr(init, f"xavier_{distribution}_")
        fill(parameter, gain)


def kaiming(
    parameter: Tensor,
    distribution: Distribution = "normal",
    mode: Literal["fan_in", "fan_out"] = "fan_in",
    negative_slope: float = 0.0,
) -> None:
    """He's scaling for rectifiers. One-dimensional parameters are left as they are.

    Args:
        parameter: The tensor to fill. Segue passes it.
        distribution: The distribution to draw from.
        mode: `fan_in` keeps the variance in the forward pass, and `fan_out` in the backward pass.
        negative_slope: The slope of the leaky ReLU that follows, or 0 for a plain one.

    Example:
        init:
          backbone: {match: [model.backbone], initializer: {type: kaiming, mode: fan_out}}
    """
    if parameter.ndim > 1:
        fill = getattr(init, f"kaiming_{distribution}_")
        fill(parameter, negative_slope, mode)


def orthogonal(parameter: Tensor, gain: float = 1.0) -> None:
    """A random orthogonal matrix. One-dimensional parameters are left as they are.

    Args:
        parameter: The tensor to fill. Segue passes it.
        gain: Multiplies the values.

    Example:
        init:
          head: {match: [model.head], initializer: orthogonal}
    """
    if parameter.ndim > 1:
        init.orthogonal_(parameter, gain)


def prior_bias(parameter: Tensor, probability: Annotated[float, Field(gt=0, lt=1)] = 0.01) -> None:
    """The bias at which a sigmoid gives this probability. Weights are left as they are.

    Args:
        parameter: The tensor to fill. Segue passes it.
        probability: What the sigmoid of the bias should be, such as the frequency of a rare class.

    Example:
        init:
          head: {match: [model.head], initializer: {type: prior_bias, probability: 0.1}}
    """
    if parameter.ndim <= 1:
        logit = math.log(probability / (1 - probability))
        init.constant_(parameter, logit)
