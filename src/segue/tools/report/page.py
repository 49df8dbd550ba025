"""The page. It has no script, and Jinja escapes everything in it but matplotlib's own markup."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

from segue._utils.extras import require
from segue._utils.files import read_json, unused, write_text
from segue.config.loading import to_yaml
from segue.errors import InputError
from segue.store.folder import IMAGES, TABLES
from segue.store.status import CLIENTS, headline
from segue.tools.report import figures
from segue.tools.report.history import History, read_histories

_SIGNATURE = '<!doctype html>\n<meta name="generator" content="Segue report">'
_MOST_PLOTS, _MOST_PICTURES = 48, 12


def write_report(addresses: list[str], out: Path | None) -> Path:
    """It replaces an earlier report, and no other file."""
    require("matplotlib")
    runs = read_histories(addresses)
    path = out or (runs[0].folder.path / "report.html" if len(runs) == 1 else unused(Path("report.html")))
    if path.exists() and not (path.is_file() and _is_report(path)):
        raise InputError(f"{path} exists and is not a Segue report; name another file with --out")
    template = Environment(loader=PackageLoader("segue.tools.report", "."), autoescape=True).get_template("page.html")
    page = template.render(
        runs=[_details(run, index) for index, run in enumerate(runs)],
        scores=_scores(runs),
        differences=_differences(runs),
        **_plots(runs),
    )
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}")
    write_text(path, f"{_SIGNATURE}\n{page}".encode(errors="replace").decode())
    return path


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE.encode()


def _number(value: Any) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _headline(scores: dict[str, Any]) -> dict[str, Any]:
    return {key: scores[key] for key in headline(scores) if isinstance(scores[key], int | float)}


def _scores(runs: list[History]) -> list[list[str]]:
    rows = [_headline(run.scores) | run.folder.result().get("totals", {}) for run in runs]
    names = sorted(dict.fromkeys(key for row in rows for key in row), key=lambda key: max(key.count("/"), 1))
    return [names, *([_number(row.get(name)) for name in names] for row in rows)]


def _differences(runs: list[History]) -> dict[str, list[str]]:
    flat = [_settings(run.folder.config()) for run in runs]
    rows = {key: [each.get(key, "") for each in flat] for own in flat for key in own}
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def _settings(config: dict[str, Any]) -> dict[str, str]:
    """The first stage's settings, and what each later stage changes in them."""
    stages = {name: dict(_flatten(each)) for name, each in config.get("stages", {"main": config}).items()}
    first = next(iter(stages.values()))
    found = {key: value for key, value in first.items() if key not in ("imports", "import_paths")}
    for name, own in list(stages.items())[1:]:
        found |= {f"stages.{name}.{key}": own.get(key, "null") for key in first | own if own.get(key) != first.get(key)}
    return {"stages": ", ".join(stages)} | found


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for key, child in value.items():
            yield from _flatten(child, f"{path}.{key}" if path else key)
    else:
        yield path, str(value)[:200]


def _plots(runs: list[History]) -> dict[str, Any]:
    keys = [key for key in headline(dict.fromkeys(key for run in runs for key in run.curves)) if not _is_time(key)]
    keys.sort(key=lambda key: (key != "train/loss", max(key.count("/"), 1), key[:5] in ("time/", "train"), key == "lr"))
    alike = all(run.starts == runs[0].starts and run.restarts == runs[0].restarts for run in runs)
    plots = [
        figures.curves(
            key, [(run.curves[key], i) for i, run in enumerate(runs) if key in run.curves], runs[0] if alike else None
        )
        for key in keys[:_MOST_PLOTS]
    ]
    return {"plots": plots, "left_out": keys[_MOST_PLOTS:], "marked": alike}


def _details(run: History, index: int) -> dict[str, Any]:
    last = next(reversed(run.starts), None)
    plots = [*_client_plots(run), *(_tables(run, last) if last else ())]
    if split := {key[5:-3]: _per_step(*curve) for key, curve in run.curves.items() if _is_time(key)}:
        plots.append(figures.bars("Where the time goes", split, "ms per step"))
    stages = run.status["stages"]
    names = list(dict.fromkeys(key for stage in stages.values() for key in _headline(stage["metrics"])))
    rows = [
        [
            *(name, stage["status"], f"{stage['step']:,}" + (f" of {stage['length']:,}" if stage["length"] else "")),
            *(_number(_headline(stage["metrics"]).get(key)) for key in names),
            "{metric} {value:.4g} at step {step}".format(**best) if (best := stage["best"]) else "",
        ]
        for name, stage in stages.items()
    ]
    return {
        "label": run.label,
        "colour": figures.colour(index),
        "status": run.status["status"] + (f": {run.status['error']}" if run.status["error"] else ""),
        "restarts": run.restarts,
        "stages": [["stage", "status", "steps", *names, "best"], *rows],
        "plots": plots,
        "timed": bool(split),
        "pictures": list(_pictures(run.folder.stage(last))) if last else [],
        "config": to_yaml(run.folder.config()),
    }


def _is_time(key: str) -> bool:
    return key.startswith("time/") and key.endswith("_ms")


def _per_step(steps: np.ndarray, values: np.ndarray) -> float:
    """Each line stands for the steps since the one before."""
    return float(np.average(values, weights=np.diff(steps, prepend=0).clip(min=1)))


def _tables(run: History, stage: str) -> Iterator[str]:
    classes = run.folder.record(stage)["facts"]["classes"]
    for split, tables in read_json(run.folder.stage(stage) / TABLES).items():
        yield from (figures.matrix(f"{split}/{name}", table, classes) for name, table in tables.items())


def _client_plots(run: History) -> Iterator[str]:
    """For one metric: a plot for each client and model, with a curve for each task."""
    found: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for key, curve in run.curves.items():
        model, is_clients, rest = key.partition(CLIENTS)
        if is_clients:
            client, task, metric = rest.split("/", 2)
            found[metric, f"{model} {metric}, client {client}"][task] = curve
    metric = next((metric for metric, _ in found if not metric.startswith("loss")), "loss")
    for (_, title), tasks in [entry for entry in found.items() if entry[0][0] == metric][:10]:
        yield figures.curves(title, [(curve, i) for i, curve in enumerate(tasks.values())], None, list(tasks))


def _pictures(stage: Path) -> Iterator[tuple[str, str]]:
    for folder in sorted((stage / IMAGES).glob("*"))[:_MOST_PICTURES]:
        if files := sorted(folder.glob("step-*.png"), key=lambda file: (len(file.name), file.name)):
            with Image.open(files[-1]) as image:
                image.thumbnail((1200, 1200))
                image.save(content := io.BytesIO(), "WEBP", quality=90)
            yield f"{unquote(folder.name)} at step {files[-1].stem[5:]}", base64.b64encode(content.getvalue()).decode()
