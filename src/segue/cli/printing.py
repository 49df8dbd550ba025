"""Tables on stdout. Everything in them is plain text, never markup."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from segue.store.status import headline

if TYPE_CHECKING:
    from segue.run.rehearsal import Outline

_BARS = "▁▂▃▄▅▆▇█"


def result(content: dict[str, Any], out: Path) -> None:
    stages = content.get("stages", {})
    _table(
        ["stage", "steps", "metrics", "best"],
        ([name, f"{each['step']:,}", _metrics(each["metrics"]), _best(each["best"])] for name, each in stages.items()),
    )
    for metric, lost in content.get("forgetting", {}).items():
        print(f"Forgetting of {metric}: {lost:.4g}")
    weights = "averaged weights" if content.get("weights") == "average" else "weights"
    print(f"{content['status'].capitalize()}. The {weights} are in {out / 'model.safetensors'}")


def status(found: dict[str, Any]) -> None:
    print(f"{found['run']}: {found['status']}" + (f": {found['error']}" if found["error"] else ""))
    rows = [
        [
            name,
            each["status"] + (" (amended)" if each["amended"] else ""),
            f"{each['step']}/{each['length']}" if each["length"] else "",
            ", ".join(map(str, each["checkpoints"])),
            _metrics(each["metrics"]),
            _best(each["best"]),
        ]
        for name, each in found["stages"].items()
    ]
    _table(["stage", "status", "step", "checkpoints", "metrics", "best"], rows)


def plan(outlines: "list[Outline]") -> None:
    rows = []
    for each in outlines:
        data = "\n".join(
            f"{name} {'of unknown length' if size is None else f'{size:,}'}" for name, size in each.samples.items()
        )
        epochs = f"\n{each.steps / each.steps_per_epoch:.3g} epochs" if each.steps_per_epoch else ""
        peak = max(each.rates)
        curve = "".join(_BARS[round(7 * max(rate, 0) / (peak or 1))] for rate in each.rates)
        rates = f"{curve}\n{each.rates[0]:.2g}, peak {peak:.2g}, end {each.rates[-1]:.2g}"
        steps, trainable = (
            f"{each.steps:,}{epochs}\nbatch {each.batch_size}",
            f"{each.trainable:,}\nof {each.parameters:,}",
        )
        rows.append([f"{each.name}\n(from {each.starts_from})", data, steps, rates, trainable])
    _table(["stage", "samples", "steps", "rate", "trainable"], rows)
    print("The config is sound: one batch went through every stage and split.")


def sweep(summary: dict[str, Any], out: Path) -> None:
    keys = list(summary["rows"][0]["settings"])
    rows = [
        [
            str(rank) if row["runs"] else "",
            *row["settings"].values(),
            "" if row["mean"] is None else f"{row['mean']:.4g}",
            "" if row["spread"] is None else f"± {row['spread']:.2g}",
            f"{len(row['runs'])}" + (f", {len(row['failed'])} failed" if row["failed"] else ""),
        ]
        for rank, row in enumerate(summary["rows"], 1)
    ]
    _table(["rank", *keys, summary["metric"] or "score", "spread", "runs"], rows)
    if summary["rows"][0]["mean"] is not None:
        print(f"The best is in {', '.join(str(out / name) for name in summary['rows'][0]['runs'])}")


def _metrics(metrics: dict[str, Any]) -> str:
    return "\n".join(
        f"{name} {metrics[name]:.4g}" for name in headline(metrics) if isinstance(metrics[name], int | float)
    )


def _best(best: dict[str, Any] | None) -> str:
    return f"{best['metric']} {best['value']:.4g} at step {best['step']}" if best and best["value"] is not None else ""


def _table(header: list[str], rows: Iterable[list[str]]) -> None:
    rows = list(rows)
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    terminal = sys.stdout.isatty()
    columns = (Column(Text(header[index]), overflow="fold") for index in used)
    table = Table(*columns, box=box.SIMPLE_HEAD if terminal else None, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(Text(row[index]) for index in used))
    Console(width=None if terminal else 1000).print(table)
