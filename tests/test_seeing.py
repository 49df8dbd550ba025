"""Loggers, pictures and the report."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import config, lines, merged, refusal, stop_at, write

import segue
from segue.tools.report.page import write_report

NASTY = '</text></svg><script>document.title="owned"</script><img src=x onerror=alert(1)> $\\frac{a$ ../..'
STAGED = config(stages={"a": {}, "b": {}}, hooks={"draw": "test_seeing.Draw"}, log__every=2, checkpoint__every=4)
STEPS = list(range(2, 17, 2))


class Draw:
    watches_only = True

    def __init__(self, name: str = "noise"):
        self.name = name

    def on_stage_end(self, ctx):
        ctx.log_image(self.name, torch.rand(4, 3, 5, 5))

    def on_step_end(self, ctx):
        ctx.log(self.name, 1.0)


class Crash:
    watches_only = True

    def on_step_end(self, ctx):
        if (ctx.stage, ctx.step) == ("b", 7):
            raise RuntimeError("crash")


def with_a_crash(logger):
    """Step 6 of the second stage is logged twice."""
    settings = merged(STAGED, {"loggers__tracker": logger})
    with pytest.raises(RuntimeError, match="crash"):
        segue.train(merged(settings, {"hooks__crash": "test_seeing.Crash"}), out="run")
    segue.train(settings, out="run")
    return lines("run", "train/loss")


def test_tensorboard_has_each_step_once():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = with_a_crash("tensorboard")
    events = EventAccumulator("run/tensorboard").Reload()
    assert [each.step for each in events.Scalars("train/loss")] == STEPS
    assert [each.value for each in events.Scalars("train/loss")] == pytest.approx(losses)
    assert [each.step for each in events.Images("train/noise")] == [8, 16]


def test_mlflow_has_one_run_with_each_step_once():
    import mlflow

    losses = with_a_crash(
        {"type": "mlflow", "experiment": "trial", "tracking_uri": (uri := f"sqlite:///{Path.cwd()}/m.db")}
    )
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    history = sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "train/loss"))
    assert (
        history == list(zip(STEPS, losses, strict=True))
        and len(client.list_artifacts(run.info.run_id, "train/noise")) == 2
    )


def test_wandb_has_one_run_id(monkeypatch, capsys):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    with_a_crash("wandb")
    wandb.teardown()
    files = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {f"run-{json.loads(Path('run/run.json').read_text())['id']}"}
    assert all(b"train/loss" in file.read_bytes() for file in files) and "failed" not in capsys.readouterr().err
    assert list(Path("run/wandb").glob("offline-run-*/files/media/images/**/*.png"))


def test_a_tracker_that_fails_ends_nothing(capsys):
    write("taken", "a file")
    assert segue.train(config(loggers={"board": {"type": "tensorboard", "folder": "taken/x"}})).status == "finished"
    assert "the logger board failed" in capsys.readouterr().err


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refusal(config(loggers={"w": "wandb"})) and not Path("run").exists()


def first_rows(batch, outputs, ctx, rows: int = 1):
    return batch[0][:rows]


def test_a_users_visualizer_draws_each_evaluation():
    drawn = {"rows": {"type": "test_seeing.first_rows", "rows": 2}}
    segue.train(config(data__val__visualizers=drawn, evaluate__every=4), out="run")
    assert sorted(each.name for each in Path("run/stages/main/images/val%2Frows").iterdir()) == [
        "step-4.png",
        "step-8.png",
    ]
    assert sum(map(sum, json.loads(Path("run/stages/main/tables.json").read_text())["val"]["confusion"])) == 11


@pytest.fixture
def page():
    settings = merged(STAGED, {"hooks__draw": {"type": "test_seeing.Draw", "name": NASTY}, "log__timing": True})
    stop_at(settings, "one", "b:3")
    segue.train(settings, out="one")
    stop_at(merged(settings, {"optimizer__lr": 0.05}), "<b>two", "a:5")
    with Path("<b>two/metrics.jsonl").open("a") as file:
        file.write('{"stage": "a", "st')
    return write_report(["one", "<b>two"], None)


def test_the_report_compares_runs_and_keeps_names_as_text(page):
    text = page.read_text()
    assert "<td>optimizer.lr</td><td>0.1</td><td>0.05</td>" in text and "<td>seed" not in text
    assert all(
        part in text for part in ("resumed at step 11", "val/confusion", "Where the time goes", "data:image/webp")
    )
    assert not re.search(r'<script|<img src=x|<b>|(src|href)="(?!data:|#)', text)
    assert all(Path("one/stages") in each.parents for each in Path().rglob("*.png"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_in_a_browser(page):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={Path.cwd()}/profile", *quiet]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--dump-dom", page.resolve().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>one, &lt;b&gt;two</title>" in shown and "<script" not in shown
    assert shown.count("<svg") == page.read_text().count("<svg") > 5


def test_a_long_run_makes_a_small_page_and_only_a_report_is_replaced():
    segue.train(config(), out="run")
    write("run/metrics.jsonl", "".join(f'{{"stage": "main", "step": {n}, "lr": {n % 7}}}\n' for n in range(50_000)))
    assert (
        write_report(["run"], None) == write_report(["run"], None) and Path("run/report.html").stat().st_size < 200_000
    )
    with pytest.raises(segue.InputError, match="not a Segue report"):
        write_report(["run"], Path("run/config.yaml"))
