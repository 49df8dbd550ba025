"""Ending a stage when a metric has stopped improving."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt

from segue import BestScore, Context, toolkit


class EarlyStopping:
    """Ends the stage after `patience` evaluations in a row without an improvement of more than `min_delta`.

    Args:
        metric: The metric to follow, such as `val/loss`.
        patience: How many evaluations without an improvement end the stage.
        min_delta: An improvement counts only if it is larger than this.
        mode: Whether the metric is best at its `min` or its `max`. Needed if it has no direction of its own.

    Example:
        hooks:
          stop: {type: early_stopping, metric: val/accuracy, patience: 2}
    """

    def __init__(
        self,
        metric: str,
        patience: PositiveInt = 3,
        min_delta: NonNegativeFloat = 0.0,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        self.metric = metric
        self.patience = patience
        self.best = BestScore(metric, mode, min_delta)

    def check(self, ctx: Context) -> None:
        self.best.check(ctx)

    def on_evaluation(self, ctx: Context, metrics: dict[str, Any]) -> None:
        self.best.update(ctx.step, metrics)
        if self.best.since >= self.patience and not ctx.finished:
            toolkit.say(f"Stopping early: {self.metric} has not improved since step {self.best.step}.")
            ctx.stop()

    def state_dict(self) -> dict[str, Any]:
        return self.best.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best.load_state_dict(state)
