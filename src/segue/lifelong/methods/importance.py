"""How much each weight matters to a task."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from segue.engine import losses
from segue.engine.context import Context


def trained_parameters(task: nn.Module) -> dict[str, nn.Parameter]:
    """Those that a federated method has added are left out."""
    return {
        name: parameter
        for name, parameter in task.named_parameters()
        if parameter.requires_grad and not name.startswith("federated.")
    }


def mean_gradients(
    task: nn.Module, samples: list[Any], objective: Callable[[Any], Tensor], size_of: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """The mean size of the objective's gradient. It goes sample by sample, since a batch's gradients cancel."""
    parameters = trained_parameters(task)
    totals = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    # cuDNN's recurrent layers have no gradient in evaluation mode.
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in task.modules())
    for sample in samples:
        with torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext():
            gradients = torch.autograd.grad(objective(sample), list(parameters.values()), allow_unused=True)
        for total, gradient in zip(totals.values(), gradients, strict=True):
            if gradient is not None:
                total += size_of(gradient)
    return {name: total / len(samples) for name, total in totals.items()}


def fisher(ctx: Context, samples: list[Any]) -> dict[str, Tensor]:
    """The diagonal of the empirical Fisher information: the mean squared gradient of the task's loss."""

    def loss(sample: Any) -> Any:
        terms = losses.as_terms(ctx.task.loss(sample, ctx))
        return sum(losses.weight_of(ctx, name) * value for name, value in terms.items())

    return mean_gradients(ctx.task, samples, loss, torch.square)


def weighted_distance(task: nn.Module, importance: dict[str, Tensor], anchor: dict[str, Tensor]) -> Any:
    """The sum of importance x (weight - anchor)^2."""
    parameters = trained_parameters(task)
    keys = [key for key in importance if key in parameters]
    return sum((importance[key] * (parameters[key] - anchor[key]).square()).sum() for key in keys)


def grown_to(present: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The saved tensors that the task still has, each with the shape and device that it has there."""
    return {key: _grown(tensor, present[key].detach()) for key, tensor in saved.items() if key in present}


def _grown(saved: Tensor, present: Tensor) -> Tensor:
    """The rows that a head has gained are zeros. So is all of a tensor that does not fit in any way."""
    if saved.shape == present.shape:
        return saved.to(present.device)
    grown = torch.zeros_like(present)
    if saved.shape[1:] == present.shape[1:] and len(saved) < len(present):
        grown[: len(saved)] = saved
    return grown
