"""Drawing predicted masks beside the true ones."""

from typing import Any

from PIL import Image
from pydantic import PositiveInt

from segue import Context, toolkit


def masks(batch: Any, outputs: Any, ctx: Context, count: PositiveInt = 8) -> Image.Image | None:
    """Rows of images, true masks and predicted masks.

    Nothing is drawn unless the batch holds pictures, and the targets are masks.

    Args:
        batch: An evaluation's first batch. Segue passes it.
        outputs: The task's scores and targets for that batch. Segue passes them.
        ctx: The context. Segue passes it.
        count: At most this many images are drawn.

    Example:
        data:
          val:
            visualizers:
              masks: {type: masks, count: 4}
    """
    images = toolkit.batch_to_images(batch, count)
    scores, targets = outputs
    targets = targets.squeeze(1) if targets.ndim == 4 else targets
    if not images or targets.ndim != 3:
        return None
    threshold = 0.5 if getattr(ctx.task, "findings", {}).get("outputs") == "probabilities" else 0
    predicted = (scores[:count, 0] > threshold).long() if scores.shape[1] == 1 else scores[:count].argmax(1)
    true_masks = [toolkit.mask_to_image(mask) for mask in targets[:count]]
    predicted_masks = [toolkit.mask_to_image(mask) for mask in predicted]
    return toolkit.grid([*images, *true_masks, *predicted_masks], len(images))
