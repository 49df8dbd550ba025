"""The base class of tasks."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:
    from segue.engine.context import Context

Losses = Tensor | dict[str, Tensor]
Count = float | Tensor | None


@dataclass
class Scored:
    """What `evaluate` returns to report its losses from the same forward pass as its outputs."""

    outputs: Any
    losses: Losses = field(default_factory=dict)


class Task(nn.Module):
    """Owns the networks, and turns a batch into losses. Only `loss` is required.

    What it keeps in `self.model` is what `model.safetensors` holds. Without that attribute, the whole task is.
    """

    predictor = "outputs"
    """The registered predictor that `segue predict` uses, unless the config names another."""
    lockstep = False
    """Set it if `loss` communicates between processes, so that each makes the same number of passes."""

    def loss(self, batch: Any, ctx: "Context") -> Losses:
        """A mean over the micro-batch: one tensor, or named terms, which are weighted, added and each logged."""
        raise NotImplementedError(f"{type(self).__name__} has no loss(batch, ctx)")

    def count(self, batch: Any) -> Count | dict[str, Count]:
        """What the loss is a mean over, if not the samples: a number for all terms, or numbers by term.

        In the mapping, None marks a term that is a sum.
        """
        return None

    def evaluate(self, batch: Any, ctx: "Context") -> Any:
        """What the split's metrics are updated with: a tuple of arguments, a mapping of them, or one."""
        return None

    def default_metrics(self) -> dict[str, Any]:
        """New metrics for an evaluation split, beside those that it configures."""
        return {}

    def default_visualizers(self) -> dict[str, Any]:
        """Likewise for the functions that draw an evaluation's first batch."""
        return {}

    def predict(self, batch: Any) -> Any:
        """The outputs for a batch of inputs without targets."""
        return self.get_submodule("model")(batch)


def overrides(task: Task, method: str) -> bool:
    """FSDP gives the task a subclass and wraps its methods, so this looks at who defines them."""
    return any(method in vars(cls) for cls in type(task).__mro__ if cls is not Task)


def model_of(task: nn.Module) -> nn.Module:
    model = getattr(task, "model", None)
    return model if isinstance(model, nn.Module) else task
