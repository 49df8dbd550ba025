"""Incremental classifier and representation learning (Rebuffi et al., 2017)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from segue.engine.context import Context
from segue.engine.evaluation import evaluating
from segue.errors import InputError
from segue.lifelong.base import TaskData
from segue.lifelong.methods.importance import grown
from segue.lifelong.methods.replay import Replay, labels_in


def herd(features: Tensor, count: int) -> list[int]:
    """One by one, the row that brings the mean of those chosen closest to the mean of all."""
    features = functional.normalize(features.float())
    lacking, chosen = torch.zeros_like(features[0]), list[int]()
    for _ in range(min(count, len(features))):
        lacking += features.mean(0)
        distances = (features - lacking).square().sum(1)
        distances[chosen] = torch.inf
        chosen.append(int(distances.argmin()))
        lacking -= features[chosen[-1]]
    return chosen


class _Losses(nn.Module):
    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.task = task

    def forward(self, batch: Any, ctx: Context) -> Any:
        return ctx.task.loss(batch, ctx)


class ICaRL(Replay):
    """Replays herded exemplars, and distils the earlier classes' scores from the model as the last task left it.

    The task's last linear layer is taken as its classifier.
    """

    def __init__(
        self, memory: PositiveInt = 500, distillation: NonNegativeFloat = 1.0, temperature: PositiveFloat = 2.0
    ) -> None:
        super().__init__(memory)
        self.distillation, self.temperature = distillation, temperature

    def prepare(self, task: nn.Module) -> None:
        super().prepare(task)
        layers = [each for each in task.modules() if isinstance(each, nn.Linear) and each.weight.requires_grad]
        if not layers:
            raise InputError("icarl needs a classifier: a linear layer that trains")
        self._hook = layers[-1].register_forward_hook(self._keep)

    def _keep(self, layer: nn.Module, inputs: tuple[Tensor], scores: Tensor) -> None:
        self._features, self._scores = inputs[0], scores

    def loss(self, batch: Any, ctx: Context) -> dict[str, Tensor]:
        if "teacher" not in self.state:
            return {}
        own, known = self._scores[:, self.state["classes"]] / self.temperature, self.state["classes"]
        with torch.no_grad(), evaluating(ctx.task), ctx.meter.muted(True):
            teacher = {f"task.{key}": tensor for key, tensor in self.state["teacher"].items()}
            torch.func.functional_call(_Losses(ctx.task), teacher, (batch, ctx))
        wanted = (self._scores[:, known] / self.temperature).log_softmax(1)
        divergence = functional.kl_div(own.log_softmax(1), wanted, reduction="batchmean", log_target=True)
        return {"distillation": self.distillation * self.temperature**2 * divergence}

    @torch.no_grad()
    def choose(self, ctx: Context, data: TaskData) -> Iterator[np.ndarray]:
        found = []
        for batch in data.batches():
            ctx.task.loss(data.for_model(batch), ctx)
            found.append((self._features.cpu(), labels_in(batch).cpu()))
        features, labels = map(torch.cat, zip(*found, strict=True))
        classes = labels.unique().tolist()
        most = self.memory // (len(self.state.get("sizes", ())) + len(classes)) + 1
        for label in classes:
            rows = (labels == label).nonzero()[:, 0]
            yield rows[herd(features[rows], most)].numpy()
        self.state = self.state | {"classes": sorted({*self.state.get("classes", ()), *classes})}

    def remember(self, ctx: Context, data: TaskData) -> None:
        super().remember(ctx, data)
        moving = [(key, each) for key, each in ctx.task.named_parameters() if each.requires_grad]
        self.state["teacher"] = {key: each.detach().clone() for key, each in (*moving, *ctx.task.named_buffers())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        own = dict(self.task.named_parameters()) | dict(self.task.named_buffers())
        if "teacher" in state:
            self.state["teacher"] = {k: grown(old, own[k].detach()) for k, old in state["teacher"].items() if k in own}

    def close(self) -> None:
        self._hook.remove()
