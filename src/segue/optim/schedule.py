"""The base class of schedules."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat

from segue._utils.durations import Position, Progress


@dataclass(kw_only=True)
class Schedule:
    """A base class that adds warm-up and a scale to `value`."""

    warmup: Position | None = None
    warmup_from: NonNegativeFloat | None = None
    scale: float = 1.0

    starts_after_warmup = True
    """Whether the curve spans what the warm-up leaves. If not, it counts from the start of the stage."""

    def value(self, at: Progress) -> float:
        raise NotImplementedError

    def __call__(self, at: Progress) -> float:
        warmup = at.clock.steps(self.warmup) if self.warmup else 0
        if not warmup:
            return self.scale * self.value(at)
        ramp = 1.0
        if at.step < warmup and self.warmup_from is None:
            ramp = (at.step + 1) / warmup
        elif at.step < warmup and self.warmup_from is not None:
            ramp = self.warmup_from + (1 - self.warmup_from) * (at.step / warmup)
        if self.starts_after_warmup:
            at = at.within(warmup, at.clock.total)
        return self.scale * ramp * self.value(at)
