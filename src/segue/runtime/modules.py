"""Changes to a task's modules that leave their classes and state keys as they are, and can be taken off again."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as torch_dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

_MOST_GRAPHS = 64


def compile_networks(task: nn.Module, undo: ExitStack) -> None:
    # Each shape, mode and set of frozen weights takes a graph, and torch stops at 8 in a process's second stage or so.
    # What then runs uncompiled would be compiled after a resume, with other bits.
    config: Any = torch._dynamo.config
    undo.enter_context(config.patch(recompile_limit=max(config.recompile_limit, _MOST_GRAPHS)))
    for child in task.children():
        if any(True for _ in child.parameters()):
            # Dynamic shapes would make the kernels, and so the bits, depend on the shapes seen since the launch.
            if type(child).forward.__module__.startswith("torch.nn."):
                # torch 2.9 starts no graph in its own code, so `compile` does nothing on a Sequential.
                child._compiled_call_impl = partial(torch.compile(_call, dynamic=False), child)
            else:
                child.compile(dynamic=False)
            undo.callback(setattr, child, "_compiled_call_impl", None)


def _call(module: nn.Module, /, *arguments: Any, **named: Any) -> Any:
    return module._call_impl(*arguments, **named)


def recompute(module: nn.Module, undo: ExitStack) -> None:
    """Drop the module's activations after the forward pass, and compute them again for the backward pass."""
    forward = module.forward

    def checkpointed(*arguments: Any, **named: Any) -> Any:
        passes = 0

        def run(*arguments: Any, **named: Any) -> Any:
            nonlocal passes
            passes += 1
            # The second pass must not move the running statistics again.
            kept = [(buffer, buffer.clone()) for buffer in module.buffers()] if passes > 1 else []
            try:
                return forward(*arguments, **named)
            finally:
                for buffer, value in kept:
                    buffer.data.copy_(value)

        return checkpoint(run, *arguments, use_reentrant=False, **named)

    _replace_forward(module, checkpointed, undo)


class SharedStatistics:
    """BatchNorm over all processes. Unlike torch's SyncBatchNorm it runs on the CPU, and can leave out a filler."""

    def __init__(self, task: nn.Module, undo: ExitStack) -> None:
        self.weight = 1.0
        for module in task.modules():
            if isinstance(module, _BatchNorm) and type(module).forward is _BatchNorm.forward:
                _replace_forward(module, partial(self._forward, module), undo)

    def _forward(self, norm: Any, inputs: Tensor) -> Tensor:
        if not norm.training:
            return _BatchNorm.forward(norm, inputs)
        values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        axes, shape = [0, *range(2, inputs.ndim)], (1, -1, *[1] * (inputs.ndim - 2))
        variance, mean = (each.double() for each in torch.var_mean(values, axes, correction=0))
        own = self.weight * (inputs.numel() // inputs.shape[1])
        count, total, squares = _Sum.apply(own * torch.stack([torch.ones_like(mean), mean, variance + mean**2]))
        mean = total / count
        variance = (squares / count - mean**2).clamp(min=0)
        if norm.track_running_stats:
            with torch.no_grad():
                norm.num_batches_tracked += 1
                share = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
                norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), share)
                norm.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(norm.running_var.dtype), share)
        scale = torch.rsqrt(variance + norm.eps).to(values.dtype)
        result = (values - mean.to(values.dtype).view(shape)) * scale.view(shape)
        if norm.weight is not None:
            result = result * norm.weight.view(shape)
        if norm.bias is not None:
            result = result + norm.bias.view(shape)
        return result.to(inputs.dtype)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        torch_dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _Sum.forward(context, gradient)


def _replace_forward(module: nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    if "forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = forward
