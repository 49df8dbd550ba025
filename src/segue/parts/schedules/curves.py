"""Schedules that are stateless functions of progress. Their value multiplies a rate, or is a loss's weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from segue import Component, InputError, Interval, Position, Progress, Schedule, toolkit

AnySchedule = Annotated[Callable[[Progress], float], Component("schedule")]


@dataclass(kw_only=True)
class Constant(Schedule):
    """Stays at 1.

    Args:
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule: {type: constant, warmup: 100 steps}
    """

    def value(self, at: Progress) -> float:
        return 1.0


@dataclass(kw_only=True)
class Linear(Schedule):
    """A straight line from `start` to `end`.

    Args:
        start: The first value after the warm-up.
        end: The last value, as a share of each group's rate.
        end_value: The last value as a rate, the same for every group. It takes the place of `end`.
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule: {type: linear, end: 0.1, warmup: 5%}
    """

    start: float = 1.0
    end: float = 0.0
    end_value: NonNegativeFloat | None = None

    def __post_init__(self) -> None:
        if self.end and self.end_value is not None:
            raise InputError("takes `end` or `end_value`, not both")

    def value(self, at: Progress) -> float:
        return _interpolate(self.start, self._end_factor(at), at)

    def _end_factor(self, at: Progress) -> float:
        """`end`, or the factor that turns this group's rate into `end_value`."""
        if self.end_value is None:
            return self.end
        full_rate = at.base * self.scale
        return self.end_value / full_rate if full_rate else self.end


@dataclass(kw_only=True)
class Polynomial(Linear):
    """From `start` to `end` as (1 - progress) to the `power`.

    Args:
        power: The exponent. 1 gives a straight line.
        start: The first value after the warm-up.
        end: The last value, as a share of each group's rate.
        end_value: The last value as a rate, the same for every group. It takes the place of `end`.
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule: {type: polynomial, power: 0.9, warmup: 5%}
    """

    power: PositiveFloat = 1.0

    def value(self, at: Progress) -> float:
        remaining = max(1 - at, 0)
        return _interpolate(self._end_factor(at), self.start, remaining**self.power)


@dataclass(kw_only=True)
class Cosine(Linear):
    """Half a cosine from `start` to `end`.

    Args:
        period: How long the descent takes, after which the value holds. By default it lasts to the end of the stage.
        start: The first value after the warm-up.
        end: The last value, as a share of each group's rate.
        end_value: The last value as a rate, the same for every group. It takes the place of `end`.
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule: {type: cosine, warmup: 10%}
    """

    period: Interval | None = None

    def value(self, at: Progress) -> float:
        share: float = at
        if self.period:
            share = min(at.step / _steps_in(self.period, at), 1)
        return _interpolate_cosine(self.start, self._end_factor(at), share)


@dataclass(kw_only=True)
class CosineRestarts(Linear):
    """Half a cosine from `start` to `end`, again and again.

    Args:
        period: The length of the first cycle.
        period_scale: Each cycle is this many times as long as the one before.
        start: The first value after the warm-up.
        end: The last value, as a share of each group's rate.
        end_value: The last value as a rate, the same for every group. It takes the place of `end`.
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule: {_delete_: true, type: cosine_restarts, period: 1 epoch, period_scale: 2}
    """

    period: Interval
    period_scale: Annotated[int, Field(ge=1)] = 1

    def value(self, at: Progress) -> float:
        step = at.step
        period = _steps_in(self.period, at)
        while self.period_scale > 1 and step >= period:
            step -= period
            period *= self.period_scale
        share = (step % period) / period
        return _interpolate_cosine(self.start, self._end_factor(at), share)


@dataclass(kw_only=True)
class Step(Schedule):
    """Multiplied by `gamma` at regular intervals.

    Args:
        every: The interval between drops, counted from the start of the stage.
        gamma: The factor of each drop.
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule: {_delete_: true, type: step, every: 3 epochs, gamma: 0.5}
    """

    every: Interval
    gamma: NonNegativeFloat = 0.1
    starts_after_warmup = False

    def value(self, at: Progress) -> float:
        drops = at.step // _steps_in(self.every, at)
        return self.gamma**drops


@dataclass(kw_only=True)
class Exponential(Schedule):
    """Falls smoothly, by a factor of `gamma` in each `every`.

    Args:
        gamma: The factor by which the value changes in one interval.
        every: The length of that interval.
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule: {_delete_: true, type: exponential, gamma: 0.9, every: 1 epoch}
    """

    gamma: PositiveFloat
    every: Interval = toolkit.duration(1)

    def value(self, at: Progress) -> float:
        intervals = at.step / _steps_in(self.every, at)
        return self.gamma**intervals


@dataclass(kw_only=True)
class MultiStep(Schedule):
    """Multiplied by `gamma` once each milestone's steps are complete.

    Args:
        milestones: Where the drops are, counted from the start of the stage.
        gamma: The factor of each drop.
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule: {_delete_: true, type: multistep, milestones: [50%, 8 epochs]}
    """

    milestones: list[Position]
    gamma: NonNegativeFloat = 0.1
    starts_after_warmup = False

    def value(self, at: Progress) -> float:
        drops = sum(at.step >= at.clock.steps(milestone) for milestone in self.milestones)
        return self.gamma**drops


@dataclass(kw_only=True)
class WarmupStableDecay(Schedule):
    """Flat after the warm-up, then a straight line to `end` over the last `decay`.

    Args:
        decay: How long the final descent takes.
        end: The value at the end of the stage.
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule: {type: warmup_stable_decay, warmup: 5%, decay: 10%}
    """

    decay: Interval = toolkit.duration("20%")
    end: NonNegativeFloat = 0.0
    starts_after_warmup = False

    def value(self, at: Progress) -> float:
        steps_left = at.clock.total - at.step
        share_left = min(steps_left / _steps_in(self.decay, at), 1)
        return _interpolate(self.end, 1, share_left)


@dataclass(kw_only=True)
class Window:
    """A schedule that runs its whole course between two positions of the stage.

    Args:
        schedule: Any schedule.
        start: Where it begins. By default that is the end of the window before in a `chain`, and 0 in a `product`.
        end: Where it ends. By default that is the end of the stage.
        every: The value changes only this often.

    Example:
        schedule:
          _delete_: true
          type: chain
          windows: [{schedule: cosine, start: 20%, end: 80%, every: 1 epoch}]
    """

    schedule: AnySchedule
    start: Position | None = None
    end: Position | None = None
    every: Interval | None = None

    def bounds(self, at: Progress, default_start: int = 0) -> tuple[int, int]:
        """The window's first step, and the step after its last."""
        start = default_start if self.start is None else at.clock.steps(self.start)
        end = at.clock.total if self.end is None else at.clock.steps(self.end)
        return start, end

    def value(self, at: Progress, start: int, end: int) -> float:
        every = _steps_in(self.every, at) if self.every else 1
        return self.schedule(at.within(start, end, every))


@dataclass(kw_only=True)
class Chain(Schedule):
    """One window after another. Each starts where the one before ends, and the last value holds.

    Args:
        windows: Each has a `schedule`, and optionally a `start`, an `end`, and `every` to change only that often.
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule:
          _delete_: true
          type: chain
          windows:
            - {schedule: {type: constant, warmup: 20 steps}, end: 50%}
            - {schedule: {type: cosine, end: 0.1}}
    """

    windows: list[Window]
    starts_after_warmup = False

    def value(self, at: Progress) -> float:
        value = 1.0
        previous_end = 0
        for window in self.windows:
            start, end = window.bounds(at, default_start=previous_end)
            if at.step >= start:
                value = window.value(at, start, end)
            previous_end = end
        return value


@dataclass(kw_only=True)
class Product(Chain):
    """The product of windows. Each is 1 before its start, and holds its last value after its end.

    Args:
        windows: Each has a `schedule`, and optionally a `start`, an `end`, and `every` to change only that often.
        substeps: The windows count this many steps for each real one, which takes the value at the last of them.
        warmup: How long a linear warm-up at the start takes.
        warmup_from: The share of the value at which the warm-up starts. By default it is 1 / the warm-up's steps.
        scale: Multiplies the whole schedule.

    Example:
        schedule:
          _delete_: true
          type: product
          windows:
            - {schedule: {type: linear, start: 0.01, end: 1}, end: 50 steps}
            - {schedule: cosine, every: 1 epoch}
    """

    substeps: PositiveInt = 1

    def value(self, at: Progress) -> float:
        product = 1.0
        for window in self.windows:
            # A window's `end_value` is relative to the rate that the windows before it leave.
            substep = at.in_substeps(self.substeps, base=at.base * self.scale * product)
            start, end = window.bounds(substep)
            if substep.step >= start:
                product *= window.value(substep, start, end)
        return product


def _steps_in(interval: Interval, at: Progress) -> int:
    """At least one, so that it is safe to divide by."""
    return max(at.clock.steps(interval), 1)


def _interpolate(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


def _interpolate_cosine(start: float, end: float, share: float) -> float:
    return _interpolate(end, start, (1 + math.cos(math.pi * share)) / 2)
