"""torchmetrics takes a batch whose scores all lie in [0, 1] for probabilities. Here that is decided once instead."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_MOST_VALUES_HELD = 2**22
"""So many scores within [0, 1], and none outside, are probabilities."""


class LogitGuard:
    """Batches that could be either wait, until one that must be logits comes or the split ends."""

    def __init__(self, takes_softmax: bool) -> None:
        self._takes_softmax = takes_softmax
        self.reset()

    @classmethod
    def for_metric(cls, metric: object) -> "LogitGuard | None":
        """None unless the metric is, or holds, one of torchmetrics' for classification."""
        for module in metric.modules() if isinstance(metric, nn.Module) else ():
            if any(base.__module__.startswith("torchmetrics.classification") for base in type(module).__mro__):
                return cls(takes_softmax=hasattr(module, "num_classes") and not hasattr(module, "num_labels"))
        return None

    def reset(self) -> None:
        self._are_logits: bool | None = None
        self._waiting: list[Any] = []
        self._values_held = 0

    def admit(self, outputs: Any, task_says: str | None) -> Iterator[Any]:
        """The batches that can be scored now. `task_says` is what the task has found its outputs to be."""
        scores = _scores_in(outputs)
        if scores is None:
            yield outputs
            return
        could_be_probabilities = bool(((scores >= 0) & (scores <= 1)).all())
        if self._are_logits is None:
            self._values_held += scores.numel()
            if task_says:
                self._are_logits = task_says == "logits"
            elif not could_be_probabilities or self._values_held > _MOST_VALUES_HELD:
                self._are_logits = not could_be_probabilities
        if self._are_logits is None:
            self._waiting.append(outputs)
            return
        yield from self.release()
        yield self._unmistakable(outputs) if could_be_probabilities else outputs

    def release(self) -> Iterator[Any]:
        waiting = self._waiting
        self._waiting = []
        return map(self._unmistakable, waiting)

    def _unmistakable(self, outputs: Any) -> Any:
        """Logits become what torchmetrics would make of them if it knew."""
        scores = _scores_in(outputs)
        if not self._are_logits or scores is None or (self._takes_softmax and scores.ndim < 2):
            return outputs
        probabilities = scores.softmax(1) if self._takes_softmax else scores.sigmoid()
        return {**outputs, "preds": probabilities} if isinstance(outputs, Mapping) else (probabilities, *outputs[1:])


def _scores_in(outputs: Any) -> Tensor | None:
    scores = None
    if isinstance(outputs, Mapping):
        scores = outputs.get("preds")
    elif isinstance(outputs, tuple) and outputs:
        scores = outputs[0]
    return scores if isinstance(scores, Tensor) and scores.is_floating_point() else None
