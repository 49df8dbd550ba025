"""Progress on stderr: a bar on a terminal, plain lines in a log file."""

import sys
import time
from typing import Any

from rich import progress
from rich.console import Console as RichConsole

from segue._utils.notices import say
from segue.engine.context import Context


class Console:
    """Shows progress on stderr."""

    def __init__(self) -> None:
        self._bar: progress.Progress | None = None
        self._shown = 0.0

    def start(self, ctx: Context) -> None:
        self._ctx, self._since, self._loss = ctx, (time.monotonic(), ctx.step), ""
        if sys.stderr.isatty():
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=20),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.fields[status]}", markup=False),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                console=RichConsole(stderr=True),
                auto_refresh=False,  # Its thread would be forked along with the workers.
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task(ctx.stage, total=ctx.length, completed=ctx.step, status="")
            self._bar.start()

    def tick(self, ctx: Context) -> None:
        if self._bar and ((now := time.monotonic()) - self._shown > 0.2 or ctx.finished):
            self._shown = now
            self._remember_loss(ctx.meter.means())
            speed = (ctx.step - self._since[1]) / max(now - self._since[0], 1e-9)
            self._bar.update(self._task, completed=ctx.step, status=f"{self._loss}{speed:.1f} steps/s", refresh=True)

    def log(self, line: dict[str, Any]) -> None:
        self._remember_loss(line)
        if self._bar and "lr" in line:
            return
        numbers = {
            key: value
            for key, value in line.items()
            if isinstance(value, float) and not key.startswith("time/") and "/clients/" not in key
        }
        terms = [key for key in numbers if "/loss/" in key]
        # A lone term would repeat the total.
        shown = [f"{key} {value:.4g}" for key, value in numbers.items() if [key] != terms]
        if "time/samples_per_s" in line:
            shown.append(f"{line['time/samples_per_s']:,.0f} samples/s")
        say("  ".join([f"{line['stage']} step {line['step']}/{self._ctx.length}", *shown]))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _remember_loss(self, values: dict[str, Any]) -> None:
        if "train/loss" in values:
            self._loss = f"loss {values['train/loss']:.4g}  "
