"""Building everything that one stage trains with."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from segue import dist
from segue._utils.durations import Clock
from segue._utils.notices import say, warn
from segue._utils.randomness import reseed
from segue.checkpoint.reading import read
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.config.nodes import KeyPath, dotted
from segue.config.settings import EvalSplit
from segue.config.spec import AsIs, Spec, walk
from segue.data.batches import Batch
from segue.data.iterable import IterableStream
from segue.data.streams import Stream, side_by_side
from segue.engine.best import BestScore
from segue.engine.context import Context
from segue.engine.hooks import Hooks, check_hook
from segue.engine.losses import check_weights
from segue.engine.step import StandardStep
from segue.engine.task import Task
from segue.engine.timer import Timer
from segue.errors import InputError, SegueError, describe
from segue.lifelong.base import LifelongMethod
from segue.lifelong.driving import AcrossStages, try_out, with_replay
from segue.optim import freezing
from segue.optim.optimizers import Optimizers
from segue.optim.weight_average import WeightAverage
from segue.run import tasks
from segue.run.console import Console
from segue.run.streams import clock_of, make_evaluator, training_streams
from segue.run.survey import Survey
from segue.runtime.runtime import Runtime
from segue.store.manifest import Checkpoint, steps_in


@dataclass
class Start:
    """How a stage begins."""

    device: torch.device
    precision: str
    source: Checkpoint | None = None
    """The checkpoint whose weights carry over."""
    load_weights: bool = True
    """A resumed stage has no use for its first weights, unless a hook looks at them."""
    rehearsal: bool = False
    """Live modules are copied, so that they stay as they are."""


class Training:
    """Whatever has to be closed or undone afterwards is put on `undo`."""

    def __init__(self, stage: Stage, survey: Survey, start: Start, undo: ExitStack) -> None:
        self.stage, self.survey, self._undo = stage, survey, undo
        settings = stage.settings
        self.builder = Builder(
            settings.seed, reseed, (lambda live: isinstance(live, nn.Module)) if start.rehearsal else None
        )
        runtime = self._runtime(start)
        self.streams = self._training_streams(runtime)
        clock = self._clock()

        task = tasks.build(stage, self.builder, undo)
        classes = survey.facts["classes"]
        carried = (
            tasks.set_first_weights(task, stage, self.builder, start.source, classes) if start.load_weights else set()
        )
        tasks.freeze(task, stage)
        self._extend(task)
        runtime.prepare(task, undo)
        freezing.start_training(task)

        self.ctx = ctx = Context(stage.name, settings.seed, clock, task, Optimizers(task, stage, self.builder), runtime)
        ctx.timer = Timer(start.device, settings.log.timing)
        ctx.timer.watch(task, undo)
        ctx.classes, ctx.out = classes, Path(undo.enter_context(TemporaryDirectory()))  # Until the stage begins.
        ctx.loss_weights = self.builder.build(getattr(settings.task, "extras", {}).get("loss_weights", {}))
        self.lifelong = self._prepared(self._lifelong())
        self.average = self._average(task, clock)
        self.scores_average = self.average is not None and settings.evaluate.weights != "live"
        if start.source and start.load_weights:
            self._carry_beside_weights(start.source, carried)
        self.step = self._step()

        self.schedules = {path: self._built(value) for path, value in walk(settings) if self._is_schedule(path, value)}
        self.listeners = self._listeners()
        self.best = BestScore(best.metric, best.mode) if (best := settings.evaluate.best) else None
        self.split_settings = self._split_settings()
        self.evaluators = {
            name: self._evaluator(name, split) for name, split in self.split_settings.items() if split.when != "manual"
        }
        self.hooks = Hooks({dotted(path): each for path, each in self.listeners.items()} | self._engine_hooks())
        self.loggers = self._loggers()
        self._check()
        ctx.images.clear()

    def batches(self) -> Iterator[Batch]:
        span = self.ctx.step, self.ctx.length
        if len(self.streams) > 1:
            return side_by_side(self.streams, *span)
        stream = self.streams["train"]
        return (
            with_replay(stream.batches(*span), self.lifelong, stream.pipeline)
            if self.lifelong
            else stream.batches(*span)
        )

    def totals(self) -> dict[str, Any]:
        """Counts for the stage's result."""
        return {}

    def check_loss_weights(self) -> None:
        """Call after the first step, which shows what terms there are."""
        if step := self._standard_step():
            with self.stage.at("task", "loss_weights"):
                check_weights(self.ctx, set().union(*dist.all_gather(step.terms)))

    def _standard_step(self) -> StandardStep | None:
        return self.step if isinstance(self.step, StandardStep) else None

    def _runtime(self, start: Start) -> Runtime:
        return Runtime(self.stage, self.builder, start.device, start.precision)

    def _extend(self, task: Task) -> None:
        """The last moment to add parameters."""

    def _step(self) -> Any:
        settings = self.stage.settings
        step = self.builder.build(settings.loop) or StandardStep()
        needs_standard_step = {
            "gradient_transforms": settings.gradient_transforms,
            "task.loss_weights": self.ctx.loss_weights,
            "runtime.precision": settings.runtime.precision != "fp32",
            "lifelong": self.lifelong,
        }
        if not isinstance(step, StandardStep) and (
            keys := [key for key, given in needs_standard_step.items() if given]
        ):
            reason = f"{' and '.join(keys)} would have no effect, unless this loop is a subclass of segue.StandardStep"
            raise self.stage.error(("loop",), reason)
        return step

    def _split_settings(self) -> dict[str, EvalSplit]:
        return self.stage.settings.data.splits

    def _lifelong(self) -> Any:
        return self.builder.build(self.stage.settings.lifelong)

    def _prepared(self, lifelong: Any) -> LifelongMethod | None:
        if lifelong is not None:
            with self.stage.at("lifelong"):
                if not isinstance(lifelong, LifelongMethod):
                    raise InputError(f"a {type(lifelong).__name__} is no segue.LifelongMethod")
                if self.ctx.runtime.strategy.lockstep or isinstance(self.streams.get("train"), IterableStream):
                    raise InputError("needs the whole model on each process, and a dataset with indices")
                vars(lifelong).setdefault("state", {})  # Its constructor need not call the base class's.
                lifelong.prepare(self.ctx.task)
            self._undo.callback(lifelong.close)
            self.ctx.extra_losses.append(lifelong.loss)
        return lifelong

    def _some_stream(self) -> Any:
        return self.streams["train"]

    def _engine_hooks(self) -> dict[str, Any]:
        stream: Any = self.streams["train"]
        return {"lifelong": AcrossStages(self.lifelong, stream)} if self.lifelong else {}

    def _training_streams(self, runtime: Runtime) -> dict[str, Stream]:
        return training_streams(self.stage, self.survey, self.builder, runtime, self._undo)

    def _clock(self) -> Clock:
        return clock_of(self.stage, self.streams["train"].steps_per_epoch)

    def _average(self, task: Task, clock: Clock) -> WeightAverage | None:
        if (average := self.stage.settings.average) is None:
            return None
        share = self.builder.build(average.method)
        return WeightAverage(task, share, clock.steps(average.start), clock.steps(average.every), average.buffers)

    def _carry_beside_weights(self, source: Checkpoint, carried: set[str]) -> None:
        keep = self.stage.settings.keep_optimizer
        names = ["average"] * bool(self.average) + ["optimizers"] * keep
        state = read(source, names, self.ctx.runtime.place, verified=True) if names else {}
        if self.average:
            self.average.load_state_dict(
                {key: value for key, value in state.get("average", {}).items() if key in carried}
            )
        if self.lifelong:  # A task is remembered at its stage's end, wherever the weights come from.
            last = Checkpoint(source.stage, max(steps_in(source.stage)))
            remembered = read(last, ["lifelong"], self.ctx.runtime.place)
            self.lifelong.load_state_dict(remembered.get("lifelong", {}))
            if not remembered and not self.stage.settings.federation:
                warn(f"{source.stage.name} was not a central stage with `lifelong`, so its task is not remembered")
        if keep:
            for saved in state["optimizers"].values():
                saved["shapes"] = {key: shape if key in carried else None for key, shape in saved["shapes"].items()}
            taken = self.ctx.optimization.load_state_dict(state["optimizers"], moments_only=True)
            (say if taken else warn)(f"Kept the optimizer's state for {len(taken)} parameters.")

    def _is_schedule(self, path: KeyPath, value: Any) -> bool:
        if isinstance(value, Spec):
            return value.kind == "schedule" and value.path in self.builder.built
        return isinstance(value, AsIs) and value.live and bool({"schedule", "schedules", "loss_weights"} & set(path))

    def _built(self, value: Spec | AsIs) -> Any:
        return self.builder.built[value.path] if isinstance(value, Spec) else value.value

    def _listeners(self) -> dict[Any, Any]:
        """A schedule that follows a metric listens as a hook does."""
        named = {("hooks", name): hook for name, hook in self.builder.build(self.stage.settings.hooks).items()}
        for path, hook in named.items():
            with self.stage.at(*path):
                check_hook(hook)
            if hasattr(hook, "close"):
                self._undo.callback(hook.close)
        return {path: each for path, each in self.schedules.items() if hasattr(each, "on_evaluation")} | named

    def _follows_loss(self, split: str) -> bool:
        watched = [str(getattr(each, "metric", "")) for each in (self.best, *self.listeners.values())]
        return any(metric.startswith(f"{split}/loss") for metric in watched)

    def _evaluator(self, name: str, split: EvalSplit) -> Any:
        path, with_loss = ("data", name), self._follows_loss(name)
        evaluator = make_evaluator(
            self.stage, path, split, self.survey.datasets[path], self.ctx, self.builder, with_loss
        )
        self._undo.callback(evaluator.stream.close)
        return evaluator

    def _loggers(self) -> dict[str, Any]:
        named = {"console": Console()} | self.builder.build(self.stage.settings.loggers)
        for name, logger in named.items():
            if logger is not None and not hasattr(logger, "log"):
                raise self.stage.error(("loggers", name), f"a {type(logger).__name__} has no log(line)")
        return {name: logger for name, logger in named.items() if logger is not None}

    def _check(self) -> None:
        """Find now what would otherwise fail at the first evaluation, or later."""
        for name, evaluator in self.evaluators.items():
            try:
                self.ctx.directions |= evaluator.rehearse(self.ctx)
            except Exception as error:
                if isinstance(error, SegueError) and str(error).startswith("data."):
                    raise
                raise self.stage.error(
                    ("data", name), f"the task or a metric failed on the first batch: {describe(error)}"
                ) from error
        if self.lifelong:
            try:
                try_out(self.lifelong, self.ctx, self._some_stream())
            except Exception as error:
                raise self.stage.error(("lifelong",), f"remembering a few samples failed: {describe(error)}") from error
        for path, part in {("evaluate", "best"): self.best, **self.listeners}.items():
            if hasattr(part, "check"):
                with self.stage.at(*path):
                    part.check(self.ctx)  # type: ignore[union-attr]
        for path, schedule in self.schedules.items():
            try:
                float(schedule(self.ctx.progress)) if "windows" not in path else None
            except (TypeError, InputError) as error:
                raise self.stage.error(path, f"a schedule maps progress to a number: {describe(error)}") from error
