import json
import sys
from pathlib import Path

import pytest
from helpers import config, lines, merged, refusal, write
from setups import STAGED

import segue

STEPS = list(range(2, 17, 2))


class Crash:
    watches_only = True

    def on_step_end(self, ctx):
        if (ctx.stage, ctx.step) == ("b", 7):
            raise RuntimeError("crash")


def with_a_crash(logger):
    """Step 6 of the second stage is logged twice."""
    settings = merged(STAGED, {"loggers__tracker": logger})
    with pytest.raises(RuntimeError, match="crash"):
        segue.train(merged(settings, {"hooks__crash": "test_trackers.Crash"}), out="run")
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
