"""A schedule that follows a metric."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from segue import BestScore, Context, Progress, Schedule


@dataclass(kw_only=True)
class Plateau(Schedule):
    """Multiplied by `gamma`, down to `floor`, after more than `patience` evaluations without an improvement.

    Args:
        metric: The metric to follow, such as `val/loss`.
        patience: How many evaluations in a row may bring no improvement without causing a drop.
        gamma: The factor of each drop.
        floor: The lowest value, as a share of the rate.
        min_delta: An improvement counts only if it is larger than this.
        mode: Whether the metric is best at its `min` or its `max`. Needed if it has no direction of its own.
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule: {_delete_: true, type: plateau, metric: val/accuracy, patience: 1, gamma: 0.5}
    """

    metric: str
    patience: NonNegativeInt = 10
    gamma: Annotated[float, Field(gt=0, lt=1)] = 0.1
    floor: NonNegativeFloat = 0.0
    min_delta: NonNegativeFloat = 0.0
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        self.best = BestScore(self.metric, self.mode, self.min_delta)
        self.drops = 0

    def value(self, at: Progress) -> float:
        return max(self.gamma**self.drops, self.floor)

    def check(self, ctx: Context) -> None:
        self.best.check(ctx)

    def on_evaluation(self, ctx: Context, metrics: dict[str, Any]) -> None:
        self.best.update(ctx.step, metrics)
        if self.best.since > self.patience:
            self.drops += 1
            self.best.since = 0

    def state_dict(self) -> dict[str, Any]:
        return {"drops": self.drops, "best": self.best.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.drops = state["drops"]
        self.best.load_state_dict(state["best"])
