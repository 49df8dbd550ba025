"""The task of predicting the next token."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from segue import Context, Scored, Task

_IGNORE_INDEX = -100
"""The target that torch's cross-entropy leaves out."""
_LARGEST_EXPONENT = 700
"""`math.exp` overflows a little above this."""


def perplexity(losses: Tensor, tokens: Tensor) -> float:
    """The exponential of the mean loss per token, from each sample's summed loss and token count."""
    mean_loss = float(losses.detach().double().sum() / tokens.sum())
    return math.exp(min(mean_loss, _LARGEST_EXPONENT))


perplexity.higher_is_better = False  # type: ignore[attr-defined]


class LanguageModel(Task):
    """A causal model on token ids, or on mappings of `input_ids` with an optional `attention_mask` and `labels`.

    The loss is a mean over tokens, and the default metric is `perplexity`.

    Args:
        model: Takes token ids, and gives scores of shape (samples, tokens, vocabulary) or an object with `logits`.

    Example:
        task:
          _delete_: true
          type: language_model
          model: {type: causal_lm, name: gpt2}
        data:
          train:
            dataset: {_delete_: true, type: text, path: train.txt, tokenizer: gpt2}
          val:
            dataset: {_delete_: true, type: text, path: val.txt, tokenizer: gpt2}
    """

    predictor = "continuation"

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def count(self, batch: Any) -> Tensor:
        return (_next_tokens(batch) != _IGNORE_INDEX).sum()

    def loss(self, batch: Any, ctx: Context) -> Tensor:
        return self._token_losses(batch).sum() / self.count(batch).clamp(min=1)

    def evaluate(self, batch: Any, ctx: Context) -> Scored:
        sample_losses = self._token_losses(batch).sum(1)
        token_counts = (_next_tokens(batch) != _IGNORE_INDEX).sum(1)
        mean_loss = sample_losses.sum() / token_counts.sum().clamp(min=1)
        return Scored((sample_losses, token_counts), mean_loss)

    def predict(self, batch: Any) -> Tensor:
        fields = _as_fields(batch)
        options: dict[str, Tensor | bool] = {}
        if "attention_mask" in fields:
            options["attention_mask"] = fields["attention_mask"]
        if hasattr(self.model, "generation_config"):
            # A Hugging Face model would keep keys and values that only generation needs.
            options["use_cache"] = False
        outputs = self.model(fields["input_ids"], **options)
        return getattr(outputs, "logits", outputs)

    def default_metrics(self) -> dict[str, Any]:
        return {"perplexity": perplexity}

    def _token_losses(self, batch: Any) -> Tensor:
        """The loss at each position, of shape (samples, tokens). It is 0 where there is no target."""
        targets = _next_tokens(batch)
        scores = self.predict(batch).flatten(0, 1).float()
        losses = functional.cross_entropy(scores, targets.flatten(), reduction="none")
        return losses.view_as(targets)


def _as_fields(batch: Any) -> Mapping[str, Tensor]:
    return batch if isinstance(batch, Mapping) else {"input_ids": batch}


def _next_tokens(batch: Any) -> Tensor:
    """The target of each position. Shifting and padding the labels is far cheaper than cutting the scores."""
    fields = _as_fields(batch)
    labels = fields["labels"] if "labels" in fields else fields["input_ids"]
    targets = labels[:, 1:]
    if "attention_mask" in fields:
        # A target counts only if neither it nor the token before it is padding.
        is_real = fields["attention_mask"] != 0
        targets = targets.where(is_real[:, 1:] & is_real[:, :-1], _IGNORE_INDEX)
    return functional.pad(targets, (0, 1), value=_IGNORE_INDEX)
