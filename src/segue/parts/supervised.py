"""Tasks on (input, target) samples."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from segue import Component, Context, InputError, Scored, Task, toolkit
from segue.parts.accuracy import Accuracy
from segue.parts.visualizers import labels

Loss = Annotated[Callable[[Any, Any], Tensor], Component("loss")]
Count = float | Tensor | None

_TORCH_IGNORE_INDEX = -100
"""The target that torch's losses leave out by default."""


class Supervised(Task):
    """Applies each loss to `(model(x), y)`. Metrics are updated with the same pair.

    From Python:
        >>> task = Supervised(nn.Identity(), {"mse": nn.MSELoss()})
        >>> inputs, targets = task.pair({"x": torch.ones(4), "y": torch.zeros(4)})
        >>> task.compare(task.predict(inputs), targets)
        {'mse': tensor(1.)}

    Args:
        model: The network.
        losses: Loss modules or functions by name. Each becomes a term of the loss.

    Example:
        task:
          type: supervised
          model: mlp
          losses: {ce: cross_entropy}
    """

    def __init__(self, model: nn.Module, losses: dict[str, Loss]) -> None:
        super().__init__()
        if not losses:
            raise InputError("needs at least one loss")
        self.model = model
        self.terms = dict(losses)
        # Losses that are modules are registered, so that their parameters and buffers move and are saved.
        self.losses = nn.ModuleDict({name: loss for name, loss in losses.items() if isinstance(loss, nn.Module)})

        self._terms_with_tensors: list[str] = []
        self._counts_of_sums: dict[str, Count] = {}
        self._ignore_indices: dict[str, int] = {}
        """The `ignore_index` of each term that takes class numbers."""
        for name, loss in losses.items():
            if isinstance(loss, partial) and toolkit.tensors(loss.keywords):
                self._terms_with_tensors.append(name)
            if _loss_setting(loss, "reduction", "mean") == "sum":
                self._counts_of_sums[name] = None
            if _takes_class_numbers(loss):
                self._ignore_indices[name] = _loss_setting(loss, "ignore_index", _TORCH_IGNORE_INDEX)

    def pair(self, batch: Any) -> tuple[Any, Any]:
        """The batch's inputs and targets.

        Args:
            batch: Two fields, or named fields of which one has a usual name for a target, such as `label`.
        """
        if type(batch) is tuple and len(batch) == 2:
            return batch
        fields = toolkit.branches(batch) or {}
        inputs = fields.pop(toolkit.input_key(fields)) if fields else None
        target_key = next(iter(fields)) if len(fields) == 1 else toolkit.target_key(fields)
        if target_key is None:
            raise InputError("this task takes samples of (input, target); a `pick` transform can choose those two")
        return inputs, fields[target_key]

    def loss(self, batch: Any, ctx: Context) -> dict[str, Tensor]:
        """Each term of the loss, by name.

        Args:
            batch: A micro-batch of inputs and targets.
            ctx: The stage's context.
        """
        inputs, targets = self.pair(batch)
        return self.compare(self.predict(inputs), targets)

    def predict(self, batch: Any) -> Any:
        """The model's outputs.

        Args:
            batch: The inputs alone, without targets.
        """
        return self.model(batch)

    def compare(self, outputs: Any, targets: Any) -> dict[str, Tensor]:
        """Each loss applied to the outputs and the targets, by name.

        Args:
            outputs: What `predict` returned.
            targets: The targets, as `pair` gives them.
        """
        if outputs is None:
            raise InputError("the model returned None")
        self._move_bound_tensors(targets)
        terms = {}
        for name, loss in self.terms.items():
            if name in self._ignore_indices:
                terms[name] = loss(*_as_rows_if_deterministic(outputs, targets))
            else:
                terms[name] = loss(outputs, targets)
        return terms

    def count(self, batch: Any) -> dict[str, Count]:
        """What each term is a mean over, or None for a sum. A term that is left out is a mean over the samples.

        Args:
            batch: A micro-batch of inputs and targets.
        """
        targets = self.pair(batch)[1]
        self._move_bound_tensors(targets)
        counts: dict[str, Count] = {}
        if isinstance(targets, Tensor) and not targets.is_floating_point():
            for name, ignore_index in self._ignore_indices.items():
                class_weights = _loss_setting(self.terms[name], "weight", None)
                if class_weights is not None:
                    counts[name] = class_weights[targets[targets != ignore_index]].sum()
                elif targets.is_cpu:
                    counts[name] = int(np.count_nonzero(targets.numpy() != ignore_index))
                elif targets.ndim > 1 or ignore_index != _TORCH_IGNORE_INDEX:
                    # Counting on a GPU makes every step wait for it, so plain labels there count as one each.
                    counts[name] = (targets != ignore_index).count_nonzero()
        return counts | self._counts_of_sums

    def evaluate(self, batch: Any, ctx: Context) -> Scored:
        """The outputs and the targets for the metrics, with the losses of the same forward pass.

        Args:
            batch: A batch of inputs and targets.
            ctx: The stage's context.
        """
        inputs, targets = self.pair(batch)
        outputs = self.predict(inputs)
        return Scored((outputs, targets), self.compare(outputs, targets))

    def _move_bound_tensors(self, targets: Any) -> None:
        """Class weights that are bound to a loss function are not buffers, so moving the task leaves them behind."""
        for name in self._terms_with_tensors:
            loss = self.terms[name]
            assert isinstance(loss, partial)
            device = toolkit.tensors(targets)[0].device
            self.terms[name] = partial(loss, **toolkit.to_device(loss.keywords, device))


class Classification(Supervised):
    """`supervised`, with cross-entropy and `accuracy` as defaults. Its inputs may be images, clips or any other.

    Args:
        model: A network that gives a score for each class.
        losses: Loss modules or functions by name. By default, cross-entropy is the only one, as `ce`.

    Example:
        task:
          type: classification
          losses:
            ce: {type: cross_entropy, label_smoothing: 0.1}
    """

    predictor = "classes"

    def __init__(self, model: nn.Module, losses: dict[str, Loss] | None = None) -> None:
        if losses is None:
            losses = {"ce": nn.CrossEntropyLoss()}
        super().__init__(model, losses)

    def default_metrics(self) -> dict[str, Any]:
        first_loss = next(iter(self.terms.values()))
        ignore_index = _loss_setting(first_loss, "ignore_index", _TORCH_IGNORE_INDEX)
        return {"accuracy": Accuracy(ignore_index=ignore_index)}

    def default_visualizers(self) -> dict[str, Any]:
        return {"predictions": labels}


def _as_rows_if_deterministic(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """torch has no deterministic GPU kernel for a loss over pixels, so there each pixel becomes a row."""
    if torch.are_deterministic_algorithms_enabled() and not scores.is_cpu:
        is_per_pixel = targets.ndim > 1 and scores.ndim == targets.ndim + 1
        if is_per_pixel:
            return scores.movedim(1, -1).flatten(0, -2), targets.flatten()
    return scores, targets


def _takes_class_numbers(loss: Loss) -> bool:
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        return True
    function = getattr(loss, "func", loss)
    return function in (functional.cross_entropy, functional.nll_loss)


def _loss_setting(loss: Loss, name: str, default: object) -> Any:
    """An attribute of a loss module, or an argument that is bound to a loss function."""
    if isinstance(loss, nn.Module):
        return getattr(loss, name, default)
    bound_arguments = getattr(loss, "keywords", {})
    return bound_arguments.get(name, default)
