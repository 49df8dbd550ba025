"""Building everything that one stage trains with."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from segue import dist
from segue.checkpoint.manifest import Checkpoint
from segue.checkpoint.reading import read
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.config.nodes import KeyPath, dotted
from segue.config.settings import EvalSplit
from segue.config.spec import Given, Spec, walk
from segue.data.batches import Batch, Cut
from segue.data.streams import Stream, make_stream, side_by_side
from segue.durations import Clock
from segue.engine.best import BestScore
from segue.engine.context import Context
from segue.engine.evaluation import Evaluator
from segue.engine.hooks import Hooks, check_hook
from segue.engine.losses import check_weights
from segue.engine.step import StandardStep
from segue.engine.task import Task, overrides
from segue.engine.timer import Timer
from segue.errors import InputError, SegueError, describe
from segue.notices import say, warn
from segue.optim import freezing
from segue.optim.averaging import WeightAverage
from segue.optim.optimizers import Optimizers
from segue.randomness import reseed
from segue.run import identity, weights
from segue.run.survey import TRAIN, Survey, splits_of, stream_seed
from segue.runtime.runtime import Runtime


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
        runtime = Runtime(stage, self.builder, start.device, start.precision)
        self.streams = self._training_streams(runtime)
        clock = self._clock()

        task = self._task()
        carried = self._first_weights(task, start)
        self._freeze(task)
        runtime.prepare(task, undo)
        freezing.start_training(task)

        self.ctx = ctx = Context(stage.name, settings.seed, clock, task, Optimizers(task, stage, self.builder), runtime)
        ctx.timer = Timer(start.device, settings.log.timing)
        ctx.timer.watch(task, undo)
        ctx.loss_weights = self.builder.build(getattr(settings.task, "extras", {}).get("loss_weights", {}))
        self.step = self.builder.build(settings.loop) or StandardStep()
        self.average = self._average(task, clock)
        self.scores_average = self.average is not None and settings.evaluate.weights != "live"
        if start.source and start.load_weights:
            self._carry_beside_weights(start.source, carried)

        self.schedules = {path: self._built(value) for path, value in walk(settings) if self._is_schedule(path, value)}
        self.hooks = self._hooks()
        self.best = BestScore(best.metric, best.mode) if (best := settings.evaluate.best) else None
        self.evaluators = {
            name: self._evaluator(name, split) for name, split in settings.data.splits.items() if split.when != "manual"
        }
        self._check()

    def batches(self) -> Iterator[Batch]:
        span = self.ctx.step, self.ctx.length
        return side_by_side(self.streams, *span) if len(self.streams) > 1 else self.streams["train"].batches(*span)

    def check_loss_weights(self) -> None:
        """Call after the first step, which shows what terms there are."""
        if isinstance(self.step, StandardStep):
            with self.stage.at("task", "loss_weights"):
                check_weights(self.ctx, set().union(*dist.all_gather(self.step.terms)))

    def _stream(self, path: KeyPath, cut: Cut, device: torch.device, drop_last: bool) -> Stream:
        seed = stream_seed(self.stage, path)
        split, dataset = splits_of(self.stage)[path], self.survey.datasets[path]
        with self.stage.at(*path):
            stream = make_stream(dotted(path), split, dataset, self.builder, cut, seed, device, drop_last)
        self._undo.callback(stream.close)
        return stream

    def _training_streams(self, runtime: Runtime) -> dict[str, Stream]:
        train, sharing = self.stage.settings.data.train, (dist.rank(), dist.size(), runtime.lockstep)
        cut = Cut(train.batch_size, train.micro_batch_size, *sharing)
        streams = {"train": self._stream(TRAIN, cut, runtime.device, train.drop_last)}
        for name, further in train.streams.items():
            path = (*TRAIN, "streams", name)
            if further.batch_size < cut.count(train.batch_size):
                reason = f"is too small to give each of the {cut.count(train.batch_size)} micro-batches a sample"
                raise self.stage.error((*path, "batch_size"), reason)
            streams[name] = self._stream(
                path, Cut(further.batch_size, None, *sharing, streams["train"].parts_at), runtime.device, True
            )
        return streams

    def _clock(self) -> Clock:
        per_epoch = self.streams["train"].steps_per_epoch
        assert self.stage.settings.length is not None
        with self.stage.at("length"):
            clock = Clock(Clock(0, per_epoch).steps(self.stage.settings.length), per_epoch)
        for path, value in walk(self.stage.settings):
            if getattr(value, "unit", None) == "epochs":
                with self.stage.at(*path):
                    clock.steps(value)
        return clock

    def _task(self) -> Task:
        task = self.builder.build(self.stage.settings.task)
        if not isinstance(task, Task):
            raise self.stage.error(
                ("task",), f"a {type(task).__name__} is no segue.Task; a network goes in `task.model`"
            )
        if not overrides(task, "loss") and not self.stage.settings.loop:
            raise self.stage.error(("task",), f"{type(task).__name__} has no loss(batch, ctx)")
        for name, parameter in task.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise self.stage.error(
                    ("task",), f"{name} is lazy; call the model once in its constructor, on `input_shape`"
                )
            # A live model goes back to its owner, and on to the next stage, as it came.
            self._undo.callback(parameter.requires_grad_, parameter.requires_grad)
        return task

    def _first_weights(self, task: Task, start: Start) -> set[str]:
        """Returns the keys that are as the source had them."""
        if not start.load_weights:
            return set()
        carried = set()
        if start.source:
            with self.stage.at("start_from"):
                carried = weights.carry(task, start.source, identity.essence(self.stage.settings)["task"])
        return carried - weights.initialize(task, self.stage, self.builder)

    def _freeze(self, task: Task) -> None:
        for key, apply in (("train_only", freezing.train_only), ("freeze", freezing.freeze)):
            if patterns := getattr(self.stage.settings, key):
                with self.stage.at(key):
                    apply(task, patterns)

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
        if keep:
            for saved in state["optimizers"].values():
                saved["shapes"] = {key: shape if key in carried else None for key, shape in saved["shapes"].items()}
            taken = self.ctx.optimization.load_state_dict(state["optimizers"], moments_only=True)
            (say if taken else warn)(f"Kept the optimizer's state for {len(taken)} parameters.")

    def _is_schedule(self, path: KeyPath, value: Any) -> bool:
        if isinstance(value, Spec):
            return value.kind == "schedule" and value.path in self.builder.built
        return isinstance(value, Given) and value.live and bool({"schedule", "schedules", "loss_weights"} & set(path))

    def _built(self, value: Spec | Given) -> Any:
        return self.builder.built[value.path] if isinstance(value, Spec) else value.value

    def _hooks(self) -> Hooks:
        """A schedule that follows a metric listens as a hook does."""
        named = {("hooks", name): hook for name, hook in self.builder.build(self.stage.settings.hooks).items()}
        for path, hook in named.items():
            with self.stage.at(*path):
                check_hook(hook)
            if hasattr(hook, "close"):
                self._undo.callback(hook.close)
        self.listeners = {path: each for path, each in self.schedules.items() if hasattr(each, "on_evaluation")} | named
        return Hooks({dotted(path): listener for path, listener in self.listeners.items()})

    def _evaluator(self, name: str, split: EvalSplit) -> Evaluator:
        train, runtime, task = self.stage.settings.data.train, self.ctx.runtime, self.ctx.task
        micro_batch_size = split.micro_batch_size or (None if split.batch_size else train.micro_batch_size)
        cut = Cut(split.batch_size or train.batch_size, micro_batch_size, dist.rank(), dist.size(), runtime.lockstep)
        stream = self._stream(("data", name), cut, runtime.device, False)
        metrics = task.default_metrics() | self.builder.build(split.metrics)
        metrics = {key: metric for key, metric in metrics.items() if metric is not None}
        watched = [str(getattr(each, "metric", "")) for each in (self.best, *self.listeners.values())]
        needed = not metrics or any(metric.startswith(f"{name}/loss") for metric in watched)
        with self.stage.at("data", name, "metrics"):
            return Evaluator(name, stream, metrics, needed if split.loss is None else split.loss, runtime.device)

    def _check(self) -> None:
        """Find now what would otherwise fail at the first evaluation, or later."""
        for name, evaluator in self.evaluators.items():
            try:
                self.ctx.directions |= evaluator.rehearse(self.ctx)
            except Exception as error:
                if isinstance(error, SegueError) and str(error).startswith("data."):
                    raise
                raise self.stage.error(("data", name), f"evaluating one batch failed: {describe(error)}") from error
        for path, part in {("evaluate", "best"): self.best, **self.listeners}.items():
            if hasattr(part, "check"):
                with self.stage.at(*path):
                    part.check(self.ctx)  # type: ignore[union-attr]
        for path, schedule in self.schedules.items():
            try:
                float(schedule(self.ctx.progress)) if "windows" not in path else None
            except (TypeError, InputError) as error:
                raise self.stage.error(path, f"a schedule maps progress to a number: {describe(error)}") from error
