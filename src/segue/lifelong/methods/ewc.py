"""Elastic weight consolidation (Kirkpatrick et al., 2017)."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from segue.engine.context import Context
from segue.lifelong.base import LifelongMethod, TaskData
from segue.lifelong.methods.importance import fisher, grown_to, trained_parameters, weighted_distance
from segue.protocols import State


class EWC(LifelongMethod):
    """Adds `strength` x the sum over earlier tasks of F (w - w*)^2, with F from `samples` of each task's data.

    Args:
        strength: The weight of the penalty.
        samples: How many of a task's samples the Fisher information F is estimated from.

    Example:
        lifelong: {type: ewc, strength: 100}
    """

    term = "ewc"

    def __init__(self, strength: NonNegativeFloat = 1.0, samples: PositiveInt = 128) -> None:
        super().__init__()
        self.strength = strength
        self.samples = samples

    def importance(self, ctx: Context, samples: list[Any]) -> dict[str, Tensor]:
        return fisher(ctx, samples)

    def loss(self, batch: Any, ctx: Context) -> dict[str, Tensor]:
        importance = self.state.get("importance", {})
        if importance.keys().isdisjoint(trained_parameters(ctx.task)):
            return {}
        return {self.term: self.strength * weighted_distance(ctx.task, importance, self.state["anchor"])}

    def remember(self, ctx: Context, data: TaskData) -> None:
        # A sum of parabolas is one parabola around their weighted mean, so the state does not grow with the tasks.
        importance = dict(self.state.get("importance", {}))
        anchor = dict(self.state.get("anchor", {}))
        for key, added in self.importance(ctx, data.some(self.samples)).items():
            weights = ctx.task.get_parameter(key).detach()
            importance[key] = importance.get(key, 0) + added
            share_of_this_task = (added / importance[key]).nan_to_num(1)
            anchor[key] = anchor.get(key, weights).lerp(weights, share_of_this_task)
        self.state = {"importance": importance, "anchor": anchor}

    def load_state_dict(self, state: State) -> None:
        parameters = dict(self.task.named_parameters())
        self.state = {part: grown_to(parameters, state.get(part, {})) for part in ("importance", "anchor")}
