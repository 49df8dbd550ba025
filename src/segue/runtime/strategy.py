"""How processes share the work."""

import torch
from torch import Tensor, nn


class Strategy:
    """One process.

    This is also the base class of all strategies. In each update the engine calls `start_gradients`, then `start_pass`
    and `backward` for each micro-batch, then `finish_gradients`. `finish_step` follows the optimizers' steps.

    Attributes:
        lockstep: Whether every process must make the same passes, because they communicate within them.

    Example:
        >>> import segue
        >>> class SumAtTheEnd(segue.Strategy):
        ...     def start_gradients(self, parameters):
        ...         self.parameters = parameters
        ...
        ...     def finish_gradients(self):
        ...         for parameter in self.parameters:
        ...             parameter.grad = segue.dist.all_reduce(parameter.grad)
    """

    lockstep = False

    def check(self, task: nn.Module) -> None:
        """Refuse a task that cannot be shared out. This is called on one process too, so that `segue check` finds it.

        Args:
            task: The task, before `prepare`.
        """

    def prepare(self, task: nn.Module, device: torch.device) -> None:
        """Put the task on the device, in place.

        Args:
            task: The task with its first weights. Its optimizers are built afterwards.
            device: This process's device.
        """
        task.to(device)

    def start_gradients(self, parameters: list[nn.Parameter]) -> None:
        """The passes of one update are about to begin.

        Args:
            parameters: Those that will accumulate gradients.
        """

    def start_pass(self, last: bool) -> None:
        """A forward and backward pass is about to begin.

        Args:
            last: No other pass follows before the update.
        """

    def backward(self, loss: Tensor, only: list[nn.Parameter] | None) -> None:
        """Run the backward pass.

        Args:
            loss: It is already weighted by its share of the global batch, so gradients are to be summed.
            only: The parameters that get gradients, or None for all.
        """
        loss.backward(inputs=only)

    def finish_gradients(self) -> None:
        """On return, every process has the gradient of the global batch."""

    def finish_step(self) -> None:
        """On return, every process has the same buffers."""

    def place(self, key: str, tensor: Tensor) -> Tensor:
        """This process's part of a tensor from a checkpoint.

        Args:
            key: The name under which the checkpoint holds the tensor.
            tensor: The whole tensor, on the CPU.
        """
        return tensor

    def release(self) -> None:
        """The stage is over. Take off whatever was attached to the task."""
