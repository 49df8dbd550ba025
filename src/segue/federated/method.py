"""What a federated method is, and what it is given. The base class is FedAvg."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from segue.engine.context import Context
from segue.federated.resident import Resident, Weights
from segue.lifelong.base import LifelongMethod, TaskData

Message = dict[str, Any]


@dataclass
class Client:
    """One client in one round. `ctx.task` is the resident task, and `weights` reads and writes its tensors."""

    name: str
    samples: int
    task_index: int
    starts_task: bool
    ends_task: bool
    """It moves on after this round."""
    memory: dict[str, Any]
    """Whatever the method puts here stays with this client, and is checkpointed."""
    weights: Resident
    ctx: Context
    data: TaskData


@dataclass
class Reply:
    client: str
    samples: int
    message: Message


class Mean:
    """A weighted mean by key that holds only its sums. In doubles, so that the mean of one is that one."""

    def __init__(self) -> None:
        self._sums: Weights = {}
        self._counts: dict[str, Any] = {}

    def add(self, tensors: Weights, count: float | Tensor) -> None:
        for key, tensor in tensors.items():
            if key not in self._sums:
                self._sums[key] = torch.zeros_like(tensor, dtype=torch.float32 if tensor.is_mps else torch.float64)
            if isinstance(count, Tensor):
                self._sums[key].addcmul_(tensor, count)
            else:
                self._sums[key].add_(tensor, alpha=count)
            self._counts[key] = self._counts.get(key, 0) + count

    def result(self, before: Weights) -> Weights:
        """An entry that nobody gave stays as it was."""
        found = {}
        for key, total in self._sums.items():
            mean = (total / self._counts[key]).where(torch.as_tensor(self._counts[key] > 0), before[key])
            found[key] = (mean if before[key].is_floating_point() else mean.round()).to(before[key].dtype)
        return found


class Server:
    """`weights` are the global ones that clients share. `state` is the method's, and is checkpointed."""

    def __init__(self, resident: Resident, make_optimizer: Any) -> None:
        self.weights, self.state = resident.get(resident.shared), dict[str, Any]()
        self._stepped = {key: self.weights[key].clone() for key in resident.shared if key in resident.parameters}
        self.optimizer = make_optimizer(list(self._stepped.values())) if self._stepped else None

    def move_to(self, mean: Weights) -> None:
        """Take these weights or, with a server optimizer, step against the way to them. Buffers are just taken."""
        if self.optimizer and mean:
            for key, tensor in self._stepped.items():
                tensor.grad = tensor.copy_(self.weights[key]) - mean.get(key, tensor)
            self.optimizer.step()
            mean = mean | {key: tensor.clone() for key, tensor in self._stepped.items()}
        self.weights = self.weights | mean


class FederatedMethod:
    """FedAvg: the mean of the clients' weights, by their sample counts.

    In a round each client gets `send`, `receive`, the ordinary loop with `loss`, and `reply`, and the server `merge`.
    `merge` runs on every process and the others on one, so only `merge` may change the server.
    """

    personal = False
    """Whether a client's own model is what counts, so that all its weights are kept and scored."""
    lifelong: LifelongMethod | None = None

    def prepare(self, task: nn.Module, clients: int, tasks: int) -> nn.Module | None:
        """May attach hooks, and return a module of further parameters. Those train, and stay with each client."""
        return None

    def local(self, task: nn.Module) -> Iterable[str]:
        """Keys of the task's state that never leave a client."""
        return ()

    def server_optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer | None:
        return None

    def send(self, server: Server, client: Client) -> Message:
        return {"weights": server.weights}

    def receive(self, client: Client, message: Message) -> None:
        client.weights.put(message["weights"])

    def loss(self, client: Client) -> dict[str, Tensor]:
        """Further loss terms, for each pass."""
        return {}

    def reply(self, client: Client) -> Message:
        return {"weights": client.weights.get(client.weights.shared)}

    def merge(self, server: Server, replies: Iterator[Reply]) -> None:
        """Clients train as `replies` is read, so change the server only after reading them all."""
        mean = Mean()
        for reply in replies:
            mean.add(reply.message["weights"], reply.samples)
        server.move_to(mean.result(server.weights))

    def scoring(self, task_index: int) -> AbstractContextManager[Any]:
        """Surrounds the evaluation of a client's own model on one of its tasks."""
        return nullcontext()

    def close(self) -> None:
        """Take off whatever `prepare` attached."""
