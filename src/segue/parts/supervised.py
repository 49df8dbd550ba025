"""Tasks on (input, target) samples."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from segue._utils import trees
from segue.config.spec import Component
from segue.data.fields import input_key, target_key
from segue.engine.context import Context
from segue.engine.task import Count, Scored, Task
from segue.errors import InputError
from segue.parts.accuracy import Accuracy
from segue.parts.visualizers import labels

Loss = Annotated[Callable[[Any, Any], Tensor], Component("loss")]


class Supervised(Task):
    """Applies each loss to `(model(x), y)`. Metrics are updated with the same pair."""

    def __init__(self, model: nn.Module, losses: dict[str, Loss]) -> None:
        super().__init__()
        if not losses:
            raise InputError("needs at least one loss")
        self.model, self.terms = model, dict(losses)
        self.losses = nn.ModuleDict({name: loss for name, loss in losses.items() if isinstance(loss, nn.Module)})
        self._bound = [
            name for name, loss in losses.items() if isinstance(loss, partial) and trees.tensors(loss.keywords)
        ]
        self._sums = {name: None for name, loss in losses.items() if _setting(loss, "reduction", "mean") == "sum"}
        by_class = {name: loss for name, loss in losses.items() if _takes_class_numbers(loss)}
        self._ignored = {name: _setting(loss, "ignore_index", -100) for name, loss in by_class.items()}

    def pair(self, batch: Any) -> tuple[Any, Any]:
        if type(batch) is tuple and len(batch) == 2:
            return batch
        fields = trees.branches(batch) or {}
        inputs = fields.pop(input_key(fields)) if fields else None
        key = next(iter(fields)) if len(fields) == 1 else target_key(fields)
        if key is None:
            raise InputError("this task takes samples of (input, target); a `pick` transform can choose those two")
        return inputs, fields[key]

    def loss(self, batch: Any, ctx: Context) -> dict[str, Tensor]:
        inputs, targets = self.pair(batch)
        return self.compare(self.predict(inputs), targets)

    def predict(self, batch: Any) -> Any:
        return self.model(batch)

    def compare(self, outputs: Any, targets: Any) -> dict[str, Tensor]:
        if outputs is None:
            raise InputError("the model returned None")
        self._move_bound_tensors(targets)
        return {
            name: loss(*_deterministic(outputs, targets)) if name in self._ignored else loss(outputs, targets)
            for name, loss in self.terms.items()
        }

    def count(self, batch: Any) -> dict[str, Count]:
        targets = self.pair(batch)[1]
        self._move_bound_tensors(targets)
        counts: dict[str, Count] = {}
        for name, ignored in (
            self._ignored.items() if isinstance(targets, Tensor) and not targets.is_floating_point() else ()
        ):
            weight = _setting(self.terms[name], "weight", None)
            if weight is not None:
                counts[name] = weight[targets[targets != ignored]].sum()
            elif targets.is_cpu:
                counts[name] = int(np.count_nonzero(targets.numpy() != ignored))
            elif targets.ndim > 1 or ignored != -100:
                # Counting on a GPU makes every step wait for it, so plain labels there count as one each.
                counts[name] = (targets != ignored).count_nonzero()
        return counts | self._sums

    def evaluate(self, batch: Any, ctx: Context) -> Scored:
        inputs, targets = self.pair(batch)
        outputs = self.predict(inputs)
        return Scored((outputs, targets), self.compare(outputs, targets))

    def _move_bound_tensors(self, targets: Any) -> None:
        """A loss function's class weights are no buffers, so moving the task leaves them behind."""
        for name in self._bound:
            loss: Any = self.terms[name]
            self.terms[name] = partial(loss, **trees.to_device(loss.keywords, trees.tensors(targets)[0].device))


class Classification(Supervised):
    """`supervised`, with cross-entropy and `accuracy` as defaults. Its inputs may be images, clips or any other."""

    predictor = "classes"

    def __init__(self, model: nn.Module, losses: dict[str, Loss] | None = None) -> None:
        super().__init__(model, {"ce": nn.CrossEntropyLoss()} if losses is None else losses)

    def default_metrics(self) -> dict[str, Any]:
        return {"accuracy": Accuracy(ignore_index=_setting(next(iter(self.terms.values())), "ignore_index", -100))}

    def default_visualizers(self) -> dict[str, Any]:
        return {"predictions": labels}


def _deterministic(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """torch refuses a deterministic loss over pixels on a GPU, but not one over rows."""
    if torch.are_deterministic_algorithms_enabled() and not scores.is_cpu and scores.ndim == targets.ndim + 1 > 2:
        return scores.movedim(1, -1).flatten(0, -2), targets.flatten()
    return scores, targets


def _takes_class_numbers(loss: Any) -> bool:
    function = getattr(loss, "func", loss)
    return isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or function in (
        nn.functional.cross_entropy,
        nn.functional.nll_loss,
    )


def _setting(loss: Any, name: str, default: Any) -> Any:
    """From a loss module, or from the arguments bound to a loss function."""
    return (
        getattr(loss, name, default)
        if isinstance(loss, nn.Module)
        else getattr(loss, "keywords", {}).get(name, default)
    )
