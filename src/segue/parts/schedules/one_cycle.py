"""The one-cycle policy, which can move the momentum against the rate."""

import math
from dataclasses import dataclass

from pydantic import NonNegativeFloat

from segue import InputError, Position, Progress, Schedule, toolkit


@dataclass(kw_only=True)
class OneCycle(Schedule):
    """Cosines from `start` up to 1 over the warm-up, then down to `end`, as in torch's OneCycleLR.

    Args:
        warmup: How long the rise takes.
        start: The value at the first step.
        end: The value at the last step.
        cycle_momentum: Whether the momentum, or Adam's first beta, falls while the rate rises and then rises again.
            That takes the place of the optimizer's own value. If this is unset, it stays still and Segue warns.
        base_momentum: The momentum at the rate's peak.
        max_momentum: The momentum at the first and the last step.
        warmup_from: Takes the place of `start`, if given.
        scale: Multiplies the whole schedule, but not the momentum.

    Example:
        schedule: {type: one_cycle, warmup: 25%, cycle_momentum: true}
    """

    warmup: Position | None = toolkit.duration("30%")
    start: NonNegativeFloat = 0.04
    end: NonNegativeFloat = 4e-6
    cycle_momentum: bool | None = None
    base_momentum: NonNegativeFloat = 0.85
    max_momentum: NonNegativeFloat = 0.95

    def __post_init__(self) -> None:
        bounds = (self.base_momentum, self.max_momentum)
        if self.cycle_momentum is None and bounds != (OneCycle.base_momentum, OneCycle.max_momentum):
            raise InputError("`base_momentum` and `max_momentum` need `cycle_momentum: true`")

    def __call__(self, at: Progress) -> float:
        start = self.start if self.warmup_from is None else self.warmup_from
        return self.scale * self._cycle(at, start, 1, self.end)

    def momentum_at(self, at: Progress) -> float:
        """The momentum itself, and not a factor for it.

        Args:
            at: How far the stage has got.
        """
        return self._cycle(at, self.max_momentum, self.base_momentum, self.max_momentum)

    def _cycle(self, at: Progress, first: float, middle: float, last: float) -> float:
        peak_step = self._peak_step(at)
        if at.step < peak_step:
            return _cosine(first, middle, at.step / peak_step)
        descent = at.clock.total - 1 - peak_step
        return _cosine(middle, last, (at.step - peak_step) / (descent if descent > 0 else 1))

    def _peak_step(self, at: Progress) -> float:
        if self.cycle_momentum and self.warmup and self.warmup.unit == "%":
            # torch lets the peak fall between two steps, where a duration would be rounded up.
            share = float(self.warmup.amount / 100)
            return share * at.clock.total + self.warmup.offset - 1
        return max(at.clock.steps(self.warmup or 0) - 1, 0)


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * ((1 + math.cos(math.pi * share)) / 2)
