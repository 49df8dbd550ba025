"""How far a run is, from its files alone."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from segue.errors import InputError, suggest
from segue.store.folder import RunFolder, find_checkpoint, split_address
from segue.store.manifest import steps_in

CLIENTS = "/clients/"


def status_of(address: str) -> dict[str, Any]:
    folder, parts = split_address(address)
    result, names = folder.result(), folder.info()["stages"]
    state = result.get("status", "running")
    if state != "finished":
        state = "running" if folder.is_live() else "killed" if state == "running" else state
    stages = {name: _stage(folder, name, state) for name in names}
    if parts:
        name = parts[0] if len(parts) == 1 and parts[0] in names else find_checkpoint(folder, parts).stage.name
        if name not in stages:
            raise InputError(f"{folder.path} has no stage {name!r}.{suggest(name, names)}")
        stages = {name: stages[name]}
    return {"run": str(folder.path), "status": state, "error": result.get("error"), "stages": stages}


def _stage(folder: RunFolder, name: str, run_state: str) -> dict[str, Any]:
    record, result, checkpoints = folder.record(name), folder.result(name), steps_in(folder.stage(name))
    step = max(checkpoints, default=0)
    metrics: dict[str, Any] = {}
    if record and not result:
        # A bounded look back: the latest evaluation may be a million lines away.
        for line, _ in zip(folder.lines_backwards(), range(10_000), strict=False):
            if line.get("stage") != name:
                break
            step = max(step, line["step"])
            metrics = {key: value for key, value in line.items() if "/" in key} | metrics
    return {
        "status": "finished" if result else run_state if record else "pending",
        "step": result.get("step", step),
        "length": record.get("length"),
        "amended": bool(record.get("amendments")),
        "checkpoints": checkpoints,
        "metrics": result.get("metrics", metrics),
        "best": result.get("best"),
    }


def forgetting(results: dict[str, dict[str, Any]]) -> dict[str, float]:
    """By metric, the mean of best minus final score over the earlier stages that have a split of their own name."""
    names, losses = list(results), dict[str, list[float]]()
    for key, final in results[names[-1]]["metrics"].items():
        split, _, metric = key.partition("/")
        if split in names[:-1] and isinstance(final, float) and results[names[-1]]["higher_is_better"].get(key):
            since = [results[name]["metrics"].get(key) for name in names[names.index(split) :]]
            losses.setdefault(metric, []).append(max(each for each in since if each is not None) - final)
    return {metric: sum(each) / len(each) for metric, each in losses.items()}


def headline(names: Collection[str]) -> list[str]:
    """The names worth showing: without each client's scores, or a lone loss term, which repeats the total."""
    terms = Counter(name.partition("/loss/")[0] for name in names if "/loss/" in name and CLIENTS not in name)
    return [
        name
        for name in names
        if CLIENTS not in name and ("/loss/" not in name or terms[name.partition("/loss/")[0]] > 1)
    ]
