"""What tasks, hooks and step functions know about the stage that they run in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from segue._utils import pictures
from segue._utils.durations import Clock, Progress
from segue._utils.notices import warn
from segue._utils.randomness import reseed
from segue._utils.seeds import derive
from segue.data.batches import Batch
from segue.engine.meter import Meter
from segue.engine.task import Task
from segue.engine.timer import Timer
from segue.errors import InputError, suggest
from segue.optim.optimizers import Optimizers
from segue.runtime.runtime import Runtime


@dataclass(frozen=True)
class RunInfo:
    """The run that a stage belongs to."""

    folder: Path = Path()
    id: str = ""
    """The same through restarts and moves, and new after `--redo`."""
    steps_before: int = 0
    """The steps of the earlier stages."""
    config: dict[str, Any] = field(default_factory=dict)


class Context:
    """One stage's state. There is no global one, so two runs in a process do not meet."""

    def __init__(
        self, stage: str, seed: int, clock: Clock, task: Task, optimization: Optimizers, runtime: Runtime
    ) -> None:
        self.stage, self.seed, self.clock = stage, seed, clock
        self.task, self.optimization, self.runtime = task, optimization, runtime
        self.step = 0
        """Completed steps."""
        self.epoch = 0
        """The epoch of the current or last step, from 0."""
        self.lr: float | None = None
        """The rate that the last step used in the first parameter group."""
        self.phase: str | None = None
        self.split = "train"
        self.out = Path()
        """The stage's folder."""
        self.run = RunInfo()
        self.classes: list[str] | None = None
        self.images: dict[str, Image.Image] = {}
        """Logged in this step, and not yet written."""
        self.extra_losses: list[Callable[[Any, Context], dict[str, Tensor]]] = []
        """Each is called after the task's `loss` in training, and gives further terms."""
        self.batch = Batch([], 0, 0, 0)
        self.meter = Meter("train", strict=True)
        self.timer = Timer(runtime.device)
        self.loss_weights: dict[str, float | Callable[[Progress], float]] = {}
        self.directions: dict[str, bool | None] = {}
        """Each evaluation metric, with whether higher is better."""
        self.logs_this_step = False
        self.skipped_steps: list[int] = []
        self.stopping = self.pausing = self.saving = False

    @property
    def progress(self) -> Progress:
        return Progress(self.step, self.clock)

    @property
    def length(self) -> int:
        return self.clock.total

    @property
    def finished(self) -> bool:
        return self.stopping or self.step >= self.clock.total

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return self.optimization.named

    @property
    def micro_batches(self) -> list[Any]:
        """This process's share of the current step's batch."""
        return [part.data for part in self.batch.parts if not part.filler]

    def log(self, name: str, value: Tensor | float, count: float = 1) -> None:
        """The next line gets the mean since the line before, over all processes, as `<split>/<name>`."""
        if isinstance(value, Tensor) and value.numel() != 1:
            raise InputError(f"ctx.log({name!r}, ...) takes one number, not a tensor of shape {tuple(value.shape)}")
        if name.removeprefix(f"{self.split}/").partition("/")[0] == "loss":
            raise InputError(f"ctx.log({name!r}, ...): the losses that the task returns are logged under this name")
        self.meter.add(self.step, name, value, count)

    def log_skipped(self, batch: Batch) -> None:
        """Name and count the samples that could not be read."""
        for reason in batch.skipped:
            warn(f"skipped {reason.splitlines()[0]}")
            self.log("skipped", 1, count=0)

    def log_image(self, name: str, image: Tensor | Image.Image) -> None:
        """A PIL image, or a tensor of (height, width), with one or three channels before them, or a batch of those."""
        if isinstance(image, Tensor):
            if image.ndim not in (2, 3, 4) or (image.ndim > 2 and image.shape[-3] not in (1, 3)):
                raise InputError(f"ctx.log_image({name!r}, ...) cannot draw a tensor of shape {tuple(image.shape)}")
            drawn = pictures.to_images(list(image) if image.ndim == 4 else [image])
            image = pictures.grid(drawn) if len(drawn) > 1 else drawn[0]
        self.images[name if "/" in name else f"{self.split}/{name}"] = image

    @contextmanager
    def logging_as(self, split: str) -> Iterator[Meter]:
        """Inside the block, `log` goes to a new meter for this split."""
        before = self.meter, self.split
        self.meter, self.split = Meter(split), split
        try:
            yield self.meter
        finally:
            self.meter, self.split = before

    def stop(self) -> None:
        """End the stage after this step, as if its length were up."""
        self.stopping = True

    def pause(self) -> None:
        """Save and stop after this step, as on a signal."""
        self.pausing = True

    def save(self) -> None:
        """Write a checkpoint after this step."""
        self.saving = True

    def higher_is_better(self, metric: str, mode: str | None = None) -> bool:
        """The direction of an evaluation metric, or an InputError if there is no such metric or it has none."""
        known = [name for name in self.directions if name.endswith("/*") and metric.startswith(name[:-1])]
        if metric not in self.directions and not known:
            raise InputError(f"no evaluation gives {metric!r}.{suggest(metric, self.directions, 3)}")
        direction = (
            self.directions[metric if metric in self.directions else known[0]] if mode is None else mode == "max"
        )
        if direction is None:
            raise InputError(f"{metric!r} does not say whether higher is better; add `mode: max` or `mode: min`")
        return direction

    def reseed(self, *purpose: int | str) -> None:
        """Seed the global generators from the run's seed, the stage, the step and a purpose."""
        reseed(derive(self.seed, self.stage, self.step, *purpose), self.runtime.device)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("step", "epoch", "lr", "stopping", "skipped_steps")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.epoch, self.lr, self.stopping = (state[name] for name in ("step", "epoch", "lr", "stopping"))
        self.skipped_steps = sorted({*self.skipped_steps, *state["skipped_steps"]})
