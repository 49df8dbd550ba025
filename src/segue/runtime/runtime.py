"""Where and how one stage's passes run."""

from dataclasses import dataclass

import torch
from torch import Tensor

from segue.runtime.batchnorm import SyncedBatchNorm
from segue.runtime.device import Precision
from segue.runtime.strategy import Strategy


@dataclass
class Runtime:
    device: torch.device
    precision: Precision
    strategy: Strategy
    lockstep: bool
    """Every process must make the same number of passes, because they communicate within them."""
    synced_batchnorm: SyncedBatchNorm | None = None

    def start_pass(self, is_last: bool, is_dummy: bool) -> None:
        self.strategy.start_pass(is_last)
        if self.synced_batchnorm:
            self.synced_batchnorm.counts_this_pass = not is_dummy

    def place(self, key: str, tensor: Tensor, on_device: bool) -> Tensor:
        """Put a tensor from a checkpoint where this process needs it."""
        placed = self.strategy.place(key, tensor)
        if on_device and placed is tensor:
            return tensor.to(self.device)
        return placed
