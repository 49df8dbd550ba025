"""Translates the parameter schedulers.

MMEngine's are recurrences, each of which changes the value that the last one left. They become a product of windows
wherever that is exactly the same, and are otherwise replayed by the adapter `segue.mmengine.Schedulers`.
"""

from typing import Any

from segue.interop.mmengine.importer.draft import Draft, as_list
from segue.interop.mmengine.importer.windows import CURVES, Window, can_multiply, split_type, to_window

_SETTING_BY_SUFFIX = {"LR": "lr", "Momentum": "momentum", "WeightDecay": "weight_decay"}
_SAFE_TO_REPLAY = (*CURVES, "OneCycle", "CosineRestart", "QuadraticWarmup")


def translate(draft: Draft) -> None:
    """Writes the config's `schedule` for the rate, and its `schedules` for the optimizer's other settings."""
    config = draft.original.get("param_scheduler")
    if isinstance(config, dict) and config and "type" not in config:
        draft.flag("param_scheduler", f"param_scheduler is given per optimizer ({', '.join(config)}); see `optimizers`")
        return
    by_setting, plateaus = _group_by_setting(draft, as_list(config))
    schedules = {setting: _schedule(draft, setting, schedulers) for setting, schedulers in by_setting.items()}
    lr_schedule = schedules.pop("lr", None)
    lr_factors = [lr_schedule, *plateaus] if lr_schedule else plateaus
    if lr_factors:
        draft.set("schedule", _product([{"schedule": factor} for factor in lr_factors], substeps=1))
    for setting, schedule in schedules.items():
        if schedule:
            draft.set(f"schedules.{setting}", schedule)
            draft.note(f"A schedule multiplies, so a group whose {setting} is 0 keeps that.")


def _group_by_setting(
    draft: Draft, schedulers: list[dict[str, Any]]
) -> tuple[dict[str, list[dict[str, Any]]], list[dict[str, Any]]]:
    """The schedulers by the setting that they change, and apart from them the translated plateau schedules.

    A scheduler that cannot be translated is flagged, and is in neither.
    """
    by_setting: dict[str, list[dict[str, Any]]] = {}
    plateaus = []
    for scheduler in schedulers:
        curve, suffix = split_type(scheduler)
        setting = scheduler.get("param_name") or _SETTING_BY_SUFFIX.get(suffix, "lr")
        if curve == "ReduceOnPlateau" and setting == "lr":
            plateaus.append(_plateau(draft, scheduler))
        elif curve == "ReduceOnPlateau" or setting not in _SETTING_BY_SUFFIX.values():
            draft.flag_unsupported(draft.track("param_scheduler", scheduler), "See `schedules`")
        elif _needs_epochs(scheduler) and not draft.by_epoch:
            draft.flag_unsupported(draft.track("param_scheduler", scheduler), "It counts epochs, and the loop has none")
        else:
            by_setting.setdefault(setting, []).append(scheduler)
            if curve not in _SAFE_TO_REPLAY:
                caveat = "is replayed by an adapter, which is right if it needs nothing but the step and the rate"
                draft.flag(curve, f"param_scheduler: {scheduler['type']} {caveat}")
    return by_setting, plateaus


def _needs_epochs(scheduler: dict[str, Any]) -> bool:
    """Whether the scheduler works only in a loop that counts epochs."""
    is_converted = scheduler.get("convert_to_iter_based") and "end" in scheduler
    return scheduler.get("by_epoch", True) and not is_converted


def _schedule(draft: Draft, setting: str, schedulers: list[dict[str, Any]]) -> dict[str, Any] | None:
    """One schedule that does to a setting what its schedulers do, or None if they leave it as it is."""
    translated = [to_window(draft, scheduler) for scheduler in schedulers]
    all_translated = all(window is not None for _, window in translated)
    windows = [(span, window) for span, window in translated if window]
    windows.sort(key=lambda span_and_window: span_and_window[0].begin)
    if all_translated and can_multiply(windows):
        if not windows:
            return None
        return _product([window for _, window in windows], substeps=draft.accumulate)
    arguments: dict[str, Any] = {}
    if setting != "lr":
        arguments["setting"] = setting
    if draft.accumulate > 1:
        arguments["substeps"] = draft.accumulate
    return draft.adapter("Schedulers", **arguments, config=draft.raw(schedulers))


def _product(windows: list[Window], substeps: int) -> dict[str, Any]:
    """The `product` of the windows. A single window over the whole stage is written as just its schedule."""
    if len(windows) == 1 and windows[0].keys() == {"schedule"} and substeps == 1:
        return windows[0]["schedule"]
    if substeps > 1:
        return {"type": "product", "substeps": substeps, "windows": windows}
    return {"type": "product", "windows": windows}


def _plateau(draft: Draft, scheduler: dict[str, Any]) -> dict[str, Any]:
    """The `plateau` schedule for a ReduceOnPlateau."""
    # A setting that is 0, such as `cooldown`, does nothing, so it must not be flagged as a leftover. The patience and
    # the threshold are read from the scheduler itself, since 0 is a value for them.
    nonzero = draft.track("param_scheduler", {key: value for key, value in scheduler.items() if value != 0})
    nonzero.ignore("by_epoch", "verbose", "eps", "param_name", "patience", "threshold")
    schedule = {
        "type": "plateau",
        "metric": f"val/{nonzero.take('monitor', 'loss')}",
        "mode": "max" if nonzero.take("rule") == "greater" else "min",
        "patience": scheduler.get("patience", 10),
        "gamma": nonzero.take("factor", 0.1),
    }
    if min_value := nonzero.take("min_value"):
        schedule["floor"] = min_value / draft.config["optimizer"]["lr"]
    threshold = scheduler.get("threshold", 1e-4)
    if nonzero.take("threshold_rule") == "abs":
        schedule["min_delta"] = threshold
    elif threshold:
        draft.note(f"The plateau's relative threshold of {threshold:g} is left out; its `min_delta` is absolute.")
    return schedule
