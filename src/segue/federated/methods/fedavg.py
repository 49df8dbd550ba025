"""FedAvg's close relatives. FedAvg itself (McMahan et al., 2017) is the base class of all methods."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from segue.errors import InputError
from segue.federated.method import FederatedMethod


@dataclass
class FedAvgM(FederatedMethod):
    """FedAvg with momentum on the server (Hsu et al., 2019)."""

    momentum: NonNegativeFloat = 0.9
    lr: PositiveFloat = 1.0

    def server_optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, self.lr, self.momentum)


@dataclass
class FedAdam(FederatedMethod):
    """FedAvg with Adam on the server (Reddi et al., 2021)."""

    lr: PositiveFloat = 0.01
    betas: tuple[float, float] = (0.9, 0.99)
    eps: PositiveFloat = 1e-3

    def server_optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, self.lr, self.betas, self.eps)


class FedBN(FederatedMethod):
    """FedAvg in which BatchNorm's parameters and statistics stay with each client (Li et al., 2021)."""

    def local(self, task: nn.Module) -> Iterable[str]:
        norms = {name: each for name, each in task.named_modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)}
        if not norms:
            raise InputError("fedbn keeps BatchNorm local, and the task has none")
        return [f"{name}.{key}" for name, norm in norms.items() for key in norm.state_dict()]
