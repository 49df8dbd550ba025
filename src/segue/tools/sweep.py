"""A grid of runs. Each is an ordinary run in its own process, which reuses its siblings' finished stages."""

import hashlib
import itertools
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segue._utils.files import PARTIAL, read_json, write_json
from segue._utils.notices import say, warn
from segue.config.loading import load
from segue.errors import ConfigError, InputError, SegueError, Stopped, suggest
from segue.runtime.launch import launch
from segue.store.folder import RunFolder

SUMMARY = "sweep.json"
MAX_TRIALS = 10_000


@dataclass
class Trial:
    varied: dict[str, str]
    folder: Path
    error: str | None = None
    result: dict[str, Any] = field(default_factory=dict)


def sweep(
    config: str, settings: list[str], out: Path, nproc: int, metric: str | None, mode: str | None
) -> dict[str, Any]:
    axes = {
        key.strip(): list(dict.fromkeys(_split(values)))
        for key, _, values in (each.partition("=") for each in settings)
    }
    fixed = [f"{key}={values[0]}" for key, values in axes.items() if len(values) == 1]
    grid = {key: values for key, values in axes.items() if len(values) > 1}
    combinations = list(itertools.islice(itertools.product(*grid.values()), MAX_TRIALS + 1))
    if len(combinations) > MAX_TRIALS:
        raise InputError(f"a sweep may have at most {MAX_TRIALS:,} trials")
    trials = [Trial(varied := dict(zip(grid, values, strict=True)), out / _name(varied)) for values in combinations]
    overrides = [[*fixed, *(f"{key}={value}" for key, value in trial.varied.items())] for trial in trials]
    _check(config, trials, overrides)
    _claim(out)
    for number, (trial, own) in enumerate(zip(trials, overrides, strict=True), 1):
        say(f"Trial {number} of {len(trials)}: {trial.folder.name}")
        if trial.error is None:
            _run(config, trial, own, nproc)
        if trial.error:
            warn(f"the trial {trial.folder.name} failed: {trial.error}")
    summary = _rank(trials, metric, mode)
    write_json(out / SUMMARY, summary)
    return summary


def _split(values: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""\"[^"]*"|'[^']*'|.""", values, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def _name(varied: dict[str, str]) -> str:
    full = ",".join(f"{key}={value}" for key, value in varied.items()) or "trial"
    safe = re.sub(r"[^\w.,=+-]+", "_", full)[:120]
    return safe if safe == full else f"{safe}-{hashlib.sha256(full.encode()).hexdigest()[:8]}"


def _check(config: str, trials: list[Trial], overrides: list[list[str]]) -> None:
    problems: list[str] = []
    for trial, own in zip(trials, overrides, strict=True):
        try:
            load(config, own)
        except ConfigError as error:
            trial.error = str(error)
            problems += error.problems
    if all(trial.error for trial in trials):
        raise ConfigError(*dict.fromkeys(problems))
    for problem in dict.fromkeys(problems):
        warn(problem)


def _claim(out: Path) -> None:
    if not read_json(out / SUMMARY):
        if out.exists() and (not out.is_dir() or any(each.name != SUMMARY + PARTIAL for each in out.iterdir())):
            raise InputError(f"{out} is not empty and is not a Segue sweep; choose another folder with --out")
        out.mkdir(parents=True, exist_ok=True)
        write_json(out / SUMMARY, {"rows": []})


def _run(config: str, trial: Trial, overrides: list[str], nproc: int) -> None:
    arguments = ["train", f"--out={trial.folder}", f"--reuse={trial.folder.parent}", "--", config, *overrides]
    try:
        status, signalled = launch(arguments, nproc, quiet=True)
    except SegueError as error:
        trial.error = str(error)
        return
    if status == 75 or signalled:
        raise Stopped(f"Stopped in the trial {trial.folder.name}")
    trial.result = RunFolder(trial.folder).result()
    if status:
        trial.error, trial.result = trial.result.get("error") or f"exit status {status}; its error is above", {}


def _rank(trials: list[Trial], metric: str | None, mode: str | None) -> dict[str, Any]:
    """One row for each setting other than the seed, by the last evaluation of each trial."""
    finished = [trial.result for trial in trials if trial.result]
    known = list(
        dict.fromkeys(
            key for each in finished for key, value in each["metrics"].items() if isinstance(value, int | float)
        )
    )
    best: dict[str, Any] = next((each["best"] for each in finished if each["best"]), {})
    metric = metric or best.get("metric") or next(iter(sorted(known, key=lambda key: "/loss" in key)), None)
    if metric and finished and metric not in known:
        raise InputError(f"no trial has the metric {metric!r}.{suggest(metric, known)}")
    directions = finished[0]["higher_is_better"] if finished else {}
    higher = (
        mode == "max"
        if mode
        else best["mode"] == "max"
        if best.get("metric") == metric and best
        else directions.get(metric)
    )
    if metric and finished and higher is None:
        raise InputError(
            f"{metric} does not say whether higher is better; run this again with --mode max or --mode min"
        )
    groups: dict[tuple[tuple[str, str], ...], list[Trial]] = {}
    for trial in trials:
        groups.setdefault(
            tuple(item for item in trial.varied.items() if item[0].rpartition(".")[2] != "seed"), []
        ).append(trial)
    rows: list[dict[str, Any]] = []
    for settings, members in groups.items():
        scores = [score for trial in members if (score := trial.result.get("metrics", {}).get(metric)) is not None]
        rows.append(
            {
                "settings": dict(settings),
                "mean": statistics.fmean(scores) if scores else None,
                "spread": statistics.stdev(scores) if len(scores) > 1 else None,
                "runs": [trial.folder.name for trial in members if not trial.error],
                "failed": {trial.folder.name: trial.error for trial in members if trial.error},
            }
        )
    rows.sort(key=lambda row: (not row["runs"], row["mean"] is None, (row["mean"] or 0) * (-1 if higher else 1)))
    return {"metric": metric, "mode": "max" if higher else "min", "rows": rows}
