"""Keeping track of a metric's best value."""

import math
from typing import Any

from segue.engine.context import Context
from segue.errors import InputError


class BestScore:
    """Call `check` once before the first `update`."""

    def __init__(self, metric: str, mode: str | None = None, min_delta: float = 0.0) -> None:
        self.metric, self.mode, self.min_delta = metric, mode, min_delta
        self.value: float | None = None
        self.step: int | None = None
        self.since = 0
        """Evaluations since the best one."""

    def check(self, ctx: Context) -> None:
        self.sign = 1 if ctx.higher_is_better(self.metric, self.mode) else -1

    def update(self, step: int, metrics: dict[str, Any]) -> bool:
        """Whether this evaluation is the best so far. One that lacks the metric does not count."""
        if self.metric not in metrics:
            return False
        value = metrics[self.metric]
        if not isinstance(value, int | float):
            raise InputError(f"{self.metric} is not one number, so it has no best value")
        better = not math.isnan(value) and (self.value is None or self.sign * (value - self.value) > self.min_delta)
        self.since = 0 if better else self.since + 1
        if better:
            self.value, self.step = value, step
        return better

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "sign": self.sign, "value": self.value, "step": self.step, "since": self.since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["metric"], state["sign"]) == (self.metric, self.sign):
            self.value, self.step, self.since = state["value"], state["step"], state["since"]
