"""Memory aware synapses (Aljundi et al., 2018)."""

from typing import Any

import torch
from torch import Tensor

from segue.data.transforms import input_of
from segue.engine.context import Context
from segue.lifelong.ewc import EWC
from segue.lifelong.importance import mean_gradients


class MAS(EWC):
    """As `ewc`, with the mean absolute gradient of the squared norm of the task's prediction as the importance."""

    term = "mas"

    def importance(self, ctx: Context, samples: list[Any]) -> dict[str, Tensor]:
        return mean_gradients(
            ctx.task, samples, lambda each: ctx.task.predict(input_of(each)).square().sum(), torch.abs
        )
