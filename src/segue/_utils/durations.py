"""Lengths, intervals and positions, as configs write them: `500`, `4 epochs`, `15%`, `10 min`, `5 epochs - 1 step`."""

import math
import re
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Annotated

from segue.errors import InputError, suggest

COUNTED = ("steps", "epochs", "rounds")
SECONDS = {"s": 1, "min": 60, "h": 3600}
_SPELLINGS = {
    "steps": ("step", "steps"),
    "epochs": ("epoch", "epochs"),
    "rounds": ("round", "rounds"),
    "%": ("%",),
    "s": ("s", "sec", "secs", "second", "seconds"),
    "min": ("min", "mins", "minute", "minutes"),
    "h": ("h", "hr", "hrs", "hour", "hours"),
}
_UNIT_OF_SPELLING = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings}
_NUMBER_AND_UNIT = re.compile(r"(\d[\d_]{0,24}(?:\.\d{0,24})?|\.\d{1,24})(e[+-]?\d{1,2})?\s*([a-z%]*)", re.ASCII)
_ADDED_STEPS = re.compile(r"(?<=[a-df-z%]) ?([+-]) ?(\d[\d_]{0,15}) ?steps?$", re.ASCII)


@dataclass(frozen=True)
class Duration:
    amount: Decimal
    unit: str
    written: str | int | float = field(compare=False)
    offset: int = 0
    """Steps to add."""
    least: int = field(default=0, compare=False, repr=False)
    """The fewest steps that an offset may leave. An interval of zero steps would have no meaning."""

    def __str__(self) -> str:
        text = f"{self.amount.normalize():f} {self.unit}"
        return f"{text} {self.offset:+} steps" if self.offset else text

    @property
    def seconds(self) -> float | None:
        """None unless this is a time."""
        return float(self.amount) * SECONDS[self.unit] if self.unit in SECONDS else None


@dataclass(frozen=True)
class Units:
    """In an annotation, marks an argument as a duration, with the units that it may have."""

    allowed: tuple[str, ...]
    positive: bool = True


Length = Annotated[Duration, Units(COUNTED)]
Interval = Annotated[Duration, Units((*COUNTED, "%"))]
"""Annotates an argument that takes a duration above zero, such as `100`, `2 epochs` or `10%`."""
Position = Annotated[Duration, Units((*COUNTED, "%"), positive=False)]
"""Annotates an argument that takes a place in the stage. Unlike an `Interval`, it may be zero."""


def duration(written: str | int) -> Duration:
    """A duration, for use as the default of an argument that is annotated `segue.Interval` or `segue.Position`.

    Args:
        written: As a config would write it, in steps, epochs, rounds or percent.

    Example:
        >>> str(duration("2 epochs"))
        '2 epochs'
    """
    return parse(written)


@lru_cache(maxsize=1024, typed=True)
def parse(written: str | int | float, units: tuple[str, ...] = (*COUNTED, "%")) -> Duration:
    """Read a duration in one of `units`, or raise ValueError."""
    text = " ".join(str(written).lower().split())
    added = _ADDED_STEPS.search(text)
    match = _NUMBER_AND_UNIT.fullmatch(text[: added.start()] if added else text)
    if not match:
        raise ValueError(f"expected a number and a unit ({', '.join(units)}), as in '4 {units[0]}', not {written!r}")
    number, exponent, spelling = match.groups(default="")
    unit = _UNIT_OF_SPELLING.get(spelling or "steps")
    if unit is None:
        raise ValueError(f"unknown unit {spelling!r} in {written!r}.{suggest(spelling, units)}")
    if unit not in units:
        raise ValueError(f"{written!r} counts {unit}, but this setting takes {', '.join(units)}")
    amount = Decimal(number.replace("_", "") + exponent)
    if unit in ("steps", "rounds") and amount != int(amount):
        raise ValueError(f"{written!r} is not a whole number of {unit}; write a share of the stage with %")
    if unit == "%" and amount > 100:
        raise ValueError(f"{written!r} is more than the whole stage")
    if added and unit not in ("epochs", "%"):
        raise ValueError(f"{written!r}: steps can be added only to epochs or a percentage")
    offset = int(added[1] + added[2].replace("_", "")) if added else 0
    return Duration(amount, unit, written, offset)


@dataclass(frozen=True)
class Clock:
    """Turns one stage's durations into steps."""

    total: int
    steps_per_epoch: int | None = None

    @classmethod
    def of_length(cls, length: Duration, steps_per_epoch: int | None) -> "Clock":
        return cls(cls(0, steps_per_epoch).steps(length), steps_per_epoch)

    def steps(self, duration: Duration | str | int) -> int:
        """Parts of a step round up, so that nothing above zero becomes zero."""
        if not isinstance(duration, Duration):
            duration = parse(duration)
        if duration.unit == "%":
            steps_per_unit = Decimal(self.total) / 100
        elif duration.unit != "epochs":
            steps_per_unit = Decimal(1)
        elif self.steps_per_epoch is None:
            raise InputError("the training data has no known length, so epochs cannot be counted; use steps")
        else:
            steps_per_unit = Decimal(self.steps_per_epoch)
        return max(math.ceil(duration.amount * steps_per_unit) + duration.offset, duration.least)


class Progress(float):
    """The completed share of a stage, from 0 to 1. A schedule is a function of it.

    Attributes:
        step: The completed steps.
        clock: The stage's length as `clock.total`. `clock.steps(duration)` turns a duration into steps.
        base: What the schedule's value will multiply, such as a parameter group's rate.

    Example:
        >>> def halve_after_an_epoch(at):
        ...     return 0.5 if at.step >= at.clock.steps("1 epoch") else 1.0
    """

    __slots__ = ("base", "clock", "step")
    step: int
    clock: Clock
    base: float

    def __new__(cls, step: int, clock: Clock, base: float = 1.0) -> "Progress":
        progress = super().__new__(cls, step / max(clock.total, 1))
        progress.step = step
        progress.clock = clock
        progress.base = base
        return progress

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)

    def within(self, start: int, end: int, every: int = 1) -> "Progress":
        """The same moment as progress through a window of the stage: 0 up to its start, and 1 from its end.

        Args:
            start: The window's first step.
            end: The step after its last.
            every: The progress moves only once in this many steps.
        """
        step = max(min(self.step, end) - start, 0)
        window = Clock(end - start, self.clock.steps_per_epoch)
        return Progress(step - step % every, window, self.base)

    def in_substeps(self, count: int, base: float) -> "Progress":
        """The last substep of this step, on a clock that counts `count` substeps to each step.

        Args:
            count: Substeps per step.
            base: The `base` of the result.
        """
        per_epoch = self.clock.steps_per_epoch
        clock = Clock(self.clock.total * count, per_epoch and per_epoch * count)
        return Progress((self.step + 1) * count - 1, clock, base)
