"""Intersection over union."""

from torch import Tensor

from segue.parts.accuracy import Confusion


class MeanIoU:
    """The mean intersection over union of the classes that occur or are predicted, over the whole split."""

    higher_is_better = True

    def __init__(self, ignore_index: int = -100) -> None:
        self.ignore_index, self.confusion = ignore_index, Confusion()

    def reset(self) -> None:
        self.confusion = Confusion()

    def update(self, preds: Tensor, target: Tensor) -> None:
        self.confusion.add(preds.argmax(1), target.where(target != self.ignore_index, -1), preds.shape[1])

    def compute(self) -> float:
        counts = self.confusion.counts.cpu().double()  # MPS has no doubles.
        union = counts.sum(0) + counts.sum(1) - counts.diag()
        return float((counts.diag() / union).nanmean())
