"""FedCurv (Shoham et al., 2019)."""

from collections.abc import Iterator
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt

from segue.federated.method import Client, FederatedMethod, Message, Reply, Server
from segue.lifelong.methods.importance import fisher, weighted_distance


class FedCurv(FederatedMethod):
    """FedAvg, plus `strength` x the sum of F_j (w - w_j)^2 over the other clients j of the last round."""

    def __init__(self, strength: NonNegativeFloat = 1.0, samples: PositiveInt = 32) -> None:
        self.strength, self.samples = strength, samples

    def send(self, server: Server, client: Client) -> Message:
        others = [name for name in server.state.get("senders", ()) if name != client.name]
        sums = {"sums": server.state["sums"], "with_own": client.name in server.state["senders"]} if others else {}
        return super().send(server, client) | sums

    def receive(self, client: Client, message: Message) -> None:
        super().receive(client, message)
        self._importance, self._anchor = {}, {}
        for key, sums in message.get("sums", {}).items():
            # The sum of parabolas is, but for a constant, one parabola around their weighted mean.
            importance, moment = sums - client.memory["sent"][key] if message["with_own"] else sums
            real = importance > 1e-5 * sums[0]  # What is left of a subtraction may be rounding alone.
            self._importance[key], self._anchor[key] = importance * real, (moment / importance).where(real, 0)

    def loss(self, client: Client) -> dict[str, Any]:
        if not self._importance:
            return {}
        return {"curvature": self.strength * weighted_distance(client.ctx.task, self._importance, self._anchor)}

    def reply(self, client: Client) -> Message:
        message, information = super().reply(client), fisher(client.ctx, client.data.some(self.samples))
        message["fisher"] = {key: each for key, each in information.items() if key in message["weights"]}
        client.memory["sent"] = _summands(message)
        return message

    def merge(self, server: Server, replies: Iterator[Reply]) -> None:
        state: dict[str, Any] = {"senders": [], "sums": {}}

        def summing() -> Iterator[Reply]:
            for reply in replies:
                state["senders"].append(reply.client)
                state["sums"] = {key: state["sums"].get(key, 0) + new for key, new in _summands(reply.message).items()}
                yield reply

        super().merge(server, summing())
        server.state = state


def _summands(message: Message) -> dict[str, torch.Tensor]:
    """F and F w, stacked."""
    return {key: torch.stack([each, each * message["weights"][key]]) for key, each in message["fisher"].items()}
