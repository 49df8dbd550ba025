"""Trying a stage on one batch, and describing what it will do."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from segue._utils.durations import Progress
from segue._utils.notices import warn
from segue.config.nodes import dotted
from segue.config.spec import Spec, walk
from segue.data.batches import Cut
from segue.data.datasets import length_of
from segue.data.indexed import IndexedStream
from segue.engine.hooks import Hooks
from segue.engine.loop import steps
from segue.errors import ConfigError, describe
from segue.run.assembly import Start, Training
from segue.run.federating import assemble
from segue.run.plan import Planned
from segue.run.state import State
from segue.runtime.device import configured, pick_device, pick_precision
from segue.runtime.processes import default_threads

_COMPARES_SAMPLES = re.compile(r"triplet|contrastive|info_?nce|nt_?xent|supcon", re.IGNORECASE)


@dataclass
class Outline:
    name: str
    samples: dict[str, int | None]
    batch_size: int
    steps: int
    steps_per_epoch: int | None
    rates: list[float]
    trainable: int
    parameters: int
    starts_from: str


def rehearse_all(stages: list[Planned]) -> list[Outline]:
    """Raises one error with the problems of all stages."""
    outlines = []
    problems: list[str] = []
    for planned in stages:
        try:
            outlines.append(rehearse(planned))
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(*dict.fromkeys(problems))
    return outlines


def rehearse(planned: Planned) -> Outline:
    """Build the stage, score one batch of each split and take one step. Hooks are built but not called."""
    stage, runtime = planned.stage, planned.stage.settings.runtime
    with stage.at("runtime", "device"):
        device = pick_device(runtime.device)
    with ExitStack() as undo:
        undo.enter_context(configured(runtime, device, runtime.threads or default_threads()))
        start = Start(device, pick_precision(runtime.precision, device), rehearsal=True)
        training = assemble(stage, planned.take_survey(), start, undo)
        ctx = training.ctx
        ctx.meter.strict = not planned.position  # A later stage's weights are not here yet.
        try:
            next(steps(ctx, training.batches(), training.step, Hooks({}), training.average))
            ctx.meter.settle()
            State(training).check()
        except ConfigError:
            raise
        except Exception as error:
            raise stage.error((), f"trying one step of {stage.name} failed: {describe(error)}") from error
        training.check_loss_weights()
        _try_lone_sample(training)
        _warn_of_split_comparisons(training)
        return _outline(planned, training)


def _try_lone_sample(training: Training) -> None:
    """An epoch's short last batch can leave one sample in a pass, on which BatchNorm1d cannot train."""
    ctx, stream = training.ctx, training.streams.get("train")
    if not isinstance(stream, IndexedStream) or not 1 < (last := stream.steps_per_epoch) <= ctx.length:
        return
    short = stream.size - (last - 1) * stream.cut.batch_size
    if short >= stream.cut.batch_size or short % stream.cut.width != 1:
        return
    ctx.step = last - 1
    try:
        next(steps(ctx, training.batches(), training.step, Hooks({}), training.average))
    except Exception as error:
        reason = f"step {last} has a pass with one sample, which fails: {describe(error)}"
        raise training.stage.error(("data", "train"), f"{reason}. `drop_last: true` leaves that batch out") from error


def _warn_of_split_comparisons(training: Training) -> None:
    train = training.stage.settings.data.train
    cut = training.streams["train"].cut if training.streams else Cut(train.batch_size, train.micro_batch_size)
    for path, spec in walk(training.stage.settings.task, ("task",)) if cut.width < cut.batch_size else ():
        if isinstance(spec, Spec) and getattr(
            spec.factory, "compares_samples", bool(_COMPARES_SAMPLES.search(spec.name or ""))
        ):
            warn(f"{dotted(path)} compares samples, but sees {cut.width} of the {cut.batch_size} at a time")


def _outline(planned: Planned, training: Training) -> Outline:
    ctx, rates = training.ctx, []
    points = min(ctx.length, 24)
    for point in range(points):
        ctx.optimization.schedule(Progress(point * (ctx.length - 1) // max(points - 1, 1), ctx.clock))
        rates.append(ctx.optimization.lr or 0.0)
    parameters, samples = list(ctx.task.parameters()), dict[str, Any]()
    for path, dataset in training.survey.datasets.items():
        size, is_clients = length_of(dataset), path[0] == "federation"
        if not is_clients:
            samples[str(path[-1])] = size
        elif size is not None:
            samples[f"clients' {path[-1]}"] = samples.get(f"clients' {path[-1]}", 0) + size
    if "clients' train" in samples:
        del samples["train"]  # It stands in for the first client's.
    return Outline(
        planned.name,
        samples,
        planned.stage.settings.data.train.batch_size,
        ctx.length,
        ctx.clock.steps_per_epoch,
        rates,
        sum(each.numel() for each in parameters if each.requires_grad),
        sum(each.numel() for each in parameters),
        ":".join(planned.parent or [planned.stage.settings.start_from or "scratch"]),
    )
