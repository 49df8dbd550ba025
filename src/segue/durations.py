"""Lengths, intervals and positions, as configs write them: `500`, `4 epochs`, `15%`, `10 min`, `5 epochs - 1 step`."""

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
_OFFSET = re.compile(r"(?<=[a-df-z%]) ?([+-]) ?(\d[\d_]{0,15}) ?steps?$", re.ASCII)


@dataclass(frozen=True)
class Duration:
    amount: Decimal
    unit: str
    written: str | int | float = field(compare=False)
    offset: int = 0
    """Steps to add."""
    least: int = field(default=0, compare=False, repr=False)
    """The fewest steps that an offset may leave. An interval of none would have no meaning."""

    def __str__(self) -> str:
        return f"{self.amount.normalize():f} {self.unit}" + (f" {self.offset:+} steps" if self.offset else "")

    @property
    def seconds(self) -> float | None:
        """None unless this is a time."""
        return float(self.amount) * SECONDS[self.unit] if self.unit in SECONDS else None


@lru_cache(maxsize=1024, typed=True)
def parse(written: str | int | float, units: tuple[str, ...] = (*COUNTED, "%")) -> Duration:
    """Read a duration in one of `units`, or raise ValueError."""
    text = " ".join(str(written).lower().split())
    shift = _OFFSET.search(text)
    match = _FORM.fullmatch(text[: shift.start()] if shift else text)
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
    if shift and unit not in ("epochs", "%"):
        raise ValueError(f"{written!r}: steps can be added only to epochs or a percentage")
    return Duration(amount, unit, written, int(shift[1] + shift[2].replace("_", "")) if shift else 0)


@dataclass(frozen=True)
class Clock:
    """Turns one stage's durations into steps."""

    total: int
    steps_per_epoch: int | None = None

    def steps(self, duration: Duration | str | int) -> int:
        """Parts of a step round up, so that nothing above zero becomes zero."""
        duration = duration if isinstance(duration, Duration) else parse(duration)
        if duration.unit == "epochs" and self.steps_per_epoch is None:
            raise InputError("the training data has no known length, so epochs cannot be counted; use steps")
        per_unit = {"%": Decimal(self.total) / 100, "epochs": Decimal(self.steps_per_epoch or 0)}.get(duration.unit, 1)
        return max(math.ceil(duration.amount * per_unit) + duration.offset, duration.least)


class Progress(float):
    """The completed share of a stage, from 0 to 1. It also knows the step, for schedules that count."""

    __slots__ = ("base", "clock", "step")
    step: int
    clock: Clock
    base: float
    """What the schedule's value will multiply, such as a group's rate."""

    def __new__(cls, step: int, clock: Clock, base: float = 1.0) -> "Progress":
        progress = super().__new__(cls, step / max(clock.total, 1))
        progress.step, progress.clock, progress.base = step, clock, base
        return progress

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)

    def within(self, start: int, end: int, every: int = 1) -> "Progress":
        """The same moment, seen from a window of the stage. It stays inside the window, and moves once in `every`."""
        step = max(min(self.step, end) - start, 0)
        return Progress(step - step % every, Clock(end - start, self.clock.steps_per_epoch), self.base)
