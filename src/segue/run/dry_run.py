"""Trying a stage on one batch, so that its mistakes show before anything trains."""

import re
from collections.abc import Callable
from contextlib import ExitStack

from segue import protocols
from segue._utils.notices import warn
from segue.build.assembly import BuildOptions
from segue.build.declarations import ask_factory
from segue.build.runtime import device_of, torch_switches
from segue.build.training import Training, assemble
from segue.config.nodes import dotted
from segue.config.sections import TRAIN
from segue.config.spec import Spec, walk
from segue.data.batches import BatchSplitter
from segue.data.indexed import IndexedStream
from segue.engine.context import engine_of
from segue.engine.hooks import NO_HOOKS
from segue.errors import ConfigError, describe
from segue.plan.plan import PlannedStage
from segue.run.state import StageState
from segue.runtime.cores import default_threads
from segue.runtime.device import pick_precision
from segue.runtime.topology import Topology

_NAMES_THAT_COMPARE_SAMPLES = re.compile(r"triplet|contrastive|info_?nce|nt_?xent|supcon", re.IGNORECASE)

Inspector = Callable[[PlannedStage, Training], object]


def dry_run_all(stages: list[PlannedStage], topology: Topology, inspect: Inspector | None = None) -> None:
    """Raises one error with the problems of all stages. `inspect` sees each stage that passes, while it is built."""
    problems: list[str] = []
    for planned in stages:
        try:
            _dry_run(planned, topology, inspect)
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(*dict.fromkeys(problems))


def _dry_run(planned: PlannedStage, topology: Topology, inspect: Inspector | None) -> None:
    """Build the stage, score one batch of each split and take one step. Hooks are built but not called."""
    stage = planned.stage
    runtime = stage.settings.runtime
    device = device_of(stage)
    precision = pick_precision(runtime.precision, device)
    options = BuildOptions(device, precision, topology, sets_first_weights=True, is_dry_run=True)
    with ExitStack() as cleanup:
        cleanup.enter_context(torch_switches(stage, device, runtime.threads or default_threads()))
        training = assemble(stage, planned.take_data(topology.folder), options, cleanup)
        meter = engine_of(training.ctx).meter
        meter.requires_finite_loss = planned.position == 0  # A later stage's real weights are not here yet.
        try:
            next(training.run_steps(NO_HOOKS))
            meter.sync()
            StageState(training).check()
        except ConfigError:
            raise
        except Exception as error:
            raise stage.error((), f"trying one step of {stage.name} failed: {describe(error)}") from error
        training.check_loss_weights()
        _try_pass_of_one_sample(training)
        _warn_if_compared_samples_are_split(training)
        if inspect:
            inspect(planned, training)


def _try_pass_of_one_sample(training: Training) -> None:
    """An epoch's short last batch can leave one sample in a pass, on which BatchNorm1d cannot train."""
    stream = training.streams.get("train")
    if not isinstance(stream, IndexedStream):
        return
    last_step = stream.steps_per_epoch
    if last_step == 1 or last_step > training.ctx.length:
        return
    splitter = stream.splitter
    last_size = stream.samples_per_epoch - (last_step - 1) * splitter.batch_size
    if last_size >= splitter.batch_size or last_size % splitter.micro_batch_size != 1:
        return
    training.ctx.step = last_step - 1
    try:
        next(training.run_steps(NO_HOOKS))
    except Exception as error:
        reason = f"step {last_step} has a pass with one sample, which fails: {describe(error)}"
        raise training.stage.error(TRAIN, f"{reason}. `drop_last: true` leaves that batch out") from error


def _warn_if_compared_samples_are_split(training: Training) -> None:
    settings = training.stage.settings
    if training.streams:
        splitter = training.streams["train"].splitter
    else:
        splitter = BatchSplitter(settings.data.train.batch_size, settings.data.train.micro_batch_size)
    seen_together = splitter.micro_batch_size
    if seen_together == splitter.batch_size:
        return
    for path, spec in walk(settings.task, ("task",)):
        if isinstance(spec, Spec) and _compares_samples(spec):
            warn(f"{dotted(path)} compares samples, but sees {seen_together} of the {splitter.batch_size} at a time")


def _compares_samples(spec: Spec) -> bool:
    declared = ask_factory(protocols.Factory, spec).compares_samples
    return bool(_NAMES_THAT_COMPARE_SAMPLES.search(spec.name or "")) if declared is None else declared
