"""The baseline without communication."""

from collections.abc import Iterable

from torch import nn

from segue.federated.method import FederatedMethod


class Local(FederatedMethod):
    """Each client trains alone, and nothing travels.

    Example:
        length: 20 rounds
        evaluate: {every: 5 rounds}
        federation:
          partition: {type: dirichlet, clients: 10}
          method: local
    """

    personal = True

    def local(self, task: nn.Module) -> Iterable[str]:
        return task.state_dict()
