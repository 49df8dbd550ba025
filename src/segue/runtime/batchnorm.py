"""BatchNorm over all processes. Unlike torch's SyncBatchNorm, it runs on the CPU and can leave out a dummy pass."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as torch_dist
from torch import Tensor, nn

from segue._utils.torch_private import BatchNorm
from segue.runtime.modules import replace_forward


class SyncedBatchNorm:
    """Replaces the `forward` of the task's BatchNorm layers until `cleanup` closes."""

    def __init__(self, task: nn.Module, cleanup: ExitStack) -> None:
        self.counts_this_pass = True
        for module in task.modules():
            if isinstance(module, BatchNorm) and type(module).forward is BatchNorm.forward:
                replace_forward(module, partial(self._forward, module), cleanup)

    def _forward(self, norm: BatchNorm, inputs: Tensor) -> Tensor:
        if not norm.training:
            return BatchNorm.forward(norm, inputs)
        values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        count, mean, variance = self._statistics(values)
        if norm.track_running_stats:
            _update_running_statistics(norm, count, mean, variance)

        per_channel = (1, -1, *[1] * (inputs.ndim - 2))
        scale = torch.rsqrt(variance + norm.eps).to(values.dtype)
        result = (values - mean.to(values.dtype).view(per_channel)) * scale.view(per_channel)
        if norm.weight is not None:
            result = result * norm.weight.view(per_channel)
        if norm.bias is not None:
            result = result + norm.bias.view(per_channel)
        return result.to(inputs.dtype)

    def _statistics(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each channel's count, mean and variance over all processes."""
        variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
        variance = variance.double()
        mean = mean.double()
        local_count = float(self.counts_this_pass) * (values.numel() // values.shape[1])
        local_sums = local_count * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        count, total, squares = _SumOverProcesses.apply(local_sums)
        mean = total / count
        return count, mean, (squares / count - mean**2).clamp(min=0)


@torch.no_grad()
def _update_running_statistics(norm: Any, count: Tensor, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked += 1
    momentum = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    unbiased = variance * count / (count - 1).clamp(min=1)
    norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), momentum)
    norm.running_var.lerp_(unbiased.to(norm.running_var.dtype), momentum)


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(context: object, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        torch_dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _SumOverProcesses.forward(context, gradient)
