"""Memory aware synapses (Aljundi et al., 2018)."""

from typing import Any

import torch
from torch import Tensor

from segue._utils import trees
from segue.data.fields import input_of
from segue.engine.context import Context
from segue.lifelong.methods.ewc import EWC
from segue.lifelong.methods.importance import mean_gradients


class MAS(EWC):
    """As `ewc`, with the mean absolute gradient of the squared norm of the task's prediction as the importance.

    Args:
        strength: The weight of the penalty.
        samples: How many of a task's samples the importance is estimated from.

    Example:
        lifelong: {type: mas, strength: 0.1}
    """

    term = "mas"

    def importance(self, ctx: Context, samples: list[Any]) -> dict[str, Tensor]:
        def squared_norm(sample: Any) -> Any:
            return sum(output.square().sum() for output in trees.tensors(ctx.task.predict(input_of(sample))))

        return mean_gradients(ctx.task, samples, squared_norm, torch.abs)
