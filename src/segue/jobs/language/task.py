"""Predicting the next token."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from segue.engine.context import Context
from segue.engine.task import Scored, Task

_IGNORED = -100


def perplexity(losses: Tensor, tokens: Tensor) -> float:
    """The exponential of the mean loss per token, from each sample's summed loss and token count."""
    return math.exp(min(float(losses.detach().double().sum() / tokens.sum()), 700))


perplexity.higher_is_better = False  # type: ignore[attr-defined]


class LanguageModel(Task):
    """A causal model on token ids, or on mappings of `input_ids` with an optional `attention_mask` and `labels`."""

    predictor = "continuation"

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def count(self, batch: Any) -> Tensor:
        return (_targets(batch) != _IGNORED).sum()

    def loss(self, batch: Any, ctx: Context) -> Tensor:
        return self._losses(batch).sum() / self.count(batch).clamp(min=1)

    def evaluate(self, batch: Any, ctx: Context) -> Scored:
        losses, tokens = self._losses(batch).sum(1), (_targets(batch) != _IGNORED).sum(1)
        return Scored((losses, tokens), losses.sum() / tokens.sum().clamp(min=1))

    def predict(self, batch: Any) -> Tensor:
        fields = batch if isinstance(batch, Mapping) else {"input_ids": batch}
        options = {"attention_mask": fields["attention_mask"]} if "attention_mask" in fields else {}
        options |= {"use_cache": False} if hasattr(self.model, "generation_config") else {}
        outputs = self.model(fields["input_ids"], **options)
        return getattr(outputs, "logits", outputs)

    def default_metrics(self) -> dict[str, Any]:
        return {"perplexity": perplexity}

    def _losses(self, batch: Any) -> Tensor:
        targets = _targets(batch)
        scores = self.predict(batch).flatten(0, 1).float()
        return functional.cross_entropy(scores, targets.flatten(), reduction="none").view_as(targets)


def _targets(batch: Any) -> Tensor:
    """Shifted and padded, which is far cheaper than cutting the scores."""
    fields = batch if isinstance(batch, Mapping) else {"input_ids": batch}
    labels = fields["labels" if "labels" in fields else "input_ids"][:, 1:]
    if "attention_mask" in fields:
        real = fields["attention_mask"] != 0
        labels = labels.where(real[:, 1:] & real[:, :-1], _IGNORED)
    return functional.pad(labels, (0, 1), value=_IGNORED)
