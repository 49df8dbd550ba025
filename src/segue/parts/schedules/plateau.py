"""A schedule that follows a metric."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from segue._utils.durations import Progress
from segue.engine.best import BestScore
from segue.engine.context import Context
from segue.optim.schedule import Schedule


@dataclass(kw_only=True)
class Plateau(Schedule):
    """Multiplied by `gamma`, down to `floor`, after more than `patience` evaluations without an improvement."""

    metric: str
    patience: NonNegativeInt = 10
    gamma: Annotated[float, Field(gt=0, lt=1)] = 0.1
    floor: NonNegativeFloat = 0.0
    min_delta: NonNegativeFloat = 0.0
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        self.best, self.drops = BestScore(self.metric, self.mode, self.min_delta), 0

    def value(self, at: Progress) -> float:
        return max(self.gamma**self.drops, self.floor)

    def check(self, ctx: Context) -> None:
        self.best.check(ctx)

    def on_evaluation(self, ctx: Context, metrics: dict[str, Any]) -> None:
        self.best.update(ctx.step, metrics)
        if self.best.since > self.patience:
            self.drops, self.best.since = self.drops + 1, 0

    def state_dict(self) -> dict[str, Any]:
        return {"drops": self.drops, "best": self.best.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.drops = state["drops"]
        self.best.load_state_dict(state["best"])
