"""Accuracy, without the seconds that importing torchmetrics takes."""

from typing import Any, Literal

from pydantic import PositiveInt
from torch import Tensor

_MOST_CLASSES = 200
"""Beyond this, nobody can read a confusion matrix."""


class Confusion:
    """Counts by true class (rows) and predicted class (columns). A target that is no class is left out."""

    def __init__(self) -> None:
        self.counts: Any = None

    def add(self, guesses: Tensor, target: Tensor, classes: int) -> None:
        cells = (target * classes + guesses).where((target >= 0) & (target < classes), classes**2).flatten().long()
        counts = cells.bincount(minlength=classes**2 + 1)[:-1].view(classes, classes)
        self.counts = counts if self.counts is None else self.counts + counts


class Accuracy:
    higher_is_better = True

    def __init__(self, top_k: int = 1, ignore_index: int | None = -100) -> None:
        self.top_k, self.ignore_index = top_k, ignore_index
        self.reset()

    def reset(self) -> None:
        self.right: Any = 0
        self.seen: Any = 0
        self.confusion = Confusion()

    def update(self, preds: Tensor, target: Tensor) -> None:
        """`preds` are scores with the classes second, one logit per sample, or class numbers."""
        if preds.is_floating_point() and preds.numel() == target.numel() == len(preds):
            preds, target = (preds.flatten() > 0).long(), target.flatten()
        elif target.is_floating_point() and target.shape == preds.shape:
            target = target.argmax(1)
        if preds.shape == target.shape:
            guesses = preds.unsqueeze(1)
        elif self.top_k == 1:
            guesses = preds.argmax(1, keepdim=True)
        else:
            guesses = preds.topk(min(self.top_k, preds.shape[1]), 1).indices
        target = target.reshape(guesses[:, 0].shape)
        counted = target != (-100 if self.ignore_index is None else self.ignore_index)
        self.right += ((guesses == target.unsqueeze(1)).any(1) & counted).sum()
        self.seen += counted.sum()
        if preds.ndim > target.ndim and 1 < preds.shape[1] <= _MOST_CLASSES and self.top_k == 1:
            self.confusion.add(guesses[:, 0], target.where(counted, -1), preds.shape[1])

    def tables(self) -> dict[str, Any]:
        return {} if self.confusion.counts is None else {"confusion": self.confusion.counts.tolist()}

    def compute(self) -> float:
        return int(self.right) / int(self.seen) if self.seen else float("nan")


def accuracy(
    top_k: PositiveInt = 1,
    ignore_index: int | None = None,
    task: Literal["binary", "multiclass", "multilabel"] | None = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Literal["micro", "macro", "weighted", "none"] = "micro",
) -> Any:
    """The fraction of right answers. With `task` or `average` it is torchmetrics' Accuracy."""
    if task is None and average == "micro":
        return Accuracy(top_k, ignore_index)
    import torchmetrics

    options = {"num_classes": num_classes, "num_labels": num_labels, "top_k": top_k, "ignore_index": ignore_index}
    return torchmetrics.Accuracy(task or "multiclass", average=average, **options)  # type: ignore[arg-type]
