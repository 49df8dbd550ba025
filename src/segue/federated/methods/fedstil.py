"""Federated spatial-temporal incremental learning (Zhang, Gao and Zhang, 2022)."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from segue.engine.context import Context
from segue.engine.evaluation import evaluating
from segue.federated.method import Client, FederatedMethod, Mean, Message, Reply, Server
from segue.federated.resident import Composition, per_row
from segue.lifelong.base import TaskData
from segue.lifelong.methods.replay import Replay, labels_in

Fraction = Annotated[float, Field(ge=0, le=1)]


class _Reached(Exception):
    """Carries the input of the first layer that trains."""


def prototypes(ctx: Context, data: TaskData) -> Iterator[tuple[Tensor, Tensor]]:
    """Batch by batch, what the frozen early layers make of the samples, and their identities."""

    def stop(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _Reached(inputs[0])

    for batch in data.batches():
        with ExitStack() as hooks, torch.no_grad():
            for layer in ctx.task.modules():
                if any(each.requires_grad for each in layer.parameters(recurse=False)):
                    hooks.enter_context(layer.register_forward_pre_hook(stop, prepend=True))
            try:
                ctx.task.loss(data.for_model(batch), ctx)
            except _Reached as reached:
                found = reached.args[0].flatten(1).float()
        yield found, labels_in(batch)


def relevance(own: Tensor, theirs: list[Tensor], decay: float) -> float:
    """The inverse KL divergence from one task's feature to each of another client's, the older ones discounted."""
    mine = own.cpu().double().log_softmax(0)
    others = [each.cpu().double().log_softmax(0) for each in reversed(theirs)]
    divergences = [float((mine.exp() * (mine - each)).sum()) for each in others]
    return sum(decay**age / max(divergence, 1e-12) for age, divergence in enumerate(divergences))


class NearestToMean(Replay):
    """Keeps the samples whose prototypes lie nearest to their identity's mean."""

    def choose(self, ctx: Context, data: TaskData) -> Iterator[np.ndarray]:
        labels = torch.cat([labels_in(batch).cpu() for batch in data.batches()])
        for label in labels.unique():
            rows = (labels == label).nonzero()[:, 0].numpy()
            own = torch.cat([found for found, _ in prototypes(ctx, data.only(rows))])
            yield rows[(own - own.mean(0)).square().sum(1).argsort(stable=True).cpu().numpy()]


class _Parts(nn.Module):
    def __init__(self, weight: Tensor, peers: int) -> None:
        super().__init__()
        self.attention, self.mix = nn.Parameter(weight.new_ones(per_row(weight))), nn.Parameter(weight.new_zeros(peers))
        self.bases = weight[None]


class FedSTIL(FederatedMethod):
    """The trained layers are B * alpha + A, where B is a mix of the other clients' weights, by how alike tasks are.

    Each round starts from alpha = `attention` and A = (1 - `attention`) x the client's last weights. `decay` discounts
    a task for each later one, and `tie` weighs the L1 distance from the round's first weights. A client rehearses
    `memory` samples. With `learn_mix` it gets the others' weights one by one, and learns their mix for each layer.
    """

    personal = True

    def __init__(
        self,
        attention: Fraction = 0.8,
        decay: Fraction = 0.5,
        tie: NonNegativeFloat = 1e-5,
        memory: PositiveInt = 500,
        learn_mix: bool = False,
    ) -> None:
        self.attention, self.decay, self.tie, self.learn_mix = attention, decay, tie, learn_mix
        self.lifelong = NearestToMean(memory)

    def prepare(self, task: nn.Module, clients: int, tasks: int) -> nn.Module:
        self.composition, peers = Composition(task), max(clients - 1, 1) if self.learn_mix else 1
        self.parts = {key: _Parts(layer.weight.detach(), peers) for key, layer in self.composition.layers.items()}
        return nn.ModuleList(self.parts.values())

    def send(self, server: Server, client: Client) -> Message:
        """A new task's feature is used at once. Its bytes are counted with the reply that leaves it on the server."""
        others = [each for name, each in server.state.items() if name != client.name]
        own = server.state.get(client.name, {}).get("features", {}).get(client.task_index)
        if own is None and others:
            own = self._feature(client)
        scores = [relevance(own, list(each["features"].values()), self.decay) for each in others] or [1.0]
        bases, shares = [each["weights"] for each in others] or [server.weights], [s / sum(scores) for s in scores]
        if self.learn_mix:
            return {"bases": bases, "shares": shares}
        return {"bases": [_mixed(bases, shares)], "shares": [1.0]}

    @torch.no_grad()
    def receive(self, client: Client, message: Message) -> None:
        bases, shares, last = message["bases"], message["shares"], client.weights.get(client.weights.shared)
        client.weights.put(_mixed([_mixed(bases, shares), last], [self.attention, 1 - self.attention]))
        self._composed = {key: parts for key, parts in self.parts.items() if key in last}
        for key, parts in self._composed.items():
            parts.bases = torch.stack([each[key] for each in bases])
            parts.mix[: len(shares)] = torch.tensor(shares).clamp(min=1e-12).log()
            parts.attention.fill_(self.attention)
            client.weights.put({key: (1 - self.attention) * last[key]})
        self.composition.compose = self._compose
        self._first = {key: self._compose(key, client.weights.parameters[key]) for key in self._composed}

    def loss(self, client: Client) -> dict[str, Any]:
        moved = [
            (self._compose(key, client.weights.parameters[key]) - at).abs().sum() for key, at in self._first.items()
        ]
        return {"tie": self.tie * sum(moved)} if moved else {}

    @torch.no_grad()
    def reply(self, client: Client) -> Message:
        client.weights.put({key: self._compose(key, client.weights.parameters[key]) for key in self._composed})
        self.composition.compose = None
        if client.memory.get("described") == client.task_index:
            return super().reply(client)
        client.memory["described"] = client.task_index
        return super().reply(client) | {"features": {client.task_index: self._feature(client)}}

    def merge(self, server: Server, replies: Iterator[Reply]) -> None:
        received = list(replies)
        super().merge(server, iter(received))
        for reply in received:
            features = server.state.get(reply.client, {}).get("features", {}) | reply.message.get("features", {})
            server.state[reply.client] = {"weights": reply.message["weights"], "features": features}

    def close(self) -> None:
        self.composition.close()

    def _compose(self, key: str, own: Tensor) -> Tensor:
        if (parts := self._composed.get(key)) is None:
            return own
        return torch.tensordot(parts.mix[: len(parts.bases)].softmax(0), parts.bases, 1) * parts.attention + own

    def _feature(self, client: Client) -> Tensor:
        with evaluating(client.ctx.task):
            return (
                torch.stack([found.sum(0) for found, _ in prototypes(client.ctx, client.data)]).sum(0) / client.samples
            )


def _mixed(weights: list[dict[str, Tensor]], shares: list[float]) -> dict[str, Tensor]:
    mean = Mean()
    for each, share in zip(weights, shares, strict=True):
        mean.add(each, share)
    return mean.result(weights[0])
