"""How much each weight matters to a task."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from segue.engine import losses
from segue.engine.context import Context


def trained(task: nn.Module) -> dict[str, nn.Parameter]:
    """Without those that a federated method has added."""
    named = task.named_parameters()
    return {name: each for name, each in named if each.requires_grad and not name.startswith("federated.")}


def mean_gradients(
    task: nn.Module, samples: list[Any], value: Callable[[Any], Tensor], then: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """The mean of `then(gradient of value(sample))`. It goes sample by sample, since a batch's gradients cancel."""
    parameters = trained(task)
    totals = {name: torch.zeros_like(each) for name, each in parameters.items()}
    recurrent = any(isinstance(each, nn.RNNBase) for each in task.modules())  # cuDNN's have no gradient in evaluation.
    for sample in samples:
        with torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext():
            gradients = torch.autograd.grad(value(sample), list(parameters.values()), allow_unused=True)
        for total, gradient in zip(totals.values(), gradients, strict=True):
            if gradient is not None:
                total += then(gradient)
    return {name: total / len(samples) for name, total in totals.items()}


def fisher(ctx: Context, samples: list[Any]) -> dict[str, Tensor]:
    """The diagonal of the empirical Fisher information: the mean squared gradient of the task's loss."""

    def loss(sample: Any) -> Any:
        terms = losses.terms_of(ctx.task.loss(sample, ctx))
        return sum(losses.weight_of(ctx, name) * value for name, value in terms.items())

    return mean_gradients(ctx.task, samples, loss, torch.square)


def weighted_distance(task: nn.Module, importance: dict[str, Tensor], anchor: dict[str, Tensor]) -> Any:
    parameters = trained(task)
    return sum(
        (importance[key] * (parameters[key] - anchor[key]).square()).sum() for key in importance if key in parameters
    )


def grown(old: Tensor, like: Tensor) -> Tensor:
    """On the device of `like`, with zeros for the rows that a head has gained. All zeros if it does not fit at all."""
    if old.shape == like.shape:
        return old.to(like.device)
    new = torch.zeros_like(like)
    if old.shape[1:] == like.shape[1:] and len(old) < len(like):
        new[: len(old)] = old
    return new
