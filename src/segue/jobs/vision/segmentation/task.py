"""A class for each pixel."""

import inspect
from functools import partial
from typing import Any

from pydantic import PositiveInt
from torch import Tensor, nn

from segue.errors import InputError
from segue.jobs.vision.models.composed import resized
from segue.jobs.vision.segmentation.iou import MeanIoU
from segue.jobs.vision.segmentation.visualizer import masks
from segue.parts.accuracy import Accuracy
from segue.parts.supervised import Loss, Supervised

_IGNORED = -100
"""What torch's losses leave out by default, and what `random_crop` pads masks with."""


class Segmentation(Supervised):
    """On (image, mask) samples, with cross-entropy, `miou` and pixel `accuracy`.

    `ignore_index` counts nowhere. It is that of the losses if they state one, and otherwise 255.
    """

    predictor = "masks"

    def __init__(
        self,
        model: nn.Module,
        losses: dict[str, Loss] | None = None,
        ignore_index: int | None = None,
        num_classes: PositiveInt | None = None,
    ) -> None:
        losses = {"ce": nn.CrossEntropyLoss()} if losses is None else dict(losses)
        own = {
            name: getattr(loss, "keywords", vars(loss)).get("ignore_index", _IGNORED) for name, loss in losses.items()
        }
        stated = {ignore_index, *own.values()} - {None, _IGNORED}
        if len(stated) > 1:
            raise InputError("the task and its losses differ in `ignore_index`; set it on the task alone")
        self.ignore_index: int = next((each for each in stated if each is not None), ignore_index or 255)
        self.num_classes = num_classes
        for name, loss in losses.items():
            if hasattr(loss, "ignore_index"):
                loss.ignore_index = self.ignore_index
            elif isinstance(loss, partial) and "ignore_index" in inspect.signature(loss).parameters:
                losses[name] = partial(loss, ignore_index=self.ignore_index)
        super().__init__(model, losses)

    def pair(self, batch: Any) -> tuple[Tensor, Tensor]:
        images, targets = super().pair(batch)
        targets = (targets.squeeze(1) if targets.ndim == images.ndim else targets).long()
        targets = targets.masked_fill(targets == _IGNORED, self.ignore_index)
        # On a GPU too: `count` waits for it anyway, and the loss would fail there with a bare device-side assert.
        if self.num_classes and ((targets >= self.num_classes) & (targets != self.ignore_index)).any():
            raise InputError(
                f"a mask has the value {int(targets[targets != self.ignore_index].max())}, and there are "
                f"{self.num_classes} classes. Its pixels must be class numbers or task.ignore_index"
            )
        return images, targets

    def predict(self, batch: Any) -> Tensor:
        outputs = self.model(batch)
        return resized(outputs if isinstance(outputs, Tensor) else outputs["out"], batch)  # torchvision's give a dict.

    def default_metrics(self) -> dict[str, Any]:
        return {"miou": MeanIoU(self.ignore_index), "accuracy": Accuracy(ignore_index=self.ignore_index)}

    def default_visualizers(self) -> dict[str, Any]:
        return {"masks": masks}
