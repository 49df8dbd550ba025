"""Gradient transforms. Each is given a phase's parameters once their gradients are complete and unscaled."""

from pydantic import PositiveFloat
from torch import nn


def clip_norm(parameters: list[nn.Parameter], max_norm: PositiveFloat, norm_type: PositiveFloat = 2.0) -> None:
    """Scale the gradients down together, so that their joint norm is at most `max_norm`.

    Args:
        parameters: The parameters that are about to be updated. Segue passes them.
        max_norm: The largest norm that is left as it is.
        norm_type: The p of the p-norm.

    Example:
        gradient_transforms: [{type: clip_norm, max_norm: 1}]
    """
    nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


def clip_value(parameters: list[nn.Parameter], max_value: PositiveFloat) -> None:
    """Clamp each gradient entry to plus or minus `max_value`.

    Args:
        parameters: The parameters that are about to be updated. Segue passes them.
        max_value: The largest magnitude that is left as it is.

    Example:
        gradient_transforms: [{type: clip_value, max_value: 0.5}]
    """
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.clamp_(-max_value, max_value)
