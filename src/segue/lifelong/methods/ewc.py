"""Elastic weight consolidation (Kirkpatrick et al., 2017)."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from segue.engine.context import Context
from segue.lifelong.base import LifelongMethod, TaskData
from segue.lifelong.methods.importance import fisher, grown, trained, weighted_distance


class EWC(LifelongMethod):
    """Adds `strength` x the sum over earlier tasks of F (w - w*)^2, with F from `samples` of each task's data."""

    term = "ewc"

    def __init__(self, strength: NonNegativeFloat = 1.0, samples: PositiveInt = 128) -> None:
        super().__init__()
        self.strength, self.samples = strength, samples

    def importance(self, ctx: Context, samples: list[Any]) -> dict[str, Tensor]:
        return fisher(ctx, samples)

    def loss(self, batch: Any, ctx: Context) -> dict[str, Tensor]:
        if not self.state.get("importance", {}).keys() & trained(ctx.task).keys():
            return {}
        return {self.term: self.strength * weighted_distance(ctx.task, self.state["importance"], self.state["anchor"])}

    def remember(self, ctx: Context, data: TaskData) -> None:
        # A sum of parabolas is one parabola around their weighted mean, so the state does not grow with the tasks.
        importance, anchor = dict(self.state.get("importance", {})), dict(self.state.get("anchor", {}))
        for key, new in self.importance(ctx, data.some(self.samples)).items():
            weights = ctx.task.get_parameter(key).detach()
            importance[key] = importance.get(key, 0) + new
            anchor[key] = anchor.get(key, weights).lerp(weights, (new / importance[key]).nan_to_num(1))
        self.state = {"importance": importance, "anchor": anchor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = dict(self.task.named_parameters())
        self.state = {
            part: {key: grown(old, own[key].detach()) for key, old in state.get(part, {}).items() if key in own}
            for part in ("importance", "anchor")
        }
