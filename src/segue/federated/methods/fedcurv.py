"""FedCurv (Shoham et al., 2019)."""

from collections.abc import Iterator

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from segue.federated.method import Client, FederatedMethod, Message, Reply, Server
from segue.lifelong.methods.importance import fisher, weighted_distance


class FedCurv(FederatedMethod):
    """FedAvg, plus `strength` x the sum of F_j (w - w_j)^2 over the other clients j of the last round.

    Args:
        strength: The weight of the penalty.
        samples: How many of a client's samples its Fisher information F is estimated from.

    Example:
        length: 20 rounds
        evaluate: {every: 5 rounds}
        federation:
          partition: {type: dirichlet, clients: 10}
          method: {type: fedcurv, strength: 10}
    """

    def __init__(self, strength: NonNegativeFloat = 1.0, samples: PositiveInt = 32) -> None:
        self.strength = strength
        self.samples = samples

    def send(self, server: Server, client: Client) -> Message:
        message = super().send(server, client)
        senders = server.state.get("senders", ())
        if any(name != client.name for name in senders):
            message |= {"sums": server.state["sums"], "with_own": client.name in senders}
        return message

    def receive(self, client: Client, message: Message) -> None:
        super().receive(client, message)
        self._importance = {}
        self._anchor = {}
        for key, sums in message.get("sums", {}).items():
            # The sum of parabolas is, but for a constant, one parabola around their weighted mean.
            sums_of_others = sums - client.memory["sent"][key] if message["with_own"] else sums
            importance, moment = sums_of_others
            is_real = importance > 1e-5 * sums[0]  # What is left of a subtraction may be rounding alone.
            self._importance[key] = importance * is_real
            self._anchor[key] = (moment / importance).where(is_real, 0)

    def loss(self, client: Client) -> dict[str, Tensor]:
        if not self._importance:
            return {}
        return {"curvature": self.strength * weighted_distance(client.ctx.task, self._importance, self._anchor)}

    def reply(self, client: Client) -> Message:
        message = super().reply(client)
        information = fisher(client.ctx, client.data.some(self.samples))
        message["fisher"] = {key: tensor for key, tensor in information.items() if key in message["weights"]}
        client.memory["sent"] = _summands(message)
        return message

    def merge(self, server: Server, replies: Iterator[Reply]) -> None:
        senders = []
        sums: dict[str, Tensor] = {}

        def summing_on_the_way() -> Iterator[Reply]:
            for reply in replies:
                senders.append(reply.client)
                for key, summand in _summands(reply.message).items():
                    sums[key] = sums.get(key, 0) + summand
                yield reply

        super().merge(server, summing_on_the_way())
        server.state = {"senders": senders, "sums": sums}


def _summands(message: Message) -> dict[str, Tensor]:
    """F and F w, stacked."""
    weights = message["weights"]
    return {key: torch.stack([values, values * weights[key]]) for key, values in message["fisher"].items()}
