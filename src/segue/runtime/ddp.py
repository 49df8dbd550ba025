"""Data parallelism: every process has the whole task, and gradients are summed in buckets during the backward pass.

torch's wrapper is not used. It regroups its buckets after the first step, which changes the order of the sums and so
the bits after a resume; it needs a pass on every process; and it syncs only what runs inside its own `forward`.
"""

from typing import Any

import torch
import torch.distributed as torch_dist
from pydantic import PositiveFloat
from torch import Tensor, nn

from segue import dist
from segue.errors import InputError
from segue.runtime.strategy import Strategy


class Parallel(Strategy):
    """What all strategies for several processes share: rank 0's weights at the start, and its buffers at each step."""

    def prepare(self, task: nn.Module, device: torch.device) -> None:
        super().prepare(task, device)
        for tensor in (*task.parameters(), *task.buffers()):
            _broadcast([tensor])
        self.watch_buffers(task)

    def watch_buffers(self, task: nn.Module) -> None:
        saved = task.state_dict().keys()
        self._buffers = [
            (module, name)
            for prefix, module in task.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if f"{prefix}.{name}".lstrip(".") in saved
        ]

    def finish_step(self) -> None:
        _broadcast([getattr(module, name) for module, name in self._buffers])


@torch.no_grad()
def _broadcast(tensors: list[Tensor]) -> None:
    """In one message, whatever their types."""
    if not tensors or dist.size() == 1:
        return
    tensors = sorted(tensors, key=Tensor.element_size, reverse=True)  # So that each starts on a multiple of its width.
    message = torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])
    torch_dist.broadcast(message, 0)
    if dist.rank():
        for tensor, piece in zip(tensors, message.split([tensor.nbytes for tensor in tensors]), strict=True):
            tensor.copy_(piece.view(tensor.dtype).view(tensor.shape))


class _Bucket:
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes) + len(parameters))
        # The tail counts who had a gradient: a parameter that no process used must keep None, as it would on one.
        *pieces, self.users = self.flat.split([*sizes, len(parameters)])
        self.views = [
            piece.as_strided(each.shape, torch.empty_like(each, device="meta").stride())
            for piece, each in zip(pieces, parameters, strict=True)
        ]
        self.waiting_for = 0

    def send(self) -> Any:
        self.users.fill_(1)
        self.unused = [index for index, parameter in enumerate(self.parameters) if parameter.grad is None]
        for index, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            if parameter.grad is None:
                view.zero_()
                self.users[index] = 0
            elif parameter.grad.is_sparse:
                raise InputError(
                    "sparse gradients cannot be summed over processes; build the embedding with sparse=False"
                )
            else:
                view.copy_(parameter.grad)
            parameter.grad = None
        return torch_dist.all_reduce(self.flat, async_op=True)

    def receive(self) -> None:
        users = self.users.tolist() if self.unused else None
        for index, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            if parameter.grad is not None:
                raise InputError(
                    "a gradient arrived twice in one pass; use torch's checkpoint with use_reentrant=False"
                )
            parameter.grad = view if users is None or users[index] else None


class DDP(Parallel):
    """Every process holds the whole task and a share of each batch."""

    def __init__(self, bucket_mb: PositiveFloat = 25.0) -> None:
        self.bucket_bytes = bucket_mb * 2**20
        self._layouts: dict[int, list[_Bucket]] = {}
        self._bucket_of: dict[int, dict[int, _Bucket]] = {}
        self._hooks: list[Any] = []
        self._sending = False

    def start_gradients(self, parameters: list[nn.Parameter]) -> None:
        self._phase = id(parameters)
        if self._phase not in self._layouts:
            self._lay_out(parameters)
        self._buckets = self._layouts[self._phase]
        self._sent: list[Any] = []
        for bucket in self._buckets:
            bucket.waiting_for = len(bucket.parameters)

    def start_pass(self, last: bool) -> None:
        self._sending = last

    def finish_gradients(self) -> None:
        self._sending = False
        self._sent += [bucket.send() for bucket in self._buckets[len(self._sent) :]]
        for bucket, transfer in zip(self._buckets, self._sent, strict=True):
            transfer.wait()
            bucket.receive()

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _lay_out(self, parameters: list[nn.Parameter]) -> None:
        """Last parameter first, which is roughly the order in which gradients appear."""
        groups: list[list[nn.Parameter]] = []
        filled = 0
        hooked = {key for buckets in self._bucket_of.values() for key in buckets}
        for parameter in reversed(parameters):
            if not groups or filled >= self.bucket_bytes or groups[-1][0].dtype != parameter.dtype:
                groups.append([])
                filled = 0
            groups[-1].append(parameter)
            filled += parameter.nbytes
            if id(parameter) not in hooked:
                self._hooks.append(parameter.register_post_accumulate_grad_hook(self._on_gradient))
        buckets = self._layouts[self._phase] = [_Bucket(group) for group in groups]
        self._bucket_of[self._phase] = {id(each): bucket for bucket in buckets for each in bucket.parameters}

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._sending and (bucket := self._bucket_of[self._phase].get(id(parameter))):
            bucket.waiting_for -= 1
            # Always in the same order, whichever is ready first.
            while len(self._sent) < len(self._buckets) and self._buckets[len(self._sent)].waiting_for == 0:
                self._sent.append(self._buckets[len(self._sent)].send())
