"""Experiment trackers. A run is one tracker run, through all its stages and restarts."""

import math
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from segue._utils.extras import require
from segue.engine.context import Context


class _Tracker:
    def start(self, ctx: Context) -> None:
        self.run, self._ctx = ctx.run, ctx
        self.open(ctx.run.steps_before + ctx.step)

    def open(self, step: int) -> None:
        raise NotImplementedError

    def outcome(self) -> str:
        return "FINISHED" if self._ctx.finished else "KILLED" if self._ctx.pausing else "FAILED"

    def numbers(self, line: dict[str, Any]) -> tuple[dict[str, float], int]:
        """What can be plotted, and the step counted through all stages."""
        found = {key: value for key, value in line.items() if isinstance(value, int | float) and math.isfinite(value)}
        return found, self.run.steps_before + int(found.pop("step"))


class TensorBoard(_Tracker):
    """Writes event files into the run's `tensorboard` folder, or into one of its own under `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        require("tensorboard")
        self.folder = folder

    def open(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = (
            self.folder / f"{self.run.folder.name}-{self.run.id[:8]}"
            if self.folder
            else self.run.folder / "tensorboard"
        )
        # What a killed process wrote beyond its last checkpoint is written again.
        self.writer = SummaryWriter(str(folder), purge_step=step + 1)

    def log(self, line: dict[str, Any]) -> None:
        numbers, step = self.numbers(line)
        for name, value in numbers.items():
            self.writer.add_scalar(name, value, step)

    def log_image(self, name: str, image: Image.Image, step: int) -> None:
        self.writer.add_image(name, np.array(image.convert("RGB")), self.run.steps_before + step, dataformats="HWC")

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class WandB(_Tracker):
    """Weights & Biases. `options` go to `wandb.init`, such as `entity`, `tags` or `mode`."""

    def __init__(self, project: str | None = None, options: dict[str, Any] | None = None) -> None:
        self.wandb, self.options = require("wandb"), {"project": project, **(options or {})}

    def open(self, step: int) -> None:
        own = {"id": self.run.id, "name": self.run.folder.name, "dir": self.run.folder, "config": self.run.config}
        self.tracked = self.wandb.init(**{"resume": "allow", "reinit": "create_new", **own, **self.options})
        # Its own step cannot go back, and a resumed run does.
        self.tracked.define_metric("*", step_metric="global_step")

    def log(self, line: dict[str, Any]) -> None:
        numbers, step = self.numbers(line)
        self.tracked.log(numbers | {"global_step": step})

    def log_image(self, name: str, image: Image.Image, step: int) -> None:
        self.tracked.log({name: self.wandb.Image(image), "global_step": self.run.steps_before + step})

    def close(self) -> None:
        self.tracked.finish({"FINISHED": 0, "KILLED": 75, "FAILED": 1}[self.outcome()])


class MLflow(_Tracker):
    """MLflow, at `tracking_uri` or wherever its environment variables say."""

    def __init__(self, experiment: str = "Default", tracking_uri: str | None = None) -> None:
        self.mlflow, self.experiment, self.tracking_uri = require("mlflow"), experiment, tracking_uri

    def open(self, step: int) -> None:
        self.client = client = self.mlflow.MlflowClient(self.tracking_uri)
        known = client.get_experiment_by_name(self.experiment)
        experiment = known.experiment_id if known else client.create_experiment(self.experiment)
        earlier = client.search_runs([experiment], f"tags.segue_id = '{self.run.id}'")
        tags = {"segue_id": self.run.id}
        tracked = earlier[0] if earlier else client.create_run(experiment, tags=tags, run_name=self.run.folder.name)
        self.id = tracked.info.run_id
        client.update_run(self.id, "RUNNING")
        client.log_dict(self.id, self.run.config, "config.json")
        # It keeps every value that it is sent, so those that a resume repeats are held back.
        self.sent = {
            name: max(each.step for each in client.get_metric_history(self.id, name)) for name in tracked.data.metrics
        }

    def log(self, line: dict[str, Any]) -> None:
        numbers, step = self.numbers(line)
        now, named = int(1000 * time.time()), {_for_mlflow(name): value for name, value in numbers.items()}
        fresh = [(name, value) for name, value in named.items() if step > self.sent.get(name, -1)]
        self.client.log_batch(self.id, [self.mlflow.entities.Metric(*entry, now, step) for entry in fresh])

    def log_image(self, name: str, image: Image.Image, step: int) -> None:
        self.client.log_image(self.id, image, f"{_for_mlflow(name)}/step-{self.run.steps_before + step}.png")

    def close(self) -> None:
        self.client.set_terminated(self.id, self.outcome())


def _for_mlflow(name: str) -> str:
    """It refuses other characters, and names that would be another path."""
    return "/".join(re.sub(r"[^\w. -]|^\.+|^$", "_", part) for part in name.split("/"))
