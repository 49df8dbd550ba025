"""Drawing predictions beside the truth."""

from typing import Any

from PIL import Image
from pydantic import PositiveInt

from segue import Context, toolkit
from segue.parts.model_calls import split_output

_MOST_COLUMNS = 8


def labels(batch: Any, outputs: Any, ctx: Context, count: PositiveInt = 16) -> Image.Image | None:
    """Images, or the middle frames of clips, each with its predicted class and, where that is wrong, the true one.

    Nothing is drawn unless the batch holds pictures, and the outputs are class scores and class numbers.

    Args:
        batch: An evaluation's first batch. Segue passes it.
        outputs: The task's scores and targets for that batch. Segue passes them.
        ctx: The context, for its class names. Segue passes it.
        count: At most this many images are drawn.

    Example:
        data:
          val:
            visualizers:
              predictions: {type: labels, count: 32}
    """
    images = toolkit.batch_to_images(batch, count)
    scores = split_output(outputs[0]).scores
    targets = outputs[1]
    if not images or scores.ndim != 2 or scores.shape[1] < 2 or targets.ndim != 1:
        return None
    class_names = dict(enumerate(ctx.classes or ()))
    pairs = zip(scores.argmax(1).tolist(), targets.tolist(), strict=True)
    captions = [_caption(predicted, target, class_names) for predicted, target in pairs]
    columns = min(len(images), _MOST_COLUMNS)
    return toolkit.grid(images, columns, captions[:count])


def _caption(predicted: int, target: int, class_names: dict[int, str]) -> tuple[str, str]:
    """The text under an image, and its colour."""
    predicted_name = class_names.get(predicted, predicted)
    if predicted == target:
        return f"{predicted_name}", "darkgreen"
    target_name = class_names.get(target, target)
    return f"{predicted_name}\ntrue: {target_name}", "firebrick"
