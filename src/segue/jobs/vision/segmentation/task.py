"""The task of giving each pixel a class."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any

from pydantic import PositiveInt
from torch import Tensor, nn

from segue import Accuracy, Component, InputError, Supervised
from segue.jobs.vision.models.composed import resized
from segue.jobs.vision.segmentation.iou import MeanIoU
from segue.jobs.vision.segmentation.visualizer import masks

Loss = Annotated[Callable[[Any, Any], Tensor], Component("loss")]

_TORCH_IGNORE_INDEX = -100
"""What torch's losses leave out by default, and what `random_crop` pads masks with."""
_DEFAULT_IGNORE_INDEX = 255


class Segmentation(Supervised):
    """On (image, mask) samples, with cross-entropy, `miou` and pixel `accuracy`.

    Args:
        model: A network that gives class scores for each pixel. They are resized to the image.
        losses: Loss modules or functions by name. By default, cross-entropy is the only one, as `ce`.
        ignore_index: Pixels of this value count in no loss and no metric. By default it is that of the losses if they
            state one, and otherwise 255.
        num_classes: Masks are checked against it. Segue infers it from the data.

    Example:
        task:
          type: segmentation
          model: {_delete_: true, type: composed, backbone: convnet, decoder: unet, head: segmentation}
        data:
          train: {dataset: shapes}
          val: {dataset: shapes}
    """

    predictor = "masks"

    def __init__(
        self,
        model: nn.Module,
        losses: dict[str, Loss] | None = None,
        ignore_index: int | None = None,
        num_classes: PositiveInt | None = None,
    ) -> None:
        if losses is None:
            losses = {"ce": nn.CrossEntropyLoss()}
        ignore_index = _common_ignore_index(ignore_index, losses.values())
        losses = {name: _with_ignore_index(loss, ignore_index) for name, loss in losses.items()}
        super().__init__(model, losses)
        self.ignore_index = ignore_index
        self.num_classes = num_classes

    def pair(self, batch: Any) -> tuple[Tensor, Tensor]:
        images, targets = super().pair(batch)
        has_channel_axis = targets.ndim == images.ndim
        if has_channel_axis:
            targets = targets.squeeze(1)
        targets = targets.long()
        targets = targets.masked_fill(targets == _TORCH_IGNORE_INDEX, self.ignore_index)
        if self.num_classes:
            # Checked on a GPU too: `count` waits for it anyway, and the loss would fail with a bare device-side assert.
            counted = targets != self.ignore_index
            if ((targets >= self.num_classes) & counted).any():
                raise InputError(
                    f"a mask has the value {int(targets[counted].max())}, and there are "
                    f"{self.num_classes} classes. Its pixels must be class numbers or task.ignore_index"
                )
        return images, targets

    def predict(self, batch: Any) -> Tensor:
        outputs = self.model(batch)
        # torchvision's segmentation models return a mapping.
        scores = outputs if isinstance(outputs, Tensor) else outputs["out"]
        return resized(scores, batch)

    def default_metrics(self) -> dict[str, Any]:
        return {"miou": MeanIoU(self.ignore_index), "accuracy": Accuracy(ignore_index=self.ignore_index)}

    def default_visualizers(self) -> dict[str, Any]:
        return {"masks": masks}


def _common_ignore_index(task_index: int | None, losses: Iterable[Loss]) -> int:
    """The one `ignore_index` that the task or any loss states. On a loss, torch's default counts as stating none."""
    stated: set[Any] = {task_index}
    for loss in losses:
        # A loss function has its settings as bound arguments, and a loss module as attributes.
        settings = getattr(loss, "keywords", vars(loss))
        stated.add(settings.get("ignore_index"))
    stated -= {None, _TORCH_IGNORE_INDEX}
    if len(stated) > 1:
        raise InputError("the task and its losses differ in `ignore_index`; set it on the task alone")
    if stated:
        return stated.pop()
    return _DEFAULT_IGNORE_INDEX if task_index is None else task_index


def _with_ignore_index(loss: Loss, ignore_index: int) -> Loss:
    """The loss with this `ignore_index`, if it has such a setting. A loss module is changed in place."""
    if hasattr(loss, "ignore_index"):
        loss.ignore_index = ignore_index
    elif isinstance(loss, partial) and "ignore_index" in inspect.signature(loss).parameters:
        return partial(loss, ignore_index=ignore_index)
    return loss
