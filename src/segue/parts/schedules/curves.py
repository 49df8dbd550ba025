"""Schedules are stateless functions of progress. Their value multiplies a rate, or is a loss's weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from segue._utils.durations import Clock, Interval, Position, Progress, parse
from segue.config.spec import Component
from segue.errors import InputError
from segue.optim.schedule import Schedule

AnySchedule = Annotated[Callable[[Progress], float], Component("schedule")]


@dataclass(kw_only=True)
class Constant(Schedule):
    """Stays at 1."""

    def value(self, at: Progress) -> float:
        return 1.0


@dataclass(kw_only=True)
class Linear(Schedule):
    """A straight line from `start` to `end`. `end_value` gives the end as a rate, the same for every group."""

    start: float = 1.0
    end: float = 0.0
    end_value: NonNegativeFloat | None = None

    def __post_init__(self) -> None:
        if self.end and self.end_value is not None:
            raise InputError("takes `end` or `end_value`, not both")

    def value(self, at: Progress) -> float:
        return _between(self.start, self._end(at), at)

    def _end(self, at: Progress) -> float:
        return (
            self.end_value / (at.base * self.scale) if self.end_value is not None and at.base * self.scale else self.end
        )


@dataclass(kw_only=True)
class Polynomial(Linear):
    """From `start` to `end` as (1 - progress) to the `power`."""

    power: PositiveFloat = 1.0

    def value(self, at: Progress) -> float:
        return _between(self._end(at), self.start, max(1 - at, 0) ** self.power)


@dataclass(kw_only=True)
class Cosine(Linear):
    """Half a cosine from `start` to `end`, which takes the whole stage unless it has a `period`."""

    period: Interval | None = None

    def value(self, at: Progress) -> float:
        share = min(at.step / max(at.clock.steps(self.period), 1), 1) if self.period else at
        return _eased(self.start, self._end(at), share)


@dataclass(kw_only=True)
class CosineRestarts(Linear):
    """Cosines of length `period`, each `period_scale` times as long as the one before."""

    period: Interval
    period_scale: Annotated[int, Field(ge=1)] = 1

    def value(self, at: Progress) -> float:
        step, period = at.step, max(at.clock.steps(self.period), 1)
        while self.period_scale > 1 and step >= period:
            step, period = step - period, period * self.period_scale
        return _eased(self.start, self._end(at), step % period / period)


@dataclass(kw_only=True)
class Step(Schedule):
    """Multiplied by `gamma` at regular intervals."""

    every: Interval
    gamma: NonNegativeFloat = 0.1
    starts_after_warmup = False

    def value(self, at: Progress) -> float:
        return self.gamma ** (at.step // max(at.clock.steps(self.every), 1))


@dataclass(kw_only=True)
class Exponential(Schedule):
    """Falls smoothly, by a factor of `gamma` in each `every`."""

    gamma: PositiveFloat
    every: Interval = parse(1)

    def value(self, at: Progress) -> float:
        return self.gamma ** (at.step / max(at.clock.steps(self.every), 1))


@dataclass(kw_only=True)
class MultiStep(Schedule):
    """Multiplied by `gamma` once each milestone's steps are complete."""

    milestones: list[Position]
    gamma: NonNegativeFloat = 0.1
    starts_after_warmup = False

    def value(self, at: Progress) -> float:
        return self.gamma ** sum(at.step >= at.clock.steps(milestone) for milestone in self.milestones)


@dataclass(kw_only=True)
class OneCycle(Schedule):
    """Cosines from `start` up to 1 over the warm-up, then down to `end`: the rate of torch's OneCycleLR."""

    warmup: Position | None = parse("30%")
    start: NonNegativeFloat = 0.04
    end: NonNegativeFloat = 4e-6

    def __call__(self, at: Progress) -> float:
        peak, last = at.clock.steps(self.warmup or 0) - 1, at.clock.total - 1
        if at.step < peak:
            start = self.start if self.warmup_from is None else self.warmup_from
            return self.scale * _eased(start, 1, at.step / peak)
        peak = max(peak, 0)
        return self.scale * _eased(1, self.end, (at.step - peak) / max(last - peak, 1))


@dataclass(kw_only=True)
class WarmupStableDecay(Schedule):
    """Flat after the warm-up, then a straight line to `end` over the last `decay`."""

    decay: Interval = parse("20%")
    end: NonNegativeFloat = 0.0
    starts_after_warmup = False

    def value(self, at: Progress) -> float:
        return _between(self.end, 1, min((at.clock.total - at.step) / max(at.clock.steps(self.decay), 1), 1))


@dataclass(kw_only=True)
class Window:
    """A schedule that runs its whole course between two positions. With `every`, it moves only that often."""

    schedule: AnySchedule
    start: Position | None = None
    end: Position | None = None
    every: Interval | None = None

    def bounds(self, at: Progress, default_start: int = 0) -> tuple[int, int]:
        start = default_start if self.start is None else at.clock.steps(self.start)
        return start, at.clock.total if self.end is None else at.clock.steps(self.end)

    def value(self, at: Progress, start: int, end: int) -> float:
        return self.schedule(at.within(start, end, max(at.clock.steps(self.every), 1) if self.every else 1))


@dataclass(kw_only=True)
class Chain(Schedule):
    """One window after another. Each starts where the one before ends, and the last value holds."""

    windows: list[Window]
    starts_after_warmup = False

    def value(self, at: Progress) -> float:
        value, end = 1.0, 0
        for window in self.windows:
            start, end = window.bounds(at, end)
            if at.step >= start:
                value = window.value(at, start, end)
        return value


@dataclass(kw_only=True)
class Product(Chain):
    """The product of windows. Each is 1 before its start, and holds its last value after its end.

    With `substeps`, the windows count that many for each step, and a step takes the value at the last of them.
    """

    substeps: PositiveInt = 1

    def value(self, at: Progress) -> float:
        per_epoch, parts = at.clock.steps_per_epoch, self.substeps
        step, clock = (at.step + 1) * parts - 1, Clock(at.clock.total * parts, per_epoch and per_epoch * parts)
        value = 1.0
        for window in self.windows:
            now = Progress(step, clock, at.base * self.scale * value)
            start, end = window.bounds(now)
            value *= window.value(now, start, end) if step >= start else 1
        return value


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


def _eased(start: float, end: float, share: float) -> float:
    return _between(end, start, (1 + math.cos(math.pi * share)) / 2)
