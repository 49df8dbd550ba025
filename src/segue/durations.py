"""Lengths, intervals and positions, as configs write them: `500`, `4 epochs`, `15%`, `10 min`."""

import math
import re
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache

from segue.errors import InputError, suggest

COUNTED = ("steps", "epochs", "rounds")
SECONDS = {"s": 1, "min": 60, "h": 3600}
_SPELLINGS = {
    spelling: unit
    for unit, spellings in {
        "steps": "step steps",
        "epochs": "epoch epochs",
        "rounds": "round rounds",
        "%": "%",
        "s": "s sec secs second seconds",
        "min": "min mins minute minutes",
        "h": "h hr hrs hour hours",
    }.items()
    for spelling in spellings.split()
}
_FORM = re.compile(r"(\d[\d_]{0,24}(?:\.\d{0,24})?|\.\d{1,24})(e[+-]?\d{1,2})?\s*([a-z%]*)", re.ASCII)


@dataclass(frozen=True)
class Duration:
    amount: Decimal
    unit: str
    written: str | int | float = field(compare=False)

    def __str__(self) -> str:
        return f"{self.amount.normalize():f} {self.unit}"

    @property
    def seconds(self) -> float | None:
        """None unless this is a time."""
        return float(self.amount) * SECONDS[self.unit] if self.unit in SECONDS else None


@lru_cache(maxsize=1024, typed=True)
def parse(written: str | int | float, units: tuple[str, ...] = (*COUNTED, "%")) -> Duration:
    """Read a duration in one of `units`, or raise ValueError."""
    match = _FORM.fullmatch(" ".join(str(written).lower().split()))
    if not match:
        raise ValueError(f"expected a number and a unit ({', '.join(units)}), as in '4 {units[0]}', not {written!r}")
    number, exponent, spelling = match.groups(default="")
    unit = _SPELLINGS.get(spelling or "steps")
    if unit is None:
        raise ValueError(f"unknown unit {spelling!r} in {written!r}.{suggest(spelling, units)}")
    if unit not in units:
        raise ValueError(f"{written!r} counts {unit}, but this setting takes {', '.join(units)}")
    amount = Decimal(number.replace("_", "") + exponent)
    if unit in ("steps", "rounds") and amount != int(amount):
        raise ValueError(f"{written!r} is not a whole number of {unit}; write a share of the stage with %")
    if unit == "%" and amount > 100:
        raise ValueError(f"{written!r} is more than the whole stage")
    return Duration(amount, unit, written)


@dataclass(frozen=True)
class Clock:
    """Turns one stage's durations into steps."""

    total: int
    steps_per_epoch: int | None = None

    def steps(self, duration: Duration | str | int) -> int:
        """Parts of a step round up, so that nothing above zero becomes zero."""
        duration = duration if isinstance(duration, Duration) else parse(duration)
        if duration.unit == "%":
            return math.ceil(duration.amount * self.total / 100)
        if duration.unit == "epochs":
            if self.steps_per_epoch is None:
                raise InputError("the training data has no known length, so epochs cannot be counted; use steps")
            return math.ceil(duration.amount * self.steps_per_epoch)
        return int(duration.amount)


class Progress(float):
    """The completed share of a stage, from 0 to 1. It also knows the step, for schedules that count."""

    __slots__ = ("clock", "step")
    step: int
    clock: Clock

    def __new__(cls, step: int, clock: Clock) -> "Progress":
        progress = super().__new__(cls, step / max(clock.total, 1))
        progress.step, progress.clock = step, clock
        return progress

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)

    def within(self, start: int, end: int) -> "Progress":
        """The same moment, seen from a window of the stage."""
        return Progress(self.step - start, Clock(end - start, self.clock.steps_per_epoch))
