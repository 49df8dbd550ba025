"""FedProx (Li et al., 2020)."""

from typing import Any

from pydantic import NonNegativeFloat

from segue.federated.method import Client, FederatedMethod, Message


class FedProx(FederatedMethod):
    """FedAvg, plus `mu` / 2 times the squared distance to the weights received in this round.

    Args:
        mu: The weight of the proximal term.

    Example:
        length: 20 rounds
        evaluate: {every: 5 rounds}
        federation:
          partition: {type: dirichlet, clients: 10}
          method: {type: fedprox, mu: 0.1}
    """

    def __init__(self, mu: NonNegativeFloat = 0.01) -> None:
        self.mu = mu

    def receive(self, client: Client, message: Message) -> None:
        super().receive(client, message)
        live = client.weights.parameters
        received = message["weights"]
        self._pairs = [(live[key], received[key]) for key in live if key in received]

    def loss(self, client: Client) -> dict[str, Any]:
        distances = [(live - received).square().sum() for live, received in self._pairs]
        return {"proximal": self.mu / 2 * sum(distances)} if distances else {}
