"""Adam's fused kernel, called directly. On a small model, torch's Python around it takes as long as the kernel."""

from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as base

_PLAIN = (torch.optim.Adam, torch.optim.AdamW)


def step_directly(optimizer: Any) -> bool:
    """Do what `optimizer.step()` would, to the bit. Returns False, having done nothing, in any unusual case."""
    if type(optimizer) not in _PLAIN or "step" in vars(optimizer) or _is_watched(optimizer):
        return False
    calls = []
    for group in optimizer.param_groups:
        parameters = group["params"]
        gradients = [each.grad for each in parameters]
        states = [optimizer.state.get(each) for each in parameters]
        if not (group["fused"] and type(group["lr"]) is float and parameters and all(states)) or group["amsgrad"]:
            return False
        dtype, device = parameters[0].dtype, parameters[0].device
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if type(parameter) is not nn.Parameter or gradient is None or gradient.is_sparse:
                return False
            if parameter.dtype is not dtype or parameter.device != device:
                return False
        calls.append((group, gradients, states))
    with torch.no_grad():
        for group, gradients, states in calls:
            steps = [state["step"] for state in states]
            torch._foreach_add_(steps, 1)
            (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
                group["params"],
                gradients,
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )
    return True


def _is_watched(optimizer: Any) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or base._global_optimizer_pre_hooks or base._global_optimizer_post_hooks)
