"""How processes share the work. This base class is the strategy for one."""

import torch
from torch import Tensor, nn


class Strategy:
    """One process."""

    lockstep = False
    """Whether every process must make the same passes, because they communicate within them."""

    def check(self, task: nn.Module) -> None:
        """Refuse a task that cannot be shared out. One process asks too, so that `segue check` finds it."""

    def prepare(self, task: nn.Module, device: torch.device) -> None:
        """Put the task on the device, in place."""
        task.to(device)

    def start_gradients(self, parameters: list[nn.Parameter]) -> None:
        """These parameters are about to accumulate their gradients for one update."""

    def start_pass(self, last: bool) -> None:
        """A forward and backward pass begins; `last` says that no other follows before the update."""

    def backward(self, loss: Tensor, only: list[nn.Parameter] | None) -> None:
        """The loss is already weighted by its share of the global batch, so gradients are to be summed."""
        loss.backward(inputs=only)

    def finish_gradients(self) -> None:
        """On return, every process has the gradient of the global batch."""

    def finish_step(self) -> None:
        """On return, every process has the same buffers."""

    def place(self, key: str, tensor: Tensor) -> Tensor:
        """This process's part of a whole tensor that a checkpoint holds under `key`."""
        return tensor

    def release(self) -> None:
        """The stage is over: take off whatever was attached to the task."""
