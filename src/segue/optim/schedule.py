"""The base class of schedules."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat

from segue._utils.durations import Position, Progress


@dataclass(kw_only=True)
class Schedule:
    """A base class for schedules, which adds a warm-up and a scale to the curve that `value` gives.

    Args:
        warmup: The length of a linear ramp at the start.
        warmup_from: The share at which the ramp starts. By default, the first of N steps gets 1 / N.
        scale: Multiplies every value.

    Attributes:
        starts_after_warmup: Whether the curve spans what the warm-up leaves. If not, it spans the whole stage.

    Example:
        >>> @dataclass(kw_only=True)
        ... class InverseRoot(Schedule):
        ...     timescale: int = 100
        ...
        ...     def value(self, at):
        ...         return (1 + at.step / self.timescale) ** -0.5
    """

    warmup: Position | None = None
    warmup_from: NonNegativeFloat | None = None
    scale: float = 1.0

    starts_after_warmup = True

    def value(self, at: Progress) -> float:
        """The curve, without the warm-up and the scale.

        Args:
            at: How far the curve has got, from 0 to 1.
        """
        raise NotImplementedError

    def __call__(self, at: Progress) -> float:
        warmup_steps = at.clock.steps(self.warmup) if self.warmup else 0
        if not warmup_steps:
            return self.scale * self.value(at)
        ramp = self._ramp(at.step, warmup_steps)
        if self.starts_after_warmup:
            at = at.within(warmup_steps, at.clock.total)
        return self.scale * ramp * self.value(at)

    def _ramp(self, step: int, warmup_steps: int) -> float:
        if step >= warmup_steps:
            return 1.0
        if self.warmup_from is None:
            return (step + 1) / warmup_steps
        return self.warmup_from + (1 - self.warmup_from) * (step / warmup_steps)
