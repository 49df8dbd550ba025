"""A class for each pixel."""

from typing import Any

from pydantic import PositiveInt
from torch import Tensor, nn

from segue.errors import InputError
from segue.metrics.accuracy import Accuracy
from segue.metrics.iou import MeanIoU
from segue.models.composed import resized
from segue.tasks.supervised import Loss, Supervised
from segue.visualizers.drawing import masks

_IGNORED = -100
"""What torch's losses leave out by default, and what `random_crop` pads masks with."""


class Segmentation(Supervised):
    """On (image, mask) samples, with cross-entropy, `miou` and pixel `accuracy`. `ignore_index` counts nowhere."""

    predictor = "masks"

    def __init__(
        self,
        model: nn.Module,
        losses: dict[str, Loss] | None = None,
        ignore_index: int = 255,
        num_classes: PositiveInt | None = None,
    ) -> None:
        super().__init__(model, losses or {"ce": nn.CrossEntropyLoss()})
        self.ignore_index, self.num_classes = ignore_index, num_classes
        stated = [getattr(loss, "ignore_index", _IGNORED) for loss in self.terms.values()]
        if len(set(stated)) > 1:
            raise InputError("the losses differ in `ignore_index`; set it on the task alone")
        self._marker = stated[0]

    def pair(self, batch: Any) -> tuple[Tensor, Tensor]:
        images, targets = super().pair(batch)
        targets = (targets.squeeze(1) if targets.ndim == images.ndim else targets).long()
        targets = targets.masked_fill((targets == self.ignore_index) | (targets == _IGNORED), self._marker)
        if self.num_classes and targets.is_cpu and ((targets >= self.num_classes) & (targets != self._marker)).any():
            raise InputError(
                f"a mask has the value {int(targets[targets != self._marker].max())}, and there are "
                f"{self.num_classes} classes. Its pixels must be class numbers or task.ignore_index"
            )
        return images, targets

    def predict(self, batch: Any) -> Tensor:
        outputs = self.model(batch)
        return resized(outputs if isinstance(outputs, Tensor) else outputs["out"], batch)  # torchvision's give a dict.

    def default_metrics(self) -> dict[str, Any]:
        return {"miou": MeanIoU(self._marker), "accuracy": Accuracy(ignore_index=self._marker)}

    def default_visualizers(self) -> dict[str, Any]:
        return {"masks": masks}
