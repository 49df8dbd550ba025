"""Stepping an optimizer that asks for the loss or the gradients again, as L-BFGS and SAM do."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from segue._utils import trees
from segue.optim.managed import ManagedOptimizer

Closure = Callable[[], Tensor]


def make_closure(parameters: list[nn.Parameter], first_loss: Tensor, compute_again: Closure) -> Closure:
    """Its first call finds the gradients already there, unless the optimizer has changed them or the weights."""
    before: list[Tensor] | None = [tensor.detach().clone() for tensor in _weights_and_gradients(parameters)]

    def closure() -> Tensor:
        nonlocal before
        is_still_valid = before is not None and _are_equal(before, _weights_and_gradients(parameters))
        before = None
        if is_still_valid:
            return first_loss
        with torch.enable_grad():
            return compute_again()

    return closure


def step_or_learn_of_closure(managed: ManagedOptimizer) -> bool:
    """For the first step of an optimizer whose closure is optional. If it fails without one, that step is undone.

    Returns whether the step was taken.
    """
    parameters = managed.parameters()
    state = copy.deepcopy(managed.state_dict())
    weights = [parameter.detach().to("cpu", copy=True) for parameter in parameters]
    gradients = trees.map_tensors(lambda gradient: gradient.to("cpu", copy=True), [p.grad for p in parameters])
    try:
        managed.optimizer.step()
    except (TypeError, AttributeError, AssertionError, ValueError, RuntimeError):
        managed.reset()
        managed.load_state_dict(state, moments_only=False)
        for parameter, weight, gradient in zip(parameters, weights, gradients, strict=True):
            parameter.data.copy_(weight)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        managed.needs_closure = True
        return False
    managed.needs_closure = False
    return True


def _weights_and_gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [*parameters, *(parameter.grad for parameter in parameters if parameter.grad is not None)]


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    if len(first) != len(second):
        return False
    return all(torch.equal(one.to_dense(), other.to_dense()) for one, other in zip(first, second, strict=True))
