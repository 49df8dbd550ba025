"""MMEngine's schedulers as windows of Segue's `product` schedule, wherever the values are exactly the same."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from segue.interop.mmengine.importer.draft import Draft, with_unit

Window = dict[str, Any]
"""An entry of a `product` schedule's `windows`. An empty one stands for a scheduler that changes nothing."""

_SCHEDULER_TYPE = re.compile(r"(?:.*\.)?(\w+?)(LR|Momentum|WeightDecay|ParamScheduler)")


@dataclass
class Span:
    """When a scheduler is active. It ticks once in each epoch or iteration, from `begin` to the one before `end`."""

    begin: int
    end: int | None
    """None for a scheduler that counts iterations and runs to the end of a loop that counts epochs."""
    in_epochs: bool
    """Whether `begin` and `end` count epochs, rather than iterations."""
    every_epoch: bool
    """Whether the value changes once per epoch. With `convert_to_iter_based`, it changes in each iteration."""
    stage_end: int | None
    """The length of training in the same unit, if it is known."""

    @property
    def end_or_infinity(self) -> float:
        return self.end or math.inf

    @property
    def ticks(self) -> float:
        """The largest number of epochs or iterations in which the scheduler can be active."""
        return min(self.end_or_infinity, self.stage_end or math.inf) - self.begin

    def duration(self, ticks: float) -> str:
        return with_unit(ticks, "epoch" if self.in_epochs else "step")

    def window(self, schedule: dict[str, Any], needs_end: bool = False, stairs: bool = True) -> Window:
        """The window that runs a schedule over this span.

        Args:
            schedule: The config of the schedule.
            needs_end: Whether the schedule depends on the window's length. If not, the window has an `end` only where
                the scheduler stops before training does.
            stairs: Whether the window must hold the value through each epoch for a scheduler that changes it once per
                epoch. A schedule that only changes between epochs does not need that.
        """
        window: Window = {"schedule": schedule}
        if self.begin:
            window["start"] = self.duration(self.begin)
        if self.end is None:
            if needs_end:
                window["end"] = "100% - 1 step"
            return window
        if needs_end or self.end < (self.stage_end or math.inf):
            window["end"] = self._last_tick(self.end)
        if stairs and self.every_epoch:
            window["every"] = "1 epoch"
        return window

    def _last_tick(self, end: int) -> str:
        if self.in_epochs and not self.every_epoch:
            return f"{self.duration(end)} - 1 step"
        return self.duration(end - 1)


def split_type(scheduler: dict[str, Any]) -> tuple[str, str]:
    """A scheduler's curve and the suffix that names what it changes, such as `("MultiStep", "LR")`."""
    match = _SCHEDULER_TYPE.fullmatch(scheduler["type"])
    if match is None:
        return scheduler["type"], ""
    return match[1], match[2]


def to_window(draft: Draft, scheduler: dict[str, Any]) -> tuple[Span, Window | None]:
    """A scheduler's span and its window. The window is None if there is none with exactly the same values."""
    arguments = {key: value for key, value in scheduler.items() if value is not None}
    for key in ("type", "_scope_", "param_name", "verbose"):
        arguments.pop(key, None)
    span = _take_span(draft, arguments)
    curve, _ = split_type(scheduler)
    make_window = CURVES.get(curve)
    if make_window is None:
        return span, None
    unknown_arguments = arguments.keys() - inspect.signature(make_window).parameters
    if unknown_arguments or not _is_whole(span.begin) or not _is_whole(span.end or 0):
        return span, None
    if span.ticks > 0:
        return span, make_window(span, **arguments)
    return span, {}


def can_multiply(windows: list[tuple[Span, Window]]) -> bool:
    """Whether the product of these windows, which are sorted by their start, equals what their schedulers do."""
    spans = [span for span, _ in windows]
    for index, (_, window) in enumerate(windows):
        schedule = window["schedule"]
        ends_at_ratio = schedule["type"] == "cosine" and "end" in schedule
        ends_above_zero = ends_at_ratio or "end_value" in schedule
        # A curve that ends above zero is a factor only while nothing else changes the value.
        if ends_above_zero and not _runs_alone(spans, index):
            return False
        # The ratio is of the base value, so whatever came before has to end there.
        if ends_at_ratio and not all(_ends_at_base_value(*earlier) for earlier in windows[:index]):
            return False
    return True


def _take_span(draft: Draft, arguments: dict[str, Any]) -> Span:
    """Removes the arguments that say when a scheduler is active, and returns their span."""
    in_epochs = arguments.pop("by_epoch", True)
    converted = arguments.pop("convert_to_iter_based", False)
    stage_end = draft.length if in_epochs == draft.by_epoch else None
    return Span(
        begin=arguments.pop("begin", 0),
        end=arguments.pop("end", stage_end),
        in_epochs=in_epochs,
        every_epoch=in_epochs > converted,  # The first flag is set, and the second is not.
        stage_end=stage_end,
    )


def _runs_alone(spans: list[Span], index: int) -> bool:
    """Whether the span at the index is sure to overlap no other. Spans in different units cannot be compared."""
    span = spans[index]
    if any(other.in_epochs != span.in_epochs for other in spans):
        return False
    if any(earlier.end_or_infinity > span.begin for earlier in spans[:index]):
        return False
    return not any(later.begin < span.end_or_infinity for later in spans[index + 1 :])


def _ends_at_base_value(span: Span, window: Window) -> bool:
    return window["schedule"].get("end") == 1 and span.ticks >= 2


def _is_whole(number: float) -> bool:
    return number % 1 == 0


# Each function below takes a scheduler's own arguments, under MMEngine's names and with its defaults. It returns the
# window, or None if no window has exactly the same values.


def _linear(span: Span, start_factor: float = 1 / 3, end_factor: float = 1.0) -> Window:
    return span.window({"type": "linear", "start": start_factor, "end": end_factor}, needs_end=True)


def _constant(span: Span, factor: float = 1 / 3) -> Window | None:
    if factor == 1:
        return {}
    if span.end == span.begin + 1 or not factor:
        return None
    schedule = {"type": "multistep", "scale": factor, "milestones": ["100%"], "gamma": 1 / factor}
    return span.window(schedule, needs_end=True, stairs=False)


def _step(span: Span, step_size: int, gamma: float = 0.1) -> Window | None:
    schedule = {"type": "step", "every": span.duration(step_size), "gamma": gamma}
    if not _is_whole(step_size):
        return None
    return span.window(schedule, stairs=False)


def _multi_step(span: Span, milestones: list[int], gamma: float = 0.1) -> Window | None:
    positions = [span.duration(milestone) for milestone in sorted(milestones)]
    if not all(_is_whole(milestone) and milestone >= 0 for milestone in milestones):
        return None
    return span.window({"type": "multistep", "milestones": positions, "gamma": gamma}, stairs=False)


def _exponential(span: Span, gamma: float) -> Window:
    every = "1 epoch" if span.every_epoch else "1 step"
    return span.window({"type": "step", "every": every, "gamma": gamma}, stairs=False)


def _poly(span: Span, eta_min: float = 0, power: float = 1.0) -> Window:
    schedule = {"type": "polynomial", "power": power}
    if eta_min:
        schedule["end_value"] = eta_min
    return span.window(schedule, needs_end=True)


def _cosine(span: Span, T_max: int | None = None, eta_min: float = 0, eta_min_ratio: float = 0) -> Window | None:
    schedule: dict[str, Any] = {"type": "cosine"}
    if eta_min:
        schedule["end_value"] = eta_min
    elif eta_min_ratio:
        schedule["end"] = eta_min_ratio
    period = T_max
    if not period and span.end:
        period = span.end - span.begin
    if not period:
        return span.window(schedule)
    # A span in epochs that changes the value in every iteration goes on through its last epoch.
    changes_once_per_tick = span.every_epoch or not span.in_epochs
    furthest_tick = span.ticks - 1 if changes_once_per_tick else span.ticks
    if not _is_whole(period) or furthest_tick > period:
        return None  # Past its period, MMEngine's cosine rises again.
    ends_with_training = span.begin + period == span.end == span.stage_end
    if not ends_with_training:
        schedule["period"] = span.duration(period)
    return span.window(schedule)


CURVES: dict[str, Callable[..., Window | None]] = {
    "Linear": _linear,
    "Constant": _constant,
    "Step": _step,
    "MultiStep": _multi_step,
    "Exponential": _exponential,
    "Poly": _poly,
    "CosineAnnealing": _cosine,
}
