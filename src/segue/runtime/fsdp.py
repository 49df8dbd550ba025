"""Sharded data parallelism on torch's `fully_shard`."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import distribute_tensor

from segue import dist
from segue._utils.patterns import modules
from segue.errors import InputError
from segue.runtime.ddp import Parallel
from segue.runtime.device import keep_freed_memory


class FSDP(Parallel):
    """Every process holds a slice of each parameter, and of its gradient, optimizer state and average.

    `wrap` names the modules that are gathered one at a time. By default they are the blocks of the outermost
    `ModuleList`s and `Sequential`s. With `sync_every_pass`, accumulation keeps gradients sharded, for more traffic.
    """

    lockstep = True

    def __init__(self, wrap: list[str] | None = None, sync_every_pass: bool = False) -> None:
        self.wrap, self.sync_every_pass, self._inside = wrap, sync_every_pass, False

    def check(self, task: nn.Module) -> None:
        for name, parameter in task.named_parameters():
            if not parameter.ndim:
                raise InputError(f"fsdp cannot shard the scalar parameter {name}; give it the shape (1,)")
        modules(task, self.wrap or [])

    def prepare(self, task: nn.Module, device: torch.device) -> None:
        for parameter in task.parameters():
            parameter.data = parameter.data.contiguous()
        if device.type == "cpu":
            keep_freed_memory(1)  # Keeping the gathered layers would fragment the heap, and undo the saving.
        for module in task.modules():
            if next(module.parameters(), None) is None:
                module.to(device)  # `fully_shard` moves only parameters and buffers, and a metric's state is neither.
        mesh = init_device_mesh(device.type, (dist.size(),))
        units = _blocks(task) if self.wrap is None else modules(task, self.wrap)
        for name in sorted(units, key=lambda name: -name.count(".")):
            fully_shard(units[name], mesh=mesh)
        self._task: Any = fully_shard(task, mesh=mesh, reshard_after_forward=True)
        for method in ("loss", "evaluate", "predict"):
            plain = getattr(task, method)
            register_fsdp_forward_method(task, method)
            setattr(task, method, partial(self._outermost, plain, getattr(task, method)))
        self._parameters = dict(task.named_parameters(remove_duplicate=False))
        self.watch_buffers(task)

    def _outermost(self, plain: Any, gathering: Any, *arguments: Any, **named: Any) -> Any:
        """When `loss` calls `predict`, the weights must stay gathered until `loss` returns."""
        if self._inside:
            return plain(*arguments, **named)
        self._inside = True
        try:
            return gathering(*arguments, **named)
        finally:
            self._inside = False

    def start_pass(self, last: bool) -> None:
        self._task.set_requires_gradient_sync(last or self.sync_every_pass)

    def backward(self, loss: Tensor, only: list[nn.Parameter] | None) -> None:
        (loss * dist.size()).backward()  # It averages over the processes.

    def place(self, key: str, tensor: Tensor) -> Tensor:
        like: Any = next((self._parameters[part] for part in key.split("/") if part in self._parameters), None)
        if like is None or like.shape != tensor.shape or key.startswith("hooks."):
            return tensor
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def _blocks(task: nn.Module) -> dict[str, nn.Module]:
    uses = Counter(id(parameter) for _, parameter in task.named_parameters(remove_duplicate=False))
    found: dict[str, nn.Module] = {}
    for name, container in task.named_modules():
        if isinstance(container, nn.ModuleList | nn.Sequential) and not any(
            f"{name}.".startswith(f"{b}.") for b in found
        ):
            for key, block in container.named_children():
                own = [uses[id(parameter)] for parameter in block.parameters()]
                # A tied parameter stays with the root, which reaches all its users.
                if (
                    own
                    and max(own) == 1
                    and any(True for _ in block.children())
                    and not isinstance(block, nn.ModuleList | nn.ModuleDict)
                ):
                    found[f"{name}.{key}"] = block
    return found
