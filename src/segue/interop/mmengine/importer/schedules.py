"""Parameter schedulers.

MMEngine's are recurrences, each of which changes the value that the last one left. They become a product of windows
wherever that is exactly the same, and are otherwise replayed by an adapter.
"""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from segue.interop.mmengine.importer.draft import Draft, counted, listed

_TYPE = re.compile(r"(?:.*\.)?(\w+?)(LR|Momentum|WeightDecay|ParamScheduler)")
_SETTINGS = {"LR": "lr", "Momentum": "momentum", "WeightDecay": "weight_decay"}
_ONLY_REPLAYED = ("OneCycle", "CosineRestart", "QuadraticWarmup")


@dataclass
class Span:
    """A scheduler ticks from `begin` up to the tick before `end`."""

    begin: int
    end: int | None
    """None for the last iteration of a loop that counts epochs."""
    in_epochs: bool
    every_epoch: bool
    stage_end: int | None
    """In the same unit, if it is known."""

    @property
    def ticks(self) -> float:
        """At most this many come to pass."""
        return min(self.end or math.inf, self.stage_end or math.inf) - self.begin

    def count(self, ticks: float) -> str:
        return counted(ticks, "epoch" if self.in_epochs else "step")

    def window(self, schedule: dict[str, Any], to_last_tick: bool = False, stairs: bool = True) -> dict[str, Any]:
        """Without `to_last_tick`, the schedule does not depend on the window's length, so an end may be left out."""
        window = {"schedule": schedule} | ({"start": self.count(self.begin)} if self.begin else {})
        if self.end is None:
            return window | ({"end": "100% - 1 step"} if to_last_tick else {})
        if to_last_tick or self.end < (self.stage_end or math.inf):
            converted = self.in_epochs and not self.every_epoch
            window["end"] = f"{self.count(self.end)} - 1 step" if converted else self.count(self.end - 1)
        return window | ({"every": "1 epoch"} if stairs and self.every_epoch else {})


# Each takes the scheduler's own arguments, and gives its window, or None if no window is exactly the same.
Window = dict[str, Any] | None


def _linear(span: Span, start_factor: float = 1 / 3, end_factor: float = 1.0) -> Window:
    return span.window({"type": "linear", "start": start_factor, "end": end_factor}, to_last_tick=True)


def _constant(span: Span, factor: float = 1 / 3) -> Window:
    if factor == 1:
        return {}
    if span.end == span.begin + 1 or not factor:
        return None
    schedule = {"type": "multistep", "scale": factor, "milestones": ["100%"], "gamma": 1 / factor}
    return span.window(schedule, to_last_tick=True, stairs=False)


def _step(span: Span, step_size: int, gamma: float = 0.1) -> Window:
    schedule = {"type": "step", "every": span.count(step_size), "gamma": gamma}
    return span.window(schedule, stairs=False) if step_size % 1 == 0 else None


def _multi_step(span: Span, milestones: list[int], gamma: float = 0.1) -> Window:
    schedule = {"type": "multistep", "milestones": [span.count(each) for each in sorted(milestones)], "gamma": gamma}
    return span.window(schedule, stairs=False) if all(each % 1 == 0 and each >= 0 for each in milestones) else None


def _exponential(span: Span, gamma: float) -> Window:
    every = "1 epoch" if span.every_epoch else "1 step"
    return span.window({"type": "step", "every": every, "gamma": gamma}, stairs=False)


def _poly(span: Span, eta_min: float = 0, power: float = 1.0) -> Window:
    schedule = {"type": "polynomial", "power": power} | ({"end_value": eta_min} if eta_min else {})
    return span.window(schedule, to_last_tick=True)


def _cosine(span: Span, T_max: int | None = None, eta_min: float = 0, eta_min_ratio: float = 0) -> Window:
    schedule: dict[str, Any] = {"type": "cosine"}
    schedule |= {"end_value": eta_min} if eta_min else {"end": eta_min_ratio} if eta_min_ratio else {}
    period = T_max or (span.end and span.end - span.begin)
    if period and (period % 1 or span.ticks - (span.every_epoch or not span.in_epochs) > period):
        return None  # Past its period, MMEngine's cosine rises again.
    if period and not span.begin + period == span.end == span.stage_end:
        schedule["period"] = span.count(period)
    return span.window(schedule)


_CURVES: dict[str, Callable[..., Window]] = {
    "Linear": _linear,
    "Constant": _constant,
    "Step": _step,
    "MultiStep": _multi_step,
    "Exponential": _exponential,
    "Poly": _poly,
    "CosineAnnealing": _cosine,
}


def translate(draft: Draft) -> None:
    given = draft.original.get("param_scheduler")
    if isinstance(given, dict) and given and "type" not in given:
        draft.ask("param_scheduler", f"param_scheduler is given per optimizer ({', '.join(given)}); see `optimizers`")
        return
    by_setting: dict[str, list[dict[str, Any]]] = {}
    plateaus = []
    for scheduler in listed(given):
        curve, suffix = _curve_and_suffix(scheduler)
        setting = scheduler.get("param_name") or _SETTINGS.get(suffix, "lr")
        counts_epochs = scheduler.get("by_epoch", True)
        if curve == "ReduceOnPlateau" and setting == "lr":
            plateaus.append(_plateau(draft, scheduler))
        elif curve == "ReduceOnPlateau" or setting not in _SETTINGS.values():
            draft.refuse(draft.part("param_scheduler", scheduler), "See `schedules`")
        elif (
            counts_epochs and not draft.by_epoch and not (scheduler.get("convert_to_iter_based") and "end" in scheduler)
        ):
            draft.refuse(draft.part("param_scheduler", scheduler), "It counts epochs, and the loop has none")
        else:
            by_setting.setdefault(setting, []).append(scheduler)
            if curve not in (*_CURVES, *_ONLY_REPLAYED):
                question = "is replayed by an adapter, which is right if it needs nothing but the step and the rate"
                draft.ask(curve, f"param_scheduler: {scheduler['type']} {question}")
    schedules = {setting: _schedule(draft, setting, schedulers) for setting, schedulers in by_setting.items()}
    if factors := [each for each in (schedules.pop("lr", None), *plateaus) if each]:
        draft.set("schedule", _product([{"schedule": each} for each in factors], 1))
    for setting, schedule in schedules.items():
        if schedule:
            draft.set(f"schedules.{setting}", schedule)
            draft.note(f"A schedule multiplies, so a group whose {setting} is 0 keeps that.")


def _curve_and_suffix(scheduler: dict[str, Any]) -> tuple[str, str]:
    match = _TYPE.fullmatch(scheduler["type"])
    return (match[1], match[2]) if match else (scheduler["type"], "")


def _schedule(draft: Draft, setting: str, schedulers: list[dict[str, Any]]) -> dict[str, Any] | None:
    found = [_window(draft, scheduler) for scheduler in schedulers]
    windows = sorted(((span, window) for span, window in found if window), key=lambda each: each[0].begin)
    if all(window is not None for _, window in found) and _multiply(windows):
        return _product([window for _, window in windows], draft.accumulate) if windows else None
    extras: dict[str, Any] = ({"setting": setting} if setting != "lr" else {}) | _substeps(draft.accumulate)
    return draft.adapter("Schedulers", **extras, config=draft.raw(schedulers))


def _window(draft: Draft, scheduler: dict[str, Any]) -> tuple[Span, Window]:
    arguments = {key: value for key, value in scheduler.items() if value is not None}
    for key in ("type", "_scope_", "param_name", "verbose"):
        arguments.pop(key, None)
    in_epochs, converted = arguments.pop("by_epoch", True), arguments.pop("convert_to_iter_based", False)
    stage_end = draft.length if in_epochs == draft.by_epoch else None
    span = Span(arguments.pop("begin", 0), arguments.pop("end", stage_end), in_epochs, in_epochs > converted, stage_end)
    curve = _CURVES.get(_curve_and_suffix(scheduler)[0])
    if curve is None or arguments.keys() - inspect.signature(curve).parameters or span.begin % 1 or (span.end or 0) % 1:
        return span, None
    return span, curve(span, **arguments) if span.ticks > 0 else {}


def _multiply(windows: list[tuple[Span, Any]]) -> bool:
    """A curve that ends above zero is a factor only while nothing else changes the value."""
    for index, (span, window) in enumerate(windows):
        schedule = window["schedule"]
        by_ratio = schedule["type"] == "cosine" and "end" in schedule
        if by_ratio or "end_value" in schedule:
            if any(other.in_epochs != span.in_epochs for other, _ in windows):
                return False
            if any((other.end or math.inf) > span.begin for other, _ in windows[:index]):
                return False
            if any(other.begin < (span.end or math.inf) for other, _ in windows[index + 1 :]):
                return False
        # The ratio is of the base value, so whatever came before has to end there.
        if by_ratio and any(each["schedule"].get("end") != 1 or other.ticks < 2 for other, each in windows[:index]):
            return False
    return True


def _product(windows: list[dict[str, Any]], substeps: int) -> dict[str, Any]:
    if len(windows) == 1 and len(windows[0]) == 1 and substeps == 1:
        return windows[0]["schedule"]
    return {"type": "product", **_substeps(substeps), "windows": windows}


def _substeps(count: int) -> dict[str, int]:
    return {"substeps": count} if count > 1 else {}


def _plateau(draft: Draft, scheduler: dict[str, Any]) -> dict[str, Any]:
    part = draft.part("param_scheduler", {key: value for key, value in scheduler.items() if value != 0})
    part.skip("by_epoch", "verbose", "eps", "param_name", "patience")
    schedule = {
        "type": "plateau",
        "metric": f"val/{part.take('monitor', 'loss')}",
        "mode": "max" if part.take("rule") == "greater" else "min",
        "patience": scheduler.get("patience", 10),
        "gamma": part.take("factor", 0.1),
    }
    if floor := part.take("min_value"):
        schedule["floor"] = floor / draft.config["optimizer"]["lr"]
    part.skip("threshold")
    if part.take("threshold_rule") == "abs":
        schedule["min_delta"] = scheduler.get("threshold", 1e-4)
    elif threshold := scheduler.get("threshold", 1e-4):
        draft.note(f"The plateau's relative threshold of {threshold:g} is left out; its `min_delta` is absolute.")
    return schedule
