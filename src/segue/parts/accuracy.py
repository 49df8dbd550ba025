"""Accuracy, without the seconds that importing torchmetrics takes."""

from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt
from torch import Tensor

if TYPE_CHECKING:
    from torchmetrics import Metric

_MOST_CLASSES = 200
"""Beyond this, nobody can read a confusion matrix."""


class Confusion:
    """Counts by true class (rows) and predicted class (columns). A target that is no class is left out."""

    def __init__(self) -> None:
        self.counts: Tensor | None = None

    def add(self, predicted: Tensor, target: Tensor, num_classes: int) -> None:
        is_class = (target >= 0) & (target < num_classes)
        # What is left out goes to one cell beyond the matrix, which is cheaper than indexing with the mask.
        spare_cell = num_classes**2
        cells = (target * num_classes + predicted).where(is_class, spare_cell)
        cell_counts = cells.flatten().long().bincount(minlength=spare_cell + 1)
        counts = cell_counts[:-1].view(num_classes, num_classes)
        self.counts = counts if self.counts is None else self.counts + counts


class Accuracy:
    """The fraction of targets that are among the `top_k` predicted classes, as a metric for a task's defaults.

    Args:
        top_k: A prediction is right if the target is among this many of the highest scores.
        ignore_index: Targets of this value are not counted. None stands for -100, as in torch's losses.

    Example:
        >>> import torch
        >>> metric = Accuracy()
        >>> metric.update(torch.tensor([[2.0, 1.0], [3.0, 0.0]]), torch.tensor([0, 1]))
        >>> metric.compute()
        0.5
    """

    higher_is_better = True

    def __init__(self, top_k: int = 1, ignore_index: int | None = -100) -> None:
        self.top_k = top_k
        self.ignore_index = ignore_index
        self.reset()

    def reset(self) -> None:
        """Forget all updates."""
        self.right: Tensor | int = 0
        self.seen: Tensor | int = 0
        self.confusion = Confusion()

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Count one batch.

        Args:
            preds: Scores with the classes in the second dimension, one logit per sample, or class numbers.
            target: Class numbers, or probabilities in the shape of the scores.
        """
        is_binary_logit = preds.is_floating_point() and preds.numel() == target.numel() == len(preds)
        if is_binary_logit:
            preds = (preds.flatten() > 0).long()
            target = target.flatten()
        elif target.is_floating_point() and target.shape == preds.shape:
            target = target.argmax(1)

        top_classes = self._top_classes(preds, target)
        likeliest = top_classes[:, 0]
        target = target.reshape(likeliest.shape)
        ignore_index = -100 if self.ignore_index is None else self.ignore_index
        counted = target != ignore_index
        is_right = (top_classes == target.unsqueeze(1)).any(1)
        self.right += (is_right & counted).sum()
        self.seen += counted.sum()

        has_class_scores = preds.ndim > target.ndim
        if has_class_scores and 1 < preds.shape[1] <= _MOST_CLASSES and self.top_k == 1:
            self.confusion.add(likeliest, target.where(counted, -1), preds.shape[1])

    def tables(self) -> dict[str, list[list[int]]]:
        """The confusion matrix as `confusion`. There is one for top-1 accuracy on scores of up to 200 classes."""
        if self.confusion.counts is None:
            return {}
        return {"confusion": self.confusion.counts.tolist()}

    def compute(self) -> float:
        """The accuracy over all updates since the last reset, or NaN if no target was counted."""
        if not self.seen:
            return float("nan")
        return int(self.right) / int(self.seen)

    def _top_classes(self, preds: Tensor, target: Tensor) -> Tensor:
        """The predicted class numbers along the second dimension, with the likeliest first."""
        if preds.shape == target.shape:
            return preds.unsqueeze(1)
        if self.top_k == 1:
            return preds.argmax(1, keepdim=True)
        return preds.topk(min(self.top_k, preds.shape[1]), 1).indices


def accuracy(
    top_k: PositiveInt = 1,
    ignore_index: int | None = None,
    task: Literal["binary", "multiclass", "multilabel"] | None = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Literal["micro", "macro", "weighted", "none"] = "micro",
) -> "Accuracy | Metric":
    """The fraction of right answers. With `task` or `average` it is torchmetrics' Accuracy.

    Args:
        top_k: A prediction is right if the target is among this many of the highest scores.
        ignore_index: Targets of this value are not counted.
        task: The kind of problem, for torchmetrics. With only an `average`, it is `multiclass`.
        num_classes: The number of classes, for torchmetrics. Segue infers it from the data.
        num_labels: The number of labels of a `multilabel` task.
        average: `micro` counts all samples alike. The others score each class, as torchmetrics does.

    Example:
        data:
          val:
            metrics:
              top3: {type: accuracy, top_k: 3}
    """
    if task is None and average == "micro":
        return Accuracy(top_k, ignore_index)
    import torchmetrics

    return torchmetrics.Accuracy(
        task or "multiclass",
        average=average,
        num_classes=num_classes,
        num_labels=num_labels,
        top_k=top_k,
        ignore_index=ignore_index,
    )
